"""The calls by which a script drops gradients, and DeepSpeed's own ways to read and set them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from torch import Tensor, nn

from ds_peft_patch.patches import CORE, GRADIENTS
from ds_peft_patch.step import failures
from ds_peft_patch.step.accumulation import Drop
from ds_peft_patch.step.engine import all_engines, engine_behind
from ds_peft_patch.upstream import ENGINE, OPTIMIZER, DeepSpeedEngine, Optimizer
from ds_peft_patch.weights import placeholders, weight_of, weights_among
from ds_peft_patch.wrapping import Call, replaced


@CORE.wraps(f"{ENGINE}.zero_grad")
def _zero_engine_grad(call: Call[None], deepspeed: DeepSpeedEngine, /) -> None:
    """DeepSpeed clears only `.grad`, from which a gradient is gone once it is reduced."""
    if not (engine := engine_behind(deepspeed)):
        return call()
    failures.give_up_failed_batch(engine)
    engine.drop_gradients(engine.root, Drop.BATCH, to_none=True)
    with placeholders():
        return call()


@CORE.wraps(f"{OPTIMIZER}.zero_grad")
def _zero_optimizer_grad(call: Call[None], optimizer: Optimizer, /, set_to_none: bool) -> None:
    """Without the plugin too, this one starts an accumulation afresh."""
    if not (engine := engine_behind(optimizer)):
        return call()
    failures.give_up_failed_batch(engine)
    if engine.gradients:
        engine.drop_gradients(engine.root, Drop.ALL, to_none=set_to_none)
    # Each step calls it twice, to clear what we have taken long before.
    with replaced(optimizer, "fp16_groups", []) if engine.gradients else placeholders():
        return call()


@GRADIENTS.wraps("torch:nn.Module.zero_grad")
def _zero_module_grad(call: Call[None], module: nn.Module, /, set_to_none: bool) -> None:
    engines = [engine for engine in all_engines() if engine.has_gradients]
    for engine in engines:
        engine.drop_gradients(module, Drop.BATCH, to_none=set_to_none)
    with placeholders() if engines else nullcontext():
        call()


def zero_inner_grad(optimizer: Optimizer, original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """In place of the method of the user's own optimizer, from which DeepSpeed has taken the parameters."""
    if GRADIENTS.on and (engine := engine_behind(optimizer)):
        engine.drop_gradients(engine.root, Drop.BATCH, to_none=bool([*args, *kwargs.values(), True][0]))
    original(*args, **kwargs)


@GRADIENTS.wraps(f"{OPTIMIZER}.get_fp32_grad_for_param")
@GRADIENTS.wraps(f"{OPTIMIZER}.get_local_fp32_grad_for_param")
def _read(call: Call[Tensor | None], optimizer: Optimizer, /, param: nn.Parameter) -> Tensor | None:
    """`safe_get_full_grad` and `safe_get_local_grad` must see what has been done to `p.grad`."""
    engine, weight, value = engine_behind(optimizer), weight_of(param), call()
    if value is None or not weight or not engine or not engine.gradients:
        return value
    multiplier = engine.gradients.accumulation.multiplier(weight)
    return value if multiplier == 1 else value * multiplier if multiplier else value.new_zeros(value.shape)


@GRADIENTS.wraps(f"{OPTIMIZER}.set_fp32_grad_for_param")
@GRADIENTS.wraps(f"{OPTIMIZER}.set_local_grad_for_param")
def _set(call: Call[None], optimizer: Optimizer, /, param: nn.Parameter) -> None:
    """`safe_set_full_grad` and `safe_set_local_grad`."""
    _overwrite(call, optimizer, [param])


@GRADIENTS.wraps(f"{OPTIMIZER}.update_fp32_grad_for_param_vectorized", optional=True)
def _set_many(call: Call[None], optimizer: Optimizer, /, param_list: Sequence[nn.Parameter]) -> None:
    """It reads the shards themselves, on every rank."""
    if (engine := engine_behind(optimizer)) and engine.gradients and engine.gradients.accumulation.edits():
        engine.gradients.finish(optional=False)
    _overwrite(call, optimizer, param_list)


def _overwrite(call: Call[None], optimizer: Optimizer, params: Sequence[nn.Parameter]) -> None:
    if not (engine := engine_behind(optimizer)) or not (gradients := engine.gradients):
        return call()
    weights = [w for w in weights_among(params) if w.param.requires_grad and w.id in gradients.reducer.trained]
    for weight in weights:
        gradients.accumulation.note_set(weight)
    call()
    for weight in weights:
        gradients.reducer.note_set(weight)
    return None
