"""An engine's blocks. Inside one, DeepSpeed's hooks are skipped.

The hooks stay where they are, so a submodule that is called from outside its block goes through DeepSpeed as before.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ds_peft_patch.patches import BLOCK_FETCH
from ds_peft_patch.ranks.threads import in_backward
from ds_peft_patch.step import budget, hooks, saved
from ds_peft_patch.step.blocks import Block, find_blocks
from ds_peft_patch.step.calls import Method, Route, is_callable
from ds_peft_patch.step.fetcher import Fetcher
from ds_peft_patch.step.runner import Runner
from ds_peft_patch.step.state import Models, thread
from ds_peft_patch.upstream import Offload
from ds_peft_patch.weights import Hold, Weight, Weights, cache, gather, modules_under, weights_among, weights_in
from ds_peft_patch.wrapping import replaced

_COORDINATOR = "_PartitionedParameterCoordinator__"


class EngineRunner(Runner):
    def __init__(self, offload: Offload, fetcher: Fetcher) -> None:
        super().__init__(fetcher)
        self.plan, self.taken = budget.Plan(), 0  # and what other engines had claimed when it was made
        self.block_of: dict[Weight, Block] = {}
        self.weights: list[Weight] = []  # all of the model's
        self.accessed: list[nn.Module] = []  # the root, and the modules with a weight that a forward may find released
        self.may_keep = False  # whether a larger budget would keep more
        self.expects_backward = False  # whether a forward since the last step has made a graph
        self._offload, self._route = offload, Route(self._call)
        self._known: dict[nn.Module, Block] = {}
        self._installed: ExitStack | None = None
        self._in_resident: set[nn.Module] = set()  # the modules of the resident blocks
        self._hook_ids: set[int] = set()  # DeepSpeed's
        self._in_backward: tuple[Block, ExitStack] | None = None
        self._in_forward = self._holds_all = False

    @property
    def in_force(self) -> bool:
        return bool(self.plan.blocks or self.plan.resident)

    def install(self) -> None:
        if self._installed is not None or not BLOCK_FETCH.on:
            return
        undo = self._installed = ExitStack()
        self._lay_out()
        for part in {part for block in self.plan.blocks.values() for part in block.modules}:
            if is_callable(part) and hooks.is_hooked(part):
                self._route.attach(part)
                undo.callback(self._route.detach, part)
        self._in_resident = {part for block in self.plan.blocks.values() if block.is_resident for part in block.modules}
        for part in self._in_resident:
            undo.enter_context(hooks.without_gathering_on_access(part))
        # DeepSpeed no longer sees the blocks between the embedding and the head, and would keep both throughout.
        settings = ["max_reuse_dist_in_numel", *(["prefetch_bucket_sz"] if self.plan.blocks else [])]
        for setting in settings if self.plan.is_tight else ():
            undo.enter_context(replaced(self._offload.param_coordinator, _COORDINATOR + setting, 0))

    def uninstall(self) -> None:
        if self._installed is not None:
            self.clear()
            self._installed.close()
            cache.drop(self.plan.resident)
            self._installed, self.plan, self.block_of, self.weights, self.accessed = None, budget.Plan(), {}, [], []

    def clear(self) -> None:
        """Free all that is gathered, but for the resident weights."""
        self._leave_backward()
        self.fetcher.finish()

    @contextmanager
    def forward(self, trains: bool) -> Iterator[None]:
        """Around a forward of the model. The last blocks stay for its backward, as far as there is room."""
        self.install()
        if self._in_backward:  # That backward has failed.
            self.clear()
        self.fetcher.room, self._in_forward = self.plan.room if trains else 0, True
        self.expects_backward |= torch.is_grad_enabled()
        self._hook_ids = hooks.ids_of(self._offload, self._hook_ids)
        try:
            with self._holding(self.plan.resident, self._bring()):
                yield
        finally:
            self._in_forward = False
            self.fetcher.finish(keep=trains)

    def backward(self, *, may_diverge: bool) -> AbstractContextManager[None]:
        """Around any run of autograd. Ranks that may diverge do not meet for it: it may be for another model."""
        if not self.expects_backward or self._in_forward:
            return nullcontext()
        if not may_diverge:
            return self._holding(self.plan.resident, self._bring())
        values = {w.id: w.kept.value for w in self.plan.resident if w.kept}  # as the forward has used them
        return self._holding([w for w in self.plan.resident if w.id in values or w.is_whole], values)

    def is_holding(self, block: Block) -> bool:
        return self._holds_all and block.is_resident

    def read_in_backward(self, block: Block, weight: Weight) -> Tensor:
        if weight.await_whole():
            return weight.data
        if in_backward():  # It has not come by the block's output.
            self._enter_backward(block)
        return weight.data if weight.is_whole else saved.read_alone(weight)

    def _bring(self) -> dict[int, Tensor]:
        return budget.bring(self.plan.resident, self._what, self.plan.slack) if self.plan.resident else {}

    @property
    def _what(self) -> str:
        return f"running {type(self._offload.module).__name__}"

    @contextmanager
    def _holding(self, weights: list[Weight], values: dict[int, Tensor]) -> Iterator[None]:
        with gather.held(weights, self._what, Hold.COMPUTE, values):
            values.clear()  # So that a call of empty_cache frees them at the end of the pass.
            with replaced(self, "_holds_all", len(weights) == len(self.plan.resident)):
                yield

    def _lay_out(self) -> None:
        offload, weights, engine = self._offload, weights_in(self._offload.module), self._offload._zero_patch
        self.may_keep = not _gathers_in_its_own_way(offload, weights)
        if not self.may_keep:
            return
        others = [other for other in Models.current.live if other is not engine]
        for other in [other for other in others if engine.trains and not other.trains and not other.running]:
            other.runner.uninstall()
        cache.drop(weight for weight in list(Weights.current.by_id.values()) if not weight.engine)
        room = offload._max_available_parameters_in_numel - sum(w.numel for w in weights if w.is_persistent)
        self._known = dict(find_blocks(offload.module, room, self._is_ours, _params_of, self._known.get))
        self.taken = sum(other.runner.plan.claim for other in others)
        self.plan = budget.plan(offload, self._known, self.taken)
        self.block_of = {weight: block for block in self.plan.blocks.values() for weight in block.weights}
        moving, root = set(weights).difference(self.plan.resident), offload.module
        owners = [part for part in modules_under([root])[1:] if moving.intersection(weights_among(_params_of(part)))]
        self.weights, self.accessed = weights, [root, *owners]

    def _is_ours(self, module: nn.Module) -> bool:
        return module is not self._offload.module and hooks.is_hooked(module)

    def _call(self, method: Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if (frames := thread.frames) and module in frames[-1].block.modules:
            return hooks.call_without(self._hook_ids, module, args, kwargs)
        if not (block := self.plan.blocks.get(module)):
            held = self._in_backward and module in self._in_backward[0].modules
            if held or (self._holds_all and module in self._in_resident):  # A checkpoint runs a part of it again.
                return hooks.call_without(self._hook_ids, module, args, kwargs)
            return method(module, *args, **kwargs)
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
        if self.is_holding(block) or (self._in_backward and self._in_backward[0] is block):
            return
        if not self._in_backward:
            saved.at_end(self._leave_backward)
        self._leave_backward()
        self.fetcher.room = self.plan.room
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
