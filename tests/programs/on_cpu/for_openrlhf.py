"""What OpenRLHF needs on a CPU, and to train in fp32, in which two runs can be compared closely."""

import sys
from unittest.mock import Mock

import wrapt

# It uses these only to pack sequences.
for name in ("flash_attn.bert_padding", "flash_attn.utils.distributed"):
    sys.modules[name] = Mock()


@wrapt.when_imported("openrlhf.utils.deepspeed.deepspeed")
def _(module):
    cuda, mesh = module.torch.cuda, module.init_device_mesh
    cuda.set_device = cuda.synchronize = lambda *_: None
    cuda.current_device = lambda: "cpu"
    module.init_device_mesh = lambda _, *args, **kwargs: mesh("cpu", *args, **kwargs)

    def in_fp32(original, _, args, kwargs):
        config = original(*args, **kwargs | {"param_dtype": "fp32"})
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        config.get("optimizer", {}).get("params", {})["torch_adam"] = True
        return config

    for name in ("get_train_ds_config", "get_eval_ds_config"):
        wrapt.wrap_function_wrapper(module, name, in_fp32)


@wrapt.when_imported("openrlhf.utils.utils")
def _(module):
    module.convert_to_torch_dtype = lambda _: module.torch.float32
