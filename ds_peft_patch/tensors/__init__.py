"""A released weight as the tensor that it stands for: every operation on it gives the whole weight's result."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.tensors import bystanders, export, intercept
else:
    __getattr__ = submodules_of(__name__)
