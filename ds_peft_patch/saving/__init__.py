"""One save for every library: one writer, a part at a time, never over a good save."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.saving import save, staging
else:
    __getattr__ = submodules_of(__name__)
