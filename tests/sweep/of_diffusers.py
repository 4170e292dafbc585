"""A tiny model of any of diffusers' transformers, UNets and VAEs, from its constructor's defaults."""

import contextlib
import inspect
import re

import diffusers
import torch

_MOST = 6_000_000  # parameters
_WIDTH = 16  # of every condition
_SIZES = {
    r"num_\w*layers|\w*depth|layers_per_block|num_res_blocks|n_\w*layers": 1,
    r"num_\w*heads|\w*attention_heads|n_\w*heads": 2,
    r"\w*head_dim": 16,
    r"norm_num_groups|sample_(size|width|height|frames)": 8,
    r"(\w+_attention|caption|text\w*|pooled\w*|cap_feat|context\w*|time_embed)_(dim|channels)": _WIDTH,
    r"hidden_size|dim|ffn_dim|base_dim|\w*inner_dim": 32,
}
_CONDITIONS = {
    r"encoder_hidden_states\w*": (1, 3, _WIDTH),
    r"pooled_\w+": (1, _WIDTH),
    r"(img|txt)_ids": (3, 3),
    r"timesteps?|t": (1,),
}


def architectures(_):
    names = [
        name for name in dir(diffusers) if re.search(r"Transformer\w*Model$|UNet\w*Model$|^Autoencoder|^VQModel", name)
    ]
    return {name: name for name in names if not name.startswith("Flax")}


def model_of(name):
    """Raises if the model does not run on any of the usual forms of input."""
    cls, settings = getattr(diffusers, name), {}
    for key, parameter in inspect.signature(cls.__init__).parameters.items():
        size, value = next((n for p, n in _SIZES.items() if re.fullmatch(p, key)), None), parameter.default
        if size and (type(value) is int or (value is None and key in ("cross_attention_dim", "caption_channels"))):
            settings[key] = min(value or size, size)
        elif key.endswith("block_out_channels") and isinstance(value, tuple | list):
            settings[key] = [32] * len(value)
        elif re.fullmatch(r"axes_dims?(_rope)?|rope_axes_dim", key) and isinstance(value, tuple | list):
            settings[key] = [16 - 4 * (len(value) - 1), *[4] * (len(value) - 1)]
    with torch.device("meta"):
        if (size := sum(param.numel() for param in cls(**settings).parameters())) > _MOST:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = cls(**settings).eval()
    channels = model.config.get("in_channels") or 3
    shapes = [
        (1, channels, 8, 8),
        (1, channels, 32, 32),
        (1, channels, 1, 16, 16),
        (1, 1, channels, 8, 8),
        (1, 3, channels),
    ]
    for cls.sweep_input in shapes:
        with contextlib.suppress(Exception):
            output_of(model, 0)
            return model
    raise ValueError("it runs on none of the usual inputs")


def output_of(model, seed):
    inner = model
    while not isinstance(inner, diffusers.ModelMixin):  # under an engine and PEFT
        inner = next(inner.children())
    generator, (_, *names) = torch.Generator().manual_seed(seed), inspect.signature(inner.forward).parameters
    shapes = {name: shape for name in names for pattern, shape in _CONDITIONS.items() if re.fullmatch(pattern, name)}
    conditions = {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}
    return model(torch.randn(inner.sweep_input, generator=generator), **conditions)[0]
