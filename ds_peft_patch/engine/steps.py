"""A training step begins on all ranks or on none, and one that has failed leaves nothing to the next."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from ds_peft_patch.engine import gradients
from ds_peft_patch.engine.tracking import Engine, engine_behind
from ds_peft_patch.errors import RankMismatchError, UnsupportedError
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import transfer, write
from ds_peft_patch.weights.finding import first_sharded, sharded_in
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer
    from torch import nn

    from ds_peft_patch.ranks.channel import Channel


def meet(engine: Engine, what: str, key: str) -> None:
    """Before DeepSpeed's collectives, in which a rank that never comes means a hang."""
    if runtime.serving and (weight := first_sharded(engine.root)):
        transfer.channel_of(weight).reduce(what, (key, weight.id))


def backward(call: Call[T], deepspeed: DeepSpeedEngine) -> T:
    if not (engine := engine_behind(deepspeed)):
        return call()
    with runtime.running:
        runtime.trainer = threading.get_ident()
        _refuse_leftovers(engine)
        if not engine.lockstep:  # Lockstep meets at the end.
            meet(engine, "starting backward", "backward")
        try:
            return call()
        except BaseException:
            engine.backward_failed, engine.outside = True, {}
            engine.blocks.clear()
            gradients.discard_unreduced(deepspeed.optimizer)  # At once, as the error is often a lack of memory.
            if engine.lockstep:
                engine.lockstep.clear()
            # If this was the first backward since a step, there is nothing worth keeping.
            engine.may_drop_gradients = deepspeed.micro_steps % deepspeed.gradient_accumulation_steps() == 0
            raise


def zero_grad(call: Call[T], part: DeepSpeedEngine | Optimizer) -> T:
    if (engine := engine_behind(part)) and engine.backward_failed:
        engine.may_drop_gradients = True
    return call()


def recover(engine: Engine) -> None:
    """Before the first forward after a failed backward: take DeepSpeed back to where it is after a step."""
    deepspeed = engine.deepspeed()
    if not engine.backward_failed or not engine.may_drop_gradients or not deepspeed:
        return
    channel = transfer.channel_of(sharded_in(engine.root)[0])
    if not channel.reduce("going on after an error in backward", "recover").in_order:
        raise RankMismatchError(
            "backward failed at different points on different ranks, and their collectives no longer match.\n"
            "Restart the job from a checkpoint."
        )
    engine.backward_failed = False
    with channel.agreed():
        gradients.discard_reduced(deepspeed.optimizer)
        _reset_fetching(engine)


def optimizer_step(call: Call[T], optimizer: Optimizer) -> T:
    if engine := engine_behind(optimizer):
        _refuse_leftovers(engine)
    if "_zero_patch_channels" not in vars(optimizer):
        optimizer._zero_patch_channels = _channels(optimizer.module)
    return write.by_deepspeed(call, optimizer._zero_patch_channels, "in the optimizer step")


def start_optimizer(call: Call[T], module: nn.Module) -> T:
    """It moves the shards into flat buffers."""
    return write.by_deepspeed(call, _channels(module), "in deepspeed.initialize")


def load_checkpoint(call: Call[T], deepspeed: DeepSpeedEngine) -> T:
    return write.by_deepspeed(call, _channels(deepspeed.module), "in engine.load_checkpoint")


def save(call: Call[T], deepspeed: DeepSpeedEngine) -> T:
    for channel in _channels(deepspeed.module):
        channel.write("saving through the engine", "save")
    return call()


def _channels(module: nn.Module) -> list[Channel]:
    return list(transfer.by_channel(sharded_in(module)))


def _refuse_leftovers(engine: Engine) -> None:
    if engine.backward_failed:
        raise UnsupportedError(
            "an earlier backward failed halfway, and some of its gradients are in the engine's buffers.\n"
            "Call engine.zero_grad() on every rank, and go on with a new forward."
        )


def _reset_fetching(engine: Engine) -> None:
    offload = engine.offload
    if hasattr(offload, "release_backward_leftovers"):  # not in 0.16
        offload.release_backward_leftovers()
    offload.partition_all_parameters()
    engine.forget_trace()
    for module in engine.root.modules():
        for counter in {"applied_pre_backward_ref_cnt", "ds_grads_remaining"} & vars(module).keys():
            vars(module)[counter] = 0
