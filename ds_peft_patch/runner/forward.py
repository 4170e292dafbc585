"""Runs partitioned modules that no engine has hooked.

An adopted module's forward opens a frame, which holds its weights until it returns. A weight that is read from
elsewhere, as parents read their children's, joins the innermost frame. Both ways in are wrapped on the instance: PEFT
calls `forward` directly, and kernel libraries replace it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType

import torch
from torch import Tensor, nn

from ds_peft_patch.architectures import registry
from ds_peft_patch.ranks.stacks import in_backward, is_bystander
from ds_peft_patch.runner import backward, linear
from ds_peft_patch.runner.fetcher import Block, Fetcher, outliving
from ds_peft_patch.runtime import runtime
from ds_peft_patch.tensors import pointers
from ds_peft_patch.weights import gather, transfer, write
from ds_peft_patch.weights.finding import modules_under, sharded, sharded_among
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.wrapping import replaced

Method = Callable[..., object]


class Frame(ExitStack):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.owner = module, type(module).__name__
        self.weights: set[ShardedParam] = set()
        self.covered: set[nn.Module] = {module}  # the modules that need no frame of their own inside this one
        frames = runtime.thread.frames
        inherited = frames[-1].block_names if frames else frozenset()
        self.block_names: frozenset[str] = inherited.union(registry.declared_blocks(module))

    def hold(self, params: Iterable[Tensor | None], *, as_block: bool = False) -> None:
        frames, what = runtime.thread.frames, f"running {self.owner}"
        new = [weight for weight in sharded_among(params) if not any(weight in frame.weights for frame in frames)]
        if not new:
            return
        if not all(weight.is_gathered for weight in new):
            transfer.channel_of(new[0]).peers_may_read = True
        block = _block_of(self, new) if as_block and not is_bystander() else None
        self.enter_context(gather.held(new, what, stores=None, served=_fetcher().get(block) if block else {}))
        self.callback(write.keep_changes, [w for w in new if not w.contexts], f"changing a weight inside {self.owner}")
        self.weights.update(new)
        if torch.is_grad_enabled():
            self.enter_context(
                backward.watching(new, functools.partial(_read, block) if block else backward.read_alone)
            )
            for weight in new:
                weight.guard(self.owner)


class LazyParameters(dict[str, "nn.Parameter | None"]):
    """An adopted module's `_parameters`."""

    block: Block | None = None  # with which they were last gathered

    def __getitem__(self, name: str) -> nn.Parameter | None:
        param = super().__getitem__(name)
        if torch.compiler.is_compiling():
            return param
        if frames := runtime.thread.frames:
            if sharded(param) not in frames[-1].weights:
                frames[-1].hold([param])
        elif in_backward() and (weight := sharded(param)) and not weight.is_gathered:
            return backward.for_recomputation(weight)
        return param

    def __reduce__(self) -> tuple[object, ...]:  # Copies and pickles are plain; one that is partitioned is adopted.
        return dict, (), None, None, iter(self.items())


@contextmanager
def adopting() -> Iterator[None]:
    """While this is open, modules can be adopted."""
    try:
        with replaced(runtime, "adopting", True):
            yield
    finally:
        runtime.restore_modules()


def is_adopted(module: nn.Module) -> bool:
    return type(vars(module).get("_parameters")) is LazyParameters


def adopt(module: nn.Module) -> None:
    if not runtime.adopting or is_adopted(module):
        return
    vars(module)["_parameters"] = LazyParameters(module._parameters.items())
    runtime.altered[module] = dismiss
    vars(module).setdefault("_call_impl", MethodType(_call_impl, module))
    if framed := _framed_forward(module.__class__):  # Containers have no forward.
        vars(module).setdefault("forward", MethodType(framed, module))


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Adopt for a while a module that is an engine's."""
    restore = runtime.altered.get(module)
    adopt(module)
    try:
        yield
    finally:
        dismiss(module)
        if restore:
            runtime.altered[module] = restore


def adopt_if_partitioned(module: nn.Module) -> None:
    """For a module whose children have been seen to already."""
    children = (child for child in module._modules.values() if child is not None)
    if sharded_among(module._parameters.values()) or any(map(is_adopted, children)):
        adopt(module)


def dismiss(module: nn.Module) -> None:
    if is_adopted(module):
        vars(module)["_parameters"] = dict(module._parameters.items())
    for name in ("forward", "_call_impl"):
        method = vars(module).get(name)
        # By its globals: functools.wraps gives a forward the module and the name of the one that it wraps.
        ours = isinstance(method, MethodType) and getattr(method.__func__, "__globals__", None) is globals()
        if ours and vars(module)[name].__self__ is module:
            del vars(module)[name]
    if runtime.altered.get(module) is dismiss:
        del runtime.altered[module]


def _call_impl(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return _enter(type(module)._call_impl, module, args, kwargs)


@functools.cache
def _framed_forward(cls: type[nn.Module]) -> Method | None:
    declared = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
    if declared is nn.Module.forward or not callable(declared) or isinstance(declared, staticmethod):
        return None

    @functools.wraps(declared)  # Trainer and generate read the signature.
    def forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return _enter(linear.forward if declared is nn.Linear.forward else type(module).forward, module, args, kwargs)

    forward.__name__ = "forward"  # A bound method is pickled by this name.
    return forward


def _enter(method: Method, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> object:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_enter)(method, module, args, kwargs)
    frames = runtime.thread.frames
    if not is_adopted(module):
        return method(module, *args, **kwargs)
    if frames and module in frames[-1].covered:
        with backward.saving_by_reference():  # A checkpoint may have begun since, and will run this in its own frame.
            return method(module, *args, **kwargs)
    with Frame(module) as frame:
        if not frames:
            pointers.expire()
            if not in_backward() and not is_bystander():
                _fetcher().finish()  # A backward that failed has not.
                frame.callback(_fetcher().finish)
        frame.enter_context(backward.saving_by_reference())
        frames.append(frame)
        frame.callback(frames.pop)
        if _is_block(module, frame.block_names):
            frame.covered.update(modules_under([module]))
        if not linear.large_weight(module):
            frame.hold((param for part in frame.covered if is_adopted(part) for param in _eager(part)), as_block=True)
        elif not is_bystander():
            _fetcher().leave()
        output = method(module, *args, **kwargs)
        return outliving(output, frame.weights) if frame.weights else output


def _fetcher() -> Fetcher:
    runtime.fetcher = runtime.fetcher or Fetcher()
    return runtime.fetcher


def _block_of(frame: Frame, weights: list[ShardedParam]) -> Block | None:
    """The same as in the last call, so that what has followed it is known."""
    known = frame.module._parameters.block
    # A checkpoint inside a block runs its parts again, one by one.
    if known and (known.weights == weights or (in_backward() and set(known.weights).issuperset(weights))):
        return known
    block = Block(frame.owner, weights) if Block.is_possible(weights) else None
    for part in filter(is_adopted, frame.covered):
        part._parameters.block = block
    return block


def _read(block: Block, weight: ShardedParam) -> Tensor:
    value = _fetcher().get(block).get(weight.id) if in_backward() and weight.is_released else None
    return backward.read_alone(weight) if value is None else value


def _is_block(module: nn.Module, declared: frozenset[str]) -> bool:
    if registry.is_block(type(module)):
        return True
    # Models declare whole towers and all their experts as well, which are too large to gather at once.
    return type(module).__name__ in declared and not any(isinstance(m, nn.ModuleList) for m in modules_under([module]))


def _eager(module: nn.Module) -> list[nn.Parameter | None]:
    """All but a table, of which a lookup needs only some rows."""
    is_table = isinstance(module, nn.Embedding)
    return [param for name, param in module._parameters.items() if not (is_table and name == "weight")]
