"""The only code that knows the ds_* attributes and DeepSpeed's internals."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.zero import (
        casts,
        construction,
        contexts,
        copies,
        embedding,
        engines,
        entries,
        gradients,
        launch,
        loading,
        lockstep,
        reads,
        runner,
        shards,
        transfer,
        writes,
    )
else:
    __getattr__ = submodules_of(__name__)
