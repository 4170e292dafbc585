"""The patches, one file a library. Importing a file declares its patches and imports nothing heavy."""

from ds_peft_patch.patches import deepspeed, diffusers, distributed, peft, torch, transformers
