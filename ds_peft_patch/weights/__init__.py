"""Partitioned weights: reading, writing and converting them. Only this and `engine` know the ds_* attributes."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.weights import construction, contexts, convert, copies, finding, gather, loading, transfer, write
else:
    __getattr__ = submodules_of(__name__)
