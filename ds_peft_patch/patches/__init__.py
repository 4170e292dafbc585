"""The patches. These files only declare: `names` what each patch needs, the others its targets, one file a library.

Importing them imports nothing heavy.
"""

from ds_peft_patch.patches import deepspeed, diffusers, distributed, peft, safetensors, torch, transformers
