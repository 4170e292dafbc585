"""What is particular to saving and loading in each library."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.libraries import diffusers, peft, pretrained, trainer, transformers
else:
    __getattr__ = submodules_of(__name__)
