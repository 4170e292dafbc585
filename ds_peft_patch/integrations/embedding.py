"""`nn.Embedding`. These two are the only changes to torch before a job uses ZeRO-3, and they import nothing of it."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager

import torch.nn.functional as F  # noqa: F401 (TorchScript compiles the original's source with this module's globals)
from torch import Tensor, nn

from ds_peft_patch.patches import EMBEDDING_FORWARD, EMBEDDING_FROM_PRETRAINED
from ds_peft_patch.wrapping import Call, replaced


@EMBEDDING_FORWARD.installs("torch", at_import=True)
def _looking_up_rows() -> AbstractContextManager[None]:
    """A placeholder is 1-D, so torch refuses it: `'weight' must be 2-D`."""
    original = nn.Embedding.forward

    @functools.wraps(original)
    def forward(self: nn.Embedding, input: Tensor) -> Tensor:
        # A test that Dynamo can trace. Not of self.weight: under fx that is a proxy, which has every attribute.
        if hasattr(self._parameters.get("weight"), "ds_id") and EMBEDDING_FORWARD.on:
            from ds_peft_patch.step import lookup

            return lookup.forward(self, input, original)
        return original(self, input)

    return replaced(nn.Embedding, "forward", forward)


@EMBEDDING_FROM_PRETRAINED.wraps("torch:nn.Embedding.from_pretrained", at_import=True)
def _share_table(call: Call[nn.Embedding], embeddings: Tensor, freeze: bool) -> nn.Embedding:
    """torch refuses a placeholder as a table. Share the shards instead of gathering them."""
    from ds_peft_patch.weights import copies

    return copies.embedding_around(call, embeddings, freeze)
