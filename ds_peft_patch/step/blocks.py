"""Blocks, the modules whose weights are gathered as one, and the rule for which modules those are."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from torch import nn

from ds_peft_patch.architectures import registry
from ds_peft_patch.step.calls import is_callable, is_model
from ds_peft_patch.weights import Weight, modules_under, transfer, weights_among

_VERSION = attrgetter("version")


class Block:
    """It learns which block follows it, in each direction."""

    def __init__(self, modules: Sequence[nn.Module], weights: list[Weight]) -> None:
        self.modules, self.weights = frozenset(modules), weights
        self.name = type(modules[0]).__name__
        self.what = f"running {self.name}"
        self.numel = sum(weight.numel for weight in weights)
        plain = all(weight.is_plain and weight.dtype == weight.padded_shard.dtype for weight in weights)
        channels = list(transfer.by_channel(weights))
        self.channel = channels[0] if plain and len(channels) == 1 else None  # None: only DeepSpeed can gather it
        self.is_resident = False  # whether its engine has it whole throughout each forward and backward
        self._successors: dict[bool, tuple[weakref.ref[Block] | None, bool]] = {}  # each with whether to count on it

    @classmethod
    def of(cls, modules: Sequence[nn.Module], weights: list[Weight], known: Block | None) -> Block:
        """The `known` one if nothing has changed, as that has learnt what follows it."""
        same = known and known.weights == weights and known.modules == frozenset(modules)
        return known if known and same else cls(modules, weights)

    @property
    def version(self) -> int:
        return sum(map(_VERSION, self.weights))

    def observe(self, backwards: bool, successor: Block | None) -> None:
        """A wrong guess costs a transfer, so after one it takes the same successor twice in a row."""
        now = weakref.ref(successor) if successor else None
        self._successors[backwards] = now, self._successors.get(backwards, (now,))[0] == now

    def successor(self, backwards: bool) -> Block | None:
        reference, trusted = self._successors.get(backwards, (None, False))
        return reference() if reference and trusted else None


def find_blocks(
    root: nn.Module,
    budget: int,
    is_ours: Callable[[nn.Module], bool],
    params_of: Callable[[nn.Module], Iterable[nn.Parameter | None]],
    known: Callable[[nn.Module], Block | None],
) -> Iterator[tuple[nn.Module, Block]]:
    """The outermost modules that are named as blocks, or their parts where two would exceed `budget` elements.

    `is_ours` tells the modules that the caller may run, and `params_of` what each needs without its children.
    """

    def search(module: nn.Module, names: set[str], wanted: bool, in_model: bool) -> Iterator[tuple[nn.Module, Block]]:
        wanted = wanted or registry.is_block(type(module)) or type(module).__name__ in names
        if wanted and is_callable(module) and is_ours(module):
            parts = modules_under([module])
            weights = weights_among(param for part in parts for param in params_of(part))
            fits = 2 * transient_numel(weights) <= budget and not any(map(is_model, parts))
            if fits and (block := Block.of(parts, weights, known(module))).channel:
                yield module, block
                return
        names, in_model = names.union(registry.declared_blocks(module)), in_model or is_model(module)
        for child in module.children():
            # Some transformers and diffusers models name no blocks, but all keep theirs in lists.
            listed = in_model and isinstance(module, nn.ModuleList) and bool(child._modules)
            yield from search(child, names, wanted or listed, in_model)

    return search(root, set(), False, False)


def transient_numel(weights: Iterable[Weight]) -> int:
    """Without the persistent ones, which an engine keeps whole anyway."""
    return sum(weight.numel for weight in weights if not weight.is_persistent)
