"""Partitioned modules that no engine has hooked. Such a module is *adopted*.

Outside the blocks, each module is a block of its own weights. A weight that is read from elsewhere, as parents read
their children's, joins the innermost block. Both ways into a module are taken over: PEFT calls `forward` directly, and
kernel libraries replace it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.patches import BLOCK_FETCH
from ds_peft_patch.ranks.threads import in_backward, is_background_thread
from ds_peft_patch.step import budget, hooks, large_linear, saved
from ds_peft_patch.step.blocks import Block, find_blocks
from ds_peft_patch.step.calls import Method, Route
from ds_peft_patch.step.fetcher import Fetcher
from ds_peft_patch.step.runner import Frame, Runner, is_running
from ds_peft_patch.step.state import Models, engine_of, thread
from ds_peft_patch.weights import (
    State,
    Weight,
    Weights,
    first_weight,
    modules_under,
    transfer,
    weight_of,
    weights_among,
)
from ds_peft_patch.weights.tensor import pointers


class EnginelessRunner(Runner):
    def __init__(self) -> None:
        super().__init__(Fetcher())
        self.adopted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._room = 0  # elements that the running model may add to the cache

    def call(self, method: Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        with ExitStack() as stack:
            if not any(frame.runner is self for frame in thread.frames):
                pointers.expire()
                stack.callback(thread.layout.clear)
                if not in_backward() and not is_background_thread():
                    self.fetcher.finish()  # A backward that failed has not.
                    stack.callback(self.fetcher.finish)
                    self._use_cache(module)
            return self.run(self._block_of(module), lambda: method(module, *args, **kwargs))

    def hold(self, frame: Frame, weights: list[Weight], fetched_as: Block | None = None) -> None:
        if not all(weight.await_whole() for weight in weights):
            transfer.channel_of(weights[0]).peers_may_read = True
        super().hold(frame, weights, fetched_as)
        for weight in weights if torch.is_grad_enabled() else ():
            if weight.state is not State.OPEN:  # That one gets a whole gradient without the plugin too.
                weight.refuse_gradients(frame.block.name)

    def read_in_backward(self, block: Block, weight: Weight) -> Tensor:
        value = self.fetcher.get(block).get(weight.id) if in_backward() and weight.is_released else None
        return saved.read_alone(weight) if value is None else value

    def _use_cache(self, root: nn.Module) -> None:
        """For a forward and its backward: a model keeps as much of itself as the engines have left of the budget."""
        self._block_of(root)
        parts = [block.weights for block in thread.layout.values() if block]
        inside = {module for block in thread.layout.values() if block for module in block.modules}
        parts += [weights_among(_needed_whole(module)) for module in thread.layout if module not in inside]
        weights = sorted({weight for part in parts for weight in part if _may_keep(weight)}, key=lambda w: w.id)
        self.fetcher.keeps, self._room = None, 0
        if not BLOCK_FETCH.on or not weights:
            return
        sizes = [sum(weight.numel for weight in part) for part in parts]
        room = weights[0].budget - sum(engine.runner.plan.claim for engine in Models.current.live)
        room = min(room - max(sizes) * (1 if sum(sizes) + max(sizes) <= room else 2), weights[0].reuse_distance)
        if room >= min(filter(None, sizes), default=0):
            budget.confirm(weights, f"running {type(root).__name__}")
            self._room = room - sum(w.numel for w in list(Weights.current.by_id.values()) if w.kept and not w.engine)
            self.fetcher.keeps = self._keeps

    def _keeps(self, block: Block) -> bool:
        wanted = sum(weight.numel for weight in block.weights if not weight.kept)
        if wanted > self._room or not all(map(_may_keep, block.weights)):
            return False
        self._room -= wanted
        return True

    def _block_of(self, module: nn.Module) -> Block:
        """Nothing reports changes to such a model, so its blocks are looked for whenever it is called."""
        if (known := _known_block(module)) and in_backward():  # A checkpoint may run only a part of it again.
            return known
        if module not in thread.layout:
            thread.layout.update(dict.fromkeys(modules_under([module])))
            if weight := first_weight(module):
                thread.layout.update(find_blocks(module, weight.budget, is_adopted, _needed_whole, _known_block))
        if not (block := thread.layout[module]):
            in_pieces = large_linear.weight_in_pieces(module)
            in_pieces = None if in_pieces and (in_pieces.kept or in_pieces.numel <= self._room) else in_pieces
            if in_pieces and not is_background_thread():
                self.fetcher.leave()
            block = Block.of([module], [] if in_pieces else weights_among(_needed_whole(module)), known)
        for part in filter(is_adopted, block.modules) if block is not known else ():
            part._parameters.block = block
        return block


class GatheringParameters(dict[str, "nn.Parameter | None"]):
    """An adopted module's `_parameters`."""

    block: Block | None = None  # with which they were last gathered

    def __getitem__(self, name: str) -> nn.Parameter | None:
        param = super().__getitem__(name)
        if torch.compiler.is_compiling() or not (weight := weight_of(param)):
            return param
        if frames := thread.frames:
            if weight not in frames[-1].weights and (runner := Models.current.runner):
                runner.hold(frames[-1], [weight])
        elif in_backward() and not weight.await_whole():
            return saved.for_recomputation(weight)
        return param

    def __reduce__(self) -> tuple[object, ...]:  # Copies and pickles are plain; one that is partitioned is adopted.
        return dict, (), None, None, iter(self.items())


def is_adopted(module: nn.Module) -> bool:
    return type(vars(module).get("_parameters")) is GatheringParameters


def adopt(module: nn.Module) -> None:
    """Unless it is an engine's."""
    if "_forward_pre_hooks" in vars(module) and not hooks.is_hooked(module) and not engine_of(module):
        _take_over(module)


def adopt_tree(root: nn.Module) -> None:
    for module in filter(first_weight, root.modules()):
        adopt(module)


def adopt_if_partitioned(module: nn.Module) -> None:
    """For a module whose children have been seen to already."""
    children = (child for child in module._modules.values() if child is not None)
    if weights_among(module._parameters.values()) or any(map(is_adopted, children)):
        adopt(module)


def restore(module: nn.Module) -> None:
    """Undo `adopt`."""
    if is_adopted(module):
        vars(module)["_parameters"] = dict(module._parameters.items())
    _ROUTE.detach(module)
    if _is_routed(vars(module).get("forward")) and vars(module)["forward"].__self__ is module:
        del vars(module)["forward"]


def without_routes(state: hooks.ModuleState) -> hooks.ModuleState:
    if type(state.get("_parameters")) is not GatheringParameters:
        return state
    return {name: value for name, value in state.items() if name != "_call_impl" and not _is_routed(value)}


@contextmanager
def bypassing_engine(root: nn.Module) -> Iterator[None]:
    """Run `root` without its engine. The engine's trace and gathered set stay the same as on the other ranks."""
    with ExitStack() as stack:
        for module in filter(hooks.is_hooked, root.modules()):
            state, stripped = vars(module), hooks.stripped(vars(module))
            stack.callback(state.update, {name: state[name] for name in stripped})
            state.update(stripped)
            stack.callback(restore, module)
            _take_over(module)
        yield


def _is_routed(forward: object) -> bool:
    """By its globals: functools.wraps gives a forward the module and the name of the one that it wraps."""
    return type(forward) is MethodType and getattr(forward.__func__, "__globals__", None) is globals()


def _take_over(module: nn.Module) -> None:
    if (runner := Models.current.runner) and not is_adopted(module):
        vars(module)["_parameters"] = GatheringParameters(module._parameters.items())
        runner.adopted.add(module)
        _ROUTE.attach(module)
        if forward := _routed_forward(module.__class__):  # Containers have none.
            vars(module).setdefault("forward", MethodType(forward, module))


@functools.cache
def _routed_forward(cls: type[nn.Module]) -> Method | None:
    declared = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
    if declared is nn.Module.forward or not callable(declared) or isinstance(declared, staticmethod):
        return None

    @functools.wraps(declared)  # Trainer and generate read the signature.
    def forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        method = large_linear.forward if declared is nn.Linear.forward else type(module).forward
        return _call(method, module, args, kwargs)

    forward.__name__ = "forward"  # A bound method is pickled by this name.
    return forward


def _call(method: Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_call)(method, module, args, kwargs)
    if not is_adopted(module) or not (runner := Models.current.runner):
        return method(module, *args, **kwargs)
    if not is_running(module):
        return runner.call(method, module, args, kwargs)
    with saved.by_reference():  # A checkpoint may have begun since, and will run this in a frame of its own.
        return method(module, *args, **kwargs)


_ROUTE = Route(_call)


def _may_keep(weight: Weight) -> bool:
    return weight.is_plain and not weight.engine and not weight.parked_from and not budget.is_its_shard(weight)


def _known_block(module: nn.Module) -> Block | None:
    return module._parameters.block


def _needed_whole(module: nn.Module) -> list[nn.Parameter | None]:
    """All but a table, of which a lookup needs only some rows."""
    if not is_adopted(module):
        return []
    is_table = isinstance(module, nn.Embedding)
    return [param for name, param in module._parameters.items() if not (is_table and name == "weight")]
