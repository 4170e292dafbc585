"""One line, after an engine's first steps, on what a step moves and whether a larger budget would stop that."""

from __future__ import annotations

import torch.distributed as dist

from ds_peft_patch.activity import size_text
from ds_peft_patch.errors import logger
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.step import budget
from ds_peft_patch.step.engine import Engine
from ds_peft_patch.weights import streams, weights_in

STEP = 3  # by when DeepSpeed prefetches, and the optimizer has its state
_USABLE = 0.9  # of a device's memory


def after_step(engine: Engine) -> None:
    engine.steps += 1
    if engine.steps == STEP - 1:
        Peers.current.bytes_moved = 0
    elif engine.steps == STEP:
        moved, Peers.current.bytes_moved = Peers.current.bytes_moved, None
        if moved is not None and dist.get_rank() == 0:
            logger.info("ds_peft_patch: %s", _line(engine, moved))


def _line(engine: Engine, moved: int) -> str:
    accelerator, weights = streams.accelerator(), weights_in(engine.root)
    used, total = accelerator.max_memory_allocated() or 0, accelerator.total_memory() or 0
    line = f"the device has used {size_text(used)} of {size_text(total)}, "
    line += f"and a step moves {size_text(moved)} between the ranks."
    resident = set(engine.runner.plan.resident)
    moving = sum(weight.nbytes for weight in weights if weight not in resident and not weight.is_persistent)
    if not engine.runner.may_keep or not moving:
        return line if moving else f"{line} The whole model is kept, so only what is trained moves."
    if used + moving > _USABLE * total:
        return f"{line} There is no room to keep the other {size_text(moving)} of the model whole."
    wanted = engine.runner.taken + budget.to_keep_all(weights)
    return (
        f"{line} There is room for the other {size_text(moving)} of the model: with stage3_max_live_parameters and "
        f"stage3_max_reuse_distance at {wanted}, only what is trained would move."
    )
