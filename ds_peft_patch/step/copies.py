"""A copy of a module belongs to no engine, and runs without one if it is partitioned."""

from __future__ import annotations

from torch import nn

from ds_peft_patch.patches import DEEPCOPY
from ds_peft_patch.step import engineless, hooks
from ds_peft_patch.step.hooks import ModuleState
from ds_peft_patch.step.state import engine_of
from ds_peft_patch.wrapping import Call


@DEEPCOPY.wraps("torch:nn.Module.__getstate__")
def _get_state(call: Call[ModuleState]) -> ModuleState:
    """Without what gathers for the original. dill would follow that in circles, and into the engine."""
    return engineless.without_routes(hooks.without_engine(call()))


@DEEPCOPY.wraps("torch:nn.Module.__setstate__")
def _set_state(call: Call[None], module: nn.Module, /, state: ModuleState) -> None:
    call(state=hooks.without_engine(state))  # RNNs do not call Module.__getstate__.
    _revive(module)


def _revive(module: nn.Module) -> None:
    for child in module._modules.values():
        # A __deepcopy__ of its own, such as weight_norm gives it, has copied its __dict__ without __setstate__.
        if hasattr(type(child), "__deepcopy__") and not engine_of(child):
            child.__dict__ = hooks.without_engine(vars(child))
            _revive(child)
    engineless.restore(module)
    engineless.adopt_if_partitioned(module)
