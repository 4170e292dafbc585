"""A training step begins on all ranks or on none."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from ds_peft_patch.engine import failures
from ds_peft_patch.engine.tracking import Engine, engine_behind
from ds_peft_patch.ranks.rounds import Reply
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import transfer, write
from ds_peft_patch.weights.finding import first_sharded, sharded_in
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer
    from torch import nn

    from ds_peft_patch.ranks.channel import Channel


def meet(engine: Engine, what: str, key: str, amount: int = 0) -> Reply:
    """Before DeepSpeed's collectives, in which a rank that never comes means a hang."""
    if runtime.serving and (weight := first_sharded(engine.root)):
        return transfer.channel_of(weight).reduce(what, (key, weight.id), amount=amount)
    return Reply(agreed=True)


def backward(call: Call[T], deepspeed: DeepSpeedEngine) -> T:
    if not (engine := engine_behind(deepspeed)):
        return call()
    with runtime.running:
        runtime.trainer = threading.get_ident()
        failures.refuse_leftovers(engine)
        if not engine.lockstep:  # Lockstep meets at the end.
            meet(engine, "starting backward", "backward")
        with failures.in_backward(engine):
            return call()


def optimizer_step(call: Call[T], optimizer: Optimizer) -> T:
    if engine := engine_behind(optimizer):
        failures.refuse_leftovers(engine)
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
