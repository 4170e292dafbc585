"""An engine's blocks: each is gathered as one, and inside it DeepSpeed's hooks are skipped.

The hooks stay where they are, so a submodule that is called from outside its block goes through DeepSpeed as before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import unserializable_hook

from ds_peft_patch.engine import hooks
from ds_peft_patch.engine.layout import layout_of
from ds_peft_patch.ranks.stacks import in_backward
from ds_peft_patch.runner import backward
from ds_peft_patch.runner.fetcher import Block, Fetcher, outliving
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import gather
from ds_peft_patch.weights.finding import modules_under
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.wrapping import replaced

if TYPE_CHECKING:
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

_COORDINATOR = "_PartitionedParameterCoordinator__"


class _Unit(NamedTuple):
    block: Block
    modules: frozenset[nn.Module]
    weights: frozenset[ShardedParam]


class Blocks:
    def __init__(self, offload: DeepSpeedZeRoOffload, fetcher: Fetcher) -> None:
        self._offload, self._fetcher = offload, fetcher
        self._units: dict[nn.Module, _Unit] = {}
        self._unit_of: dict[ShardedParam, _Unit] = {}
        self._installed: ExitStack | None = None
        self._room, self._all_fit = 0, False
        self._hook_ids: set[int] = set()  # DeepSpeed's
        self._inside: frozenset[nn.Module] = frozenset()  # the modules of the innermost block that is in use
        self._in_backward: tuple[_Unit, ExitStack] | None = None
        self._in_forward = self._generating = False

    @property
    def in_force(self) -> bool:
        return self._installed is not None and bool(self._units)

    def install(self) -> None:
        if self._installed is not None or not runtime.fetching_blocks:
            return
        layout, earlier = layout_of(self._offload), self._units
        self._installed, self._units = ExitStack(), {}
        for module, weights in layout.blocks.items():
            same = module in earlier and earlier[module].block.weights == weights  # It knows what follows it.
            block = earlier[module].block if same else Block(type(module).__name__, weights)
            self._units[module] = _Unit(block, frozenset(modules_under([module])), frozenset(weights))
        self._unit_of = {weight: unit for unit in self._units.values() for weight in unit.weights}
        self._room, self._all_fit = layout.room, sum(unit.block.numel for unit in self._units.values()) <= layout.room
        self._take_calls(self._installed)
        for weight in self._unit_of:
            weight.in_block = True
            if weight.param.requires_grad:
                self._installed.enter_context(weight.param.register_hook(_whole_for_gradient(weight)))
        for setting in ("prefetch_bucket_sz", "max_reuse_dist_in_numel") if layout.restrains_deepspeed else ():
            self._installed.enter_context(replaced(self._offload.param_coordinator, _COORDINATOR + setting, 0))

    def uninstall(self) -> None:
        if self._installed is not None:
            self.clear()
            self._installed.close()
            self._installed = None

    def clear(self) -> None:
        """Free all that is gathered."""
        self._leave_backward()
        self._fetcher.finish()

    @contextmanager
    def forward(self, trains: bool) -> Iterator[None]:
        """Around a forward of the model. The last blocks stay for its backward, as far as there is room."""
        self.install()
        if self._in_backward:  # That backward has failed.
            self.clear()
        keeps = (trains and torch.is_grad_enabled()) or (self._generating and self._all_fit)
        self._fetcher.room, self._in_forward = self._room if keeps else 0, True
        self._hook_ids = hooks.ids_of(self._offload, self._hook_ids)
        try:
            yield
        finally:
            self._in_forward = False
            self._fetcher.finish(keep=keeps)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """A model that fits into the budget is gathered once for all tokens."""
        try:
            with replaced(self, "_generating", True):
                yield
        finally:
            self.clear()

    def need_in_backward(self, weight: ShardedParam) -> None:
        if (unit := self._unit_of.get(weight)) and in_backward():
            self._enter_backward(unit)

    def _take_calls(self, undo: ExitStack) -> None:
        def call_block(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            if module in self._units and hooks.is_hooked(module):
                return self._run(self._units[module], module, args, kwargs)
            return type(module)._call_impl(module, *args, **kwargs)

        def call_part(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            if module in self._inside:
                return hooks.call_without(self._hook_ids, module, args, kwargs)
            return type(module)._call_impl(module, *args, **kwargs)

        parts = {part for unit in self._units.values() for part in unit.modules}
        parts = {part for part in parts if hooks.is_callable(part) and hooks.is_hooked(part)}
        for part in parts:
            vars(part)["_call_impl"] = MethodType(call_block if part in self._units else call_part, part)
        undo.callback(lambda: [vars(part).pop("_call_impl", None) for part in parts])

    def _run(self, unit: _Unit, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        recomputes = in_backward()
        if recomputes:
            self._enter_backward(unit)
        with ExitStack() as stack:
            if not recomputes:
                self._hook_ids = hooks.ids_of(self._offload, self._hook_ids)
                stack.callback(self._fetcher.leave if self._in_forward else self._fetcher.finish)
            self._hold(unit, stack)
            if not torch.is_grad_enabled():
                return outliving(hooks.call_without(self._hook_ids, module, args, kwargs), unit.weights)
            stack.enter_context(backward.watching(unit.block.weights, read_in_backward))
            stack.enter_context(backward.saving_by_reference())
            output = outliving(hooks.call_without(self._hook_ids, module, args, kwargs), unit.weights)
        given = {id(value) for value in (*args, *kwargs.values())}  # What a block passes on is some earlier one's.
        for tensor in [output] if isinstance(output, Tensor) else tree_leaves(output):
            if type(tensor) is Tensor and tensor.grad_fn and id(tensor) not in given:
                tensor.grad_fn.register_prehook(functools.partial(self._enter_backward, unit))
        return output

    def _hold(self, unit: _Unit, stack: ExitStack) -> None:
        block = unit.block
        stack.enter_context(gather.held(block.weights, block.what, stores=None, served=self._fetcher.get(block)))
        stack.enter_context(replaced(self, "_inside", unit.modules))

    def _enter_backward(self, unit: _Unit, *_: object) -> None:
        """A block is in use from when backward reaches it until backward reaches another, or ends."""
        if self._in_backward and self._in_backward[0] is unit:
            return
        if not self._in_backward:
            backward.at_end(self._leave_backward)
        self._leave_backward()
        self._fetcher.room = self._room
        with ExitStack() as stack:
            self._hold(unit, stack)
            self._in_backward = unit, stack.pop_all()

    def _leave_backward(self) -> None:
        if self._in_backward:
            (_, stack), self._in_backward = self._in_backward, None
            try:
                stack.close()
            finally:
                self._inside = frozenset()


def read_in_backward(weight: ShardedParam) -> Tensor:
    _make_whole(weight)
    return weight.data if weight.has_copy else backward.read_alone(weight)


def _make_whole(weight: ShardedParam) -> None:
    """Backward may come into a block by another way than its output, such as an activation that a hook has kept."""
    if not weight.is_gathered and (engine := weight.engine):
        engine.need_in_backward(weight)


def _whole_for_gradient(weight: ShardedParam) -> Callable[[Tensor], None]:
    """torch refuses a gradient for a placeholder."""
    return unserializable_hook(lambda _: _make_whole(weight))
