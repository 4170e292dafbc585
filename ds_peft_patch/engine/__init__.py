"""The only code that knows the internals of DeepSpeed's engine and optimizer."""

from typing import TYPE_CHECKING

from ds_peft_patch.lazy import submodules_of

if TYPE_CHECKING:
    from ds_peft_patch.engine import (
        arguments,
        calls,
        chores,
        compat,
        copies,
        failures,
        freezing,
        gradients,
        launch,
        lifecycle,
        lockstep,
        outside,
        steps,
        tracking,
    )
else:
    __getattr__ = submodules_of(__name__)
