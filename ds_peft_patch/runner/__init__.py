"""Forward and backward through partitioned modules that no engine has hooked."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.runner import embedding, forward
else:
    __getattr__ = submodules_of(__name__)
