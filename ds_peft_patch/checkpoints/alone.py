"""`save_checkpoint` on only some ranks, as under `if accelerator.is_main_process`. DeepSpeed would hang.

Each rank writes its own two files, when it is asked to as for a read. No step comes between, as that needs all ranks.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_peft_patch.errors import PeerError, describe
from ds_peft_patch.patches import CHECKPOINTS
from ds_peft_patch.step.engine import engine_of_weight
from ds_peft_patch.upstream import DeepSpeedEngine
from ds_peft_patch.weights import Weight, Weights, placeholders, transfer, weight_of, weights_in
from ds_peft_patch.wrapping import Call, replaced

WHAT = "saving through the engine"


def can_be_sent(client_state: object) -> bool:
    """Every rank's file must have it, and only JSON travels between the ranks."""
    try:
        return json.loads(json.dumps(client_state)) == client_state
    except (TypeError, ValueError):
        return False


def save(call: Call[bool], deepspeed: DeepSpeedEngine) -> bool:
    folder, tag = Path(call.get("save_dir")).absolute(), call.get("tag")
    tag, weight = f"global_step{deepspeed.global_steps}" if tag is None else str(tag), weights_in(deepspeed.module)[0]
    order = [str(folder), tag, call.get("client_state"), bool(call.get("exclude_frozen_parameters"))]
    if (failures := transfer.channel_of(weight).commission(WHAT, weight.id, json.dumps(order))) is None:
        return call()  # The others have come after all.
    if failure := next((f"rank {rank} failed while {WHAT}: {text}" for rank, text in enumerate(failures) if text), ""):
        raise PeerError(failure)
    if call.get("save_latest"):
        (folder / "latest").write_text(tag)
    return True


@CHECKPOINTS.installs("deepspeed", uses=[f"DeepSpeedEngine._save{kind}_checkpoint" for kind in ("", "_zero")])
@contextmanager
def _taking_orders() -> Iterator[None]:
    with replaced(Weights.current, "on_commission", _write_own_files):
        yield


def _write_own_files(weight: Weight, order: str) -> str:
    """Returns why it has failed, or "". It may run in the middle of a forward, so it leaves the weights as they are."""
    folder, tag, client_state, without_frozen = json.loads(order)
    if not (engine := engine_of_weight(weight)) or not (deepspeed := engine.deepspeed()):
        return "that engine no longer exists"
    try:
        os.makedirs(Path(folder, tag), exist_ok=True)
        with placeholders():
            state = _with_placeholders(deepspeed.module.state_dict(keep_vars=True), without_frozen)
            with replaced(deepspeed, "module_state_dict", lambda **_: state):
                deepspeed._save_checkpoint(folder, tag, client_state, without_frozen)
            deepspeed._save_zero_checkpoint(folder, tag)
    except Exception as error:
        return describe(error)
    return ""


def _with_placeholders(state: dict[str, Any], without_frozen: bool) -> dict[str, Any]:
    for key, value in list(state.items()):
        if weight_of(value) and without_frozen and not value.requires_grad:
            del state[key]
        elif isinstance(value, Tensor):
            state[key] = torch.empty(0, dtype=value.dtype, device="cpu") if weight_of(value) else value.detach()
    return state
