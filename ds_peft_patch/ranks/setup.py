"""What must be the same on all ranks. Launchers pass only some variables on, and nodes may have other installations."""

from __future__ import annotations

from collections.abc import Mapping

from ds_peft_patch import versions
from ds_peft_patch.errors import RankMismatchError
from ds_peft_patch.patching import patcher

Setup = Mapping[str, str]
VERSION = "the version of ds_peft_patch"


def mine() -> Setup:
    shared = [patch for patch in patcher.patches.values() if patch.on_all_ranks]
    states = {f"the patch {patch.name}": "on" if patch.on else "off" for patch in shared}
    return {VERSION: str(versions.installed("ds_peft_patch")), **states}


def require_equal(by_rank: Mapping[int, Setup]) -> None:
    (first, wanted), *others = sorted(by_rank.items())
    for rank, theirs in others:
        if key := next((key for key in wanted if theirs.get(key) != wanted[key]), None):
            raise RankMismatchError(
                f"{key} is {wanted[key]} on rank {first}, but {theirs.get(key)} on rank {rank}.\nInstall the same "
                "versions on every node, and give each the same DS_PEFT_PATCH_SKIP and DS_PEFT_PATCH_LOCKSTEP. The "
                "deepspeed launcher passes on only the variables that .deepspeed_env lists."
            )
