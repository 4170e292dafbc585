"""Reducing the gradients of weights that were used outside their modules: in a penalty, or a chunked or fused loss."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_peft_patch.engine import gradients
from ds_peft_patch.engine.tracking import engine_behind
from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.runtime import runtime
from ds_peft_patch.tensors import pointers
from ds_peft_patch.weights import transfer
from ds_peft_patch.weights.param import raw
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer


def around_backward(call: Call[T], deepspeed: DeepSpeedEngine) -> T:
    if not (engine := engine_behind(deepspeed)):
        return call()
    if engine.used_outside and hasattr(deepspeed.optimizer, "micro_step_id"):
        gradients.accumulate_from_zero(deepspeed.optimizer)
    result = call()
    # DeepSpeed never hears that a module whose inputs need no gradient has finished, and would use it until the step.
    for weight in list(runtime.weights.values()):
        if weight.in_use and not weight.holds and weight.engine is engine:
            weight.users.clear()
    return result


def finish_backward(call: Call[T], optimizer: Optimizer) -> T:
    if not (engine := engine_behind(optimizer)) or not engine.outside:
        return call()
    waiting, engine.outside = engine.outside, {}
    if engine.lockstep:
        while waiting:
            weight, grad = waiting.popitem()
            engine.lockstep.put(weight.param, grad)
        return call()
    for channel, weights in transfer.by_channel(sorted(waiting, key=lambda weight: weight.id)).items():
        what = "reducing the gradients of weights that the loss uses directly"
        channel.reduce(what, ("outside", [weight.id for weight in weights]))
        with channel.agreed(), raw():
            gradients.reduce_buckets(optimizer)  # They may hold the same weights' other gradients.
            for weight in weights:
                gradients.add_to_bucket(optimizer, weight.param, waiting.pop(weight))
    return call()


def before_step(call: Call[T], optimizer: Optimizer) -> T:
    pointers.expire()
    if (engine := engine_behind(optimizer)) and engine.outside:
        engine.outside = {}
        raise UnsupportedError(
            "partitioned weights have gradients from a backward() that the engine took no part in.\n"
            "Add that term to the loss that goes to engine.backward."
        )
    try:
        return call()
    finally:
        runtime.generation += 1


def zero_grad(call: Call[T], optimizer: Optimizer) -> T:
    if engine := engine_behind(optimizer):
        engine.outside = {}
    with raw():
        return call()
