"""Patches that let a rank serve the others while it waits in torch.distributed or is about to exit."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING

from ds_peft_patch import libraries, ranks, weights
from ds_peft_patch.patches import names
from ds_peft_patch.wrapping import Call

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@names.SERVE_PEERS.installs("deepspeed")
def serve_before_collectives(_: ModuleType) -> AbstractContextManager[None]:
    """A rank that waits in a collective may hold shards that another needs before it can come."""
    return ranks.collectives.intercepted(libraries.pretrained.would_partition)


@names.SERVE_PEERS.installs("deepspeed")
def serve_while_elsewhere(_: ModuleType) -> AbstractContextManager[None]:
    """So may a rank that is busy, or at the end of its script."""
    return ranks.groups.serving()


@names.SERVE_PEERS.installs("deepspeed")
def keep_dropped_shards(_: ModuleType) -> AbstractContextManager[None]:
    """So may a rank that has deleted the model."""
    return weights.transfer.keeping_shards()


@names.SERVE_PEERS.installs("deepspeed")
def defer_signal_handlers(_: ModuleType) -> AbstractContextManager[None]:
    """One that saves could interrupt a round, or a step that is half written."""
    return ranks.signals.intercepted()


@names.SERVE_PEERS.wraps("torch:distributed.destroy_process_group", aliases=True)
def stay_to_serve(call: Call[None], group: ProcessGroup | None) -> None:
    """Another rank may have yet to save."""
    ranks.groups.destroy(call, group)
