"""Work that DeepSpeed does for every module or weight in each step. With LoRA there are thousands of them."""

from __future__ import annotations

from contextlib import ExitStack
from types import SimpleNamespace
from typing import TYPE_CHECKING

from ds_peft_patch.engine.tracking import engine_behind
from ds_peft_patch.weights import transfer
from ds_peft_patch.weights.finding import modules_under, sharded_among, sharded_in
from ds_peft_patch.wrapping import Call, T, replaced

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer


def list_modules_quickly(call: Call[T], deepspeed: DeepSpeedEngine) -> T:
    if not (engine := engine_behind(deepspeed)) or not engine.blocks.in_force:
        return call()
    with replaced(engine.root, "modules", lambda: iter(modules_under([engine.root]))):
        return call()


def release_all(call: Call[None], offload: DeepSpeedZeRoOffload) -> None:
    """Leave to DeepSpeed only the weights that need more than emptying."""
    with ExitStack() as stack:
        if (engine := engine_behind(offload)) and engine.blocks.in_force:
            engine.blocks.clear()
            engine.absorb_additions()
            in_flight, rest = {id(param) for param in engine.root.ds_inflight_param_registry}, []
            for weight in sharded_in(engine.root):
                if not weight.in_block or weight.in_use or weight.is_open or id(weight.param) in in_flight:
                    rest.append(("", weight.param))
                elif weight.has_copy:
                    weight.release()
            remainder = SimpleNamespace(named_parameters=lambda recurse: rest, ds_external_parameters=list)
            stack.enter_context(replaced(offload, "module", remainder))
        call()


def gather_persistent(call: Call[None], optimizer: Optimizer) -> None:
    """After a step. DeepSpeed would make a collective for each."""
    if (engine := engine_behind(optimizer)) and engine.blocks.in_force:
        weights = [w for w in sharded_among(optimizer.persistent_parameters) if w.in_block and w.is_released]
        for channel, shared in transfer.by_channel(weights).items():
            if channel.size > 1:  # Otherwise DeepSpeed uses the shards themselves.
                with channel.agreed(), channel.watched("in the optimizer step"):
                    (gather := transfer.Gather(shared, channel)).start()
                    values = gather.values()
                for weight in shared:
                    weight.fill(values[weight.id])
    call()
