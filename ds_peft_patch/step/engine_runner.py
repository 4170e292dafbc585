"""An engine's blocks. Inside one, DeepSpeed's hooks are skipped.

The hooks stay where they are, so a submodule that is called from outside its block goes through DeepSpeed as before.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ds_peft_patch.patches import BLOCK_FETCH
from ds_peft_patch.ranks.threads import in_backward
from ds_peft_patch.step import hooks, saved
from ds_peft_patch.step.blocks import Block, find_blocks, transient_numel
from ds_peft_patch.step.calls import Method, Route, is_callable
from ds_peft_patch.step.fetcher import Fetcher
from ds_peft_patch.step.runner import Runner, is_running
from ds_peft_patch.upstream import Offload
from ds_peft_patch.weights import Hold, Weight, gather, weights_in
from ds_peft_patch.wrapping import replaced

_COORDINATOR = "_PartitionedParameterCoordinator__"


class EngineRunner(Runner):
    def __init__(self, offload: Offload, fetcher: Fetcher) -> None:
        super().__init__(fetcher)
        self.block_of: dict[Weight, Block] = {}
        self._offload, self._route = offload, Route(self._call)
        self._blocks: dict[nn.Module, Block] = {}
        self._installed: ExitStack | None = None
        self._room, self._all_fit = 0, False  # elements of blocks that may be kept for later
        self._hook_ids: set[int] = set()  # DeepSpeed's
        self._in_backward: tuple[Block, ExitStack] | None = None
        self._in_forward = self._generating = False

    @property
    def in_force(self) -> bool:
        return self._installed is not None and bool(self._blocks)

    def install(self) -> None:
        if self._installed is not None or not BLOCK_FETCH.on:
            return
        undo = self._installed = ExitStack()
        crowded = self._lay_out()
        for part in {part for block in self._blocks.values() for part in block.modules}:
            if is_callable(part) and hooks.is_hooked(part):
                self._route.attach(part)
                undo.callback(self._route.detach, part)
        # DeepSpeed no longer sees the blocks between the embedding and the head, and would keep both throughout.
        for setting in ("prefetch_bucket_sz", "max_reuse_dist_in_numel") if crowded else ():
            undo.enter_context(replaced(self._offload.param_coordinator, _COORDINATOR + setting, 0))

    def uninstall(self) -> None:
        if self._installed is not None:
            self.clear()
            self._installed.close()
            self._installed = None

    def clear(self) -> None:
        """Free all that is gathered."""
        self._leave_backward()
        self.fetcher.finish()

    @contextmanager
    def forward(self, trains: bool) -> Iterator[None]:
        """Around a forward of the model. The last blocks stay for its backward, as far as there is room."""
        self.install()
        if self._in_backward:  # That backward has failed.
            self.clear()
        keeps = trains or (self._generating and self._all_fit)
        self.fetcher.room, self._in_forward = self._room if keeps else 0, True
        self._hook_ids = hooks.ids_of(self._offload, self._hook_ids)
        try:
            yield
        finally:
            self._in_forward = False
            self.fetcher.finish(keep=keeps)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """A model that fits into the budget is gathered once for all tokens."""
        try:
            with replaced(self, "_generating", True):
                yield
        finally:
            self.clear()

    def read_in_backward(self, block: Block, weight: Weight) -> Tensor:
        if not weight.await_whole() and in_backward():  # It has not come by the block's output.
            self._enter_backward(block)
        return weight.data if weight.is_whole else saved.read_alone(weight)

    def _lay_out(self) -> bool:
        """Find the blocks, and their share of the budget. Returns whether the other weights must make room for them."""
        offload, weights = self._offload, weights_in(self._offload.module)
        persistent = sum(weight.numel for weight in weights) - transient_numel(weights)
        budget = offload._max_available_parameters_in_numel - persistent
        found = find_blocks(offload.module, budget, self._is_ours, _params_of, self._blocks.get)
        blocks = {} if _gathers_in_its_own_way(offload, weights) else dict(found)
        inside = {weight: block for block in blocks.values() for weight in block.weights}
        outside = [weight.numel for weight in weights if weight not in inside and not weight.is_persistent]
        largest = max((transient_numel(block.weights) for block in blocks.values()), default=0)
        crowded = sum(outside) + 2 * largest > budget
        if crowded and sum(outside) > sum(weight.numel for weight in inside):
            blocks, inside = {}, {}
        room = budget - (max(outside, default=0) if crowded else sum(outside))
        self._blocks, self.block_of = blocks, inside
        self._room = max(min(room, offload._max_reuse_distance_in_numel), 0)
        self._all_fit = sum(block.numel for block in blocks.values()) <= self._room
        return crowded and bool(blocks)

    def _is_ours(self, module: nn.Module) -> bool:
        return module is not self._offload.module and hooks.is_hooked(module)

    def _call(self, method: Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if not (block := self._blocks.get(module)):
            inside = is_running(module) or (self._in_backward and module in self._in_backward[0].modules)
            return (
                hooks.call_without(self._hook_ids, module, args, kwargs) if inside else method(module, *args, **kwargs)
            )
        if not hooks.is_hooked(module):
            return method(module, *args, **kwargs)
        with ExitStack() as stack:
            if in_backward():  # A checkpoint runs it again.
                self._enter_backward(block)
            else:
                self._hook_ids = hooks.ids_of(self._offload, self._hook_ids)
                stack.callback(self.fetcher.leave if self._in_forward else self.fetcher.finish)
            output = self.run(block, lambda: hooks.call_without(self._hook_ids, module, args, kwargs))
        if torch.is_grad_enabled():
            given = {id(value) for value in (*args, *kwargs.values())}  # What a block passes on is some earlier one's.
            for tensor in [output] if isinstance(output, Tensor) else tree_leaves(output):
                if type(tensor) is Tensor and tensor.grad_fn and id(tensor) not in given:
                    tensor.grad_fn.register_prehook(functools.partial(self._enter_backward, block))
        return output

    def _enter_backward(self, block: Block, *_: object) -> None:
        """A custom function may have kept a parameter, so a block is held until backward reaches the next."""
        if self._in_backward and self._in_backward[0] is block:
            return
        if not self._in_backward:
            saved.at_end(self._leave_backward)
        self._leave_backward()
        self.fetcher.room = self._room
        stack = ExitStack()
        stack.enter_context(gather.held(block.weights, block.what, Hold.COMPUTE, self.fetcher.get(block)))
        self._in_backward = block, stack

    def _leave_backward(self) -> None:
        if self._in_backward:
            (_, stack), self._in_backward = self._in_backward, None
            stack.close()


def _params_of(module: nn.Module) -> list[nn.Parameter | None]:
    """With DeepSpeed's "external" parameters, those that the module reads from elsewhere."""
    return [*module._parameters.values(), *vars(module).get("_external_params", {}).values()]


def _gathers_in_its_own_way(offload: Offload, weights: list[Weight]) -> bool:
    """ZeRO++, ZenFlow, Reflow, SuperOffload, and torch autocast, which sends weights in a lower precision."""
    if offload._zero_patch.has_foreign_step:
        return True
    if offload.zero_param_parallel_group or offload.zero_quantized_weights or getattr(offload, "zenflow", False):
        return True
    return any("comm_dtype" in vars(w.param) or w.param.ds_zero_param_process_group for w in weights)
