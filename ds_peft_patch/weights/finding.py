"""Finding the partitioned weights among tensors and in modules."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor, nn

from ds_peft_patch.weights.weight import Weight


def weight_of(value: object) -> Weight | None:
    """The owner of `value`, if that is a partitioned parameter."""
    if not isinstance(value, Tensor) or (marks := value.__dict__).get("ds_tensor") is None:
        return None
    weight = marks.get("_zero_patch")
    return weight if weight and weight.param is value else Weight(value)  # Some libraries copy a __dict__.


def users_of(param: nn.Parameter) -> set[int] | None:
    """`Weight.users`, for code that runs too often to look the weight up."""
    return param.__dict__.get("ds_active_sub_modules")


def weights_among(values: Iterable[object]) -> list[Weight]:
    """The partitioned ones, each once, in an order that is the same on all ranks."""
    found = {weight.id: weight for weight in map(weight_of, values) if weight}
    return [found[key] for key in sorted(found)]


def weights_in(obj: object) -> list[Weight]:
    """As `weights_among`, for a module, a tensor or any nesting of them."""
    pending, roots, tensors = [obj], [], []
    for item in pending:
        if isinstance(item, nn.Module):
            roots.append(item)
        elif isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, Iterable) and not isinstance(item, str | bytes):
            pending.extend(item.values() if isinstance(item, dict) else item)
        elif item is not None:
            raise TypeError(f"expected modules or parameters, got {type(item).__name__}")
    # Not parameters(), which is slower and which some models redefine.
    return weights_among(tensors + [param for module in modules_under(roots) for param in module._parameters.values()])


def first_weight(module: nn.Module) -> Weight | None:
    return next(filter(None, map(weight_of, module.parameters())), None)


def modules_under(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """In the order of `modules()`, which builds every name on its way and takes several times as long."""
    found: dict[nn.Module, None] = {}
    pending: list[nn.Module | None] = [*roots][::-1]
    while pending:
        if (module := pending.pop()) is not None and module not in found:
            found[module] = None
            pending += reversed(module._modules.values())
    return list(found)
