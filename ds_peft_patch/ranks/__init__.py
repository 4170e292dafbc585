"""Agreement between ranks, by the protocol in docs/lockstep.md. Nothing here knows DeepSpeed."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.ranks import collectives, groups, signals
else:
    __getattr__ = submodules_of(__name__)
