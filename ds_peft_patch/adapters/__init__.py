"""The only code that knows PEFT's internals."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.adapters import create, edit, merge, state
else:
    __getattr__ = submodules_of(__name__)
