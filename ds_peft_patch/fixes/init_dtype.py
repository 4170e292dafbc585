"""On an accelerator without fp16, 0.16's zero.Init builds in bf16 whatever `dtype` it is given."""

from __future__ import annotations

from ds_peft_patch.patches import INIT_DTYPE
from ds_peft_patch.upstream import INIT_BASE, Init
from ds_peft_patch.wrapping import Call


@INIT_DTYPE.wraps(f"{INIT_BASE}._set_dtype")
def _keep_dtype(call: Call[None], init: Init, /, dtype: object) -> None:
    call()
    init.dtype = dtype or init.dtype
