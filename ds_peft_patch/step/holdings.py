"""As training starts, a line for each large model in the process: how much of it a rank holds."""

from __future__ import annotations

import logging
from typing import NamedTuple

import torch.distributed as dist
from torch import nn

from ds_peft_patch.activity import size_text
from ds_peft_patch.errors import logger
from ds_peft_patch.step.state import Models, existing
from ds_peft_patch.weights import modules_under, placeholders, weight_of

LARGE = 10**8  # bytes. A smaller model counts if it is a tenth of the largest


class _Holding(NamedTuple):
    name: str
    total: int  # bytes
    whole: int  # of the weights that are not partitioned
    shards: int


def report_once() -> None:
    """It walks all of Python's objects, so only rank 0 does it, and only for a log that is read."""
    if Models.current.are_reported:
        return
    Models.current.are_reported = True
    if dist.get_rank() == 0 and dist.get_world_size() > 1 and logger.isEnabledFor(logging.INFO):
        holdings = _holdings()
        for holding in [each for each in holdings if each.total >= min(LARGE, holdings[0].total / 10)]:
            logger.info("ds_peft_patch: %s", _line(holding))


def _holdings() -> list[_Holding]:
    """The largest first. A weight that several models have counts for the largest."""
    from deepspeed import DeepSpeedEngine

    modules = [m for m in existing(nn.Module) if "_modules" in vars(m) and not isinstance(m, DeepSpeedEngine)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    roots = {id(root): (root, _sizes(root)) for root in modules if id(root) not in inner}
    holdings, seen = [], set[int]()
    for root, sizes in sorted(roots.values(), key=lambda each: -sum(size[0] for size in each[1].values())):
        if own := [size for key, size in sizes.items() if key not in seen]:
            holdings.append(_Holding(type(root).__name__, *map(sum, zip(*own, strict=True))))
        seen.update(sizes)
    return holdings


def _sizes(root: nn.Module) -> dict[int, tuple[int, int, int]]:
    """By the id of each parameter, as in `_Holding`."""
    sizes = {}
    with placeholders():
        for param in [param for part in modules_under([root]) for param in part._parameters.values()]:
            if weight := weight_of(param):
                sizes[id(param)] = weight.nbytes, 0, weight.shard_numel * weight.dtype.itemsize
            elif param is not None and not param.is_meta and not nn.parameter.is_lazy(param):
                sizes[id(param)] = (size := param.numel() * param.element_size()), size, 0
    return sizes


def _line(holding: _Holding) -> str:
    name, total, whole, shards = holding
    line = f"a rank holds {size_text(whole + shards)} of the {size_text(total)} of {name}."
    if 2 * whole <= total:
        return line
    return (
        f"{line} It is not partitioned, and so whole on every rank that has it. To partition it, run "
        "deepspeed.zero.Init(module=model, config_dict_or_path=config) on every rank."
    )
