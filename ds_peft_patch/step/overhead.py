"""Work that DeepSpeed does for every module or weight in each step. With LoRA there are thousands of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace

from torch import nn
from torch.compiler import is_dynamo_compiling

from ds_peft_patch.patches import BLOCK_FETCH
from ds_peft_patch.step.engine import Engine
from ds_peft_patch.upstream import Optimizer
from ds_peft_patch.weights import PIN
from ds_peft_patch.wrapping import replaced


def listing_modules_quickly(engine: Engine | None) -> AbstractContextManager[None]:
    """Each forward walks all modules twice, to flag those whose weights a look at them must gather."""
    deepspeed = engine.deepspeed() if engine else None
    if not deepspeed or not engine or not engine.runner.in_force or deepspeed.flops_profiler_enabled():
        return nullcontext()
    return replaced(engine.root, "modules", engine.runner.accessed.__iter__)


@BLOCK_FETCH.installs("deepspeed", uses=["runtime.zero.parameter_offload.ZeROOrderedDict"])
@contextmanager
def _looking_up_quickly() -> Iterator[None]:
    """DeepSpeed's table of a module's parameters checks at length whether to gather one. None that we hold needs it."""
    from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict

    original = ZeROOrderedDict.__getitem__

    def look_up(table: dict[str, nn.Parameter | None], name: str) -> nn.Parameter | None:
        if not is_dynamo_compiling():
            param = dict.__getitem__(table, name)
            if param is None or PIN in param.__dict__.get("ds_active_sub_modules", ()):
                return param
        return original(table, name)

    with replaced(ZeROOrderedDict, "__getitem__", look_up):
        yield


def releasing_blocks(engine: Engine) -> AbstractContextManager[None]:
    """Around DeepSpeed's release of all weights. Leave it only those that need more than emptying."""
    if not engine.runner.in_force:
        return nullcontext()
    in_flight, rest = {id(param) for param in engine.root.ds_inflight_param_registry}, []
    for weight in engine.runner.weights:
        if weight not in engine.runner.block_of or weight.users or weight.holds or id(weight.param) in in_flight:
            rest.append(("", weight.param))
        elif weight.is_whole:
            weight.release()
    remainder = SimpleNamespace(named_parameters=lambda recurse: rest, ds_external_parameters=list)
    return replaced(engine.offload, "module", remainder)


def shards_are_in_place(optimizer: Optimizer, group: int) -> bool:
    address = optimizer.fp16_partitioned_groups_flat[group].data_ptr()
    for shard in optimizer.fp16_partitioned_groups[group]:
        if shard.data_ptr() != address:
            return False
        address += shard.nbytes
    return True
