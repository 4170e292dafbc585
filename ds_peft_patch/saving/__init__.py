"""Writing partitioned models to disk: one writer, a shard at a time, never over a good save."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.saving import staging, streaming
else:
    __getattr__ = submodules_of(__name__)
