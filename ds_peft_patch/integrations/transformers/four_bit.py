"""Partitioning a 4-bit model as it loads. transformers leaves it whole on every rank until an engine starts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from ds_peft_patch.patches import FOUR_BIT_LOAD
from ds_peft_patch.ranks.threads import ThreadState
from ds_peft_patch.step import engineless
from ds_peft_patch.upstream import Init, PreTrainedModel
from ds_peft_patch.weights import construction
from ds_peft_patch.wrapping import Call, T, replaced

_QUANTIZER = "transformers.quantizers.quantizer_bnb_4bit:Bnb4BitHfQuantizer"


@dataclass
class _Loading:
    init: Init | None = None  # once all ranks are known to load a model that can be partitioned


class _Thread(ThreadState):
    def __init__(self) -> None:
        self.loading: _Loading | None = None


_thread = _Thread()


@FOUR_BIT_LOAD.wraps("transformers.modeling_utils:PreTrainedModel.from_pretrained")
def _load(call: Call[PreTrainedModel]) -> PreTrainedModel:
    """The weights that are not quantized go last, as transformers ties and initializes some after it has loaded."""
    if not construction.is_config_live() or construction.active_init():
        return call()
    with replaced(_thread, "loading", loading := _Loading()):
        built = call()
    if loading.init:
        model = built[0] if isinstance(built, tuple) else built
        loading.init._convert_to_zero_parameters(list(model.parameters()))
        engineless.adopt_tree(model)
    return built


@FOUR_BIT_LOAD.wraps(f"{_QUANTIZER}._process_model_before_weight_loading")
def _decide(call: Call[T], quantizer: PreTrainedModel, /, model: PreTrainedModel, device_map: object) -> T:
    """DeepSpeed cannot train on packed bytes, so a model for ZeRO-3 has them stored as floating-point numbers."""
    devices = {str(device) for device in device_map.values()} if isinstance(device_map, dict) else {device_map}
    on_one_device = len(devices) == 1 and devices.isdisjoint(("auto", "balanced", "sequential", "disk"))
    suits = on_one_device and quantizer.quantization_config.bnb_4bit_quant_storage.is_floating_point
    if _thread.loading and suits and construction.all_ranks_build(f"{type(model).__name__} in 4 bits", briefly=True):
        _thread.loading.init = construction.init_of_live_config()
    return call()


@FOUR_BIT_LOAD.wraps(f"{_QUANTIZER}.create_quantized_param", optional=True)
def _set_in_4x(call: Call[T], model: nn.Module, param_name: str) -> T:
    with _partitioning(model, param_name):
        return call()


@FOUR_BIT_LOAD.wraps("transformers.modeling_utils:convert_and_load_state_dict_in_model", optional=True)
def _set_in_5x(call: Call[T], model: nn.Module) -> T:
    """A quantized weight is set as an attribute, in the same order on all ranks."""
    if not _thread.loading or not _thread.loading.init:
        return call()
    with nn.modules.module.register_module_parameter_registration_hook(lambda _, __, param: _partition(param)):
        return call()


@contextmanager
def _partitioning(model: nn.Module, name: str) -> Iterator[None]:
    yield
    path, _, key = name.rpartition(".")
    _partition(model.get_submodule(path)._parameters.get(key))


def _partition(param: nn.Parameter | None) -> None:
    if _thread.loading and (init := _thread.loading.init) and getattr(param, "quant_state", None) is not None:
        init._convert_to_zero_parameters([param])
