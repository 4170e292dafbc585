"""A tiny model of any of diffusers' transformers, UNets and VAEs, from its constructor's defaults."""

import inspect
import re
import traceback

import diffusers
import torch
from diffusers_recipes import INPUTS, SETTINGS

_MOST = 6_000_000  # parameters
_WIDTH = 32  # of the model and of every condition, so that settings which must agree do
_LENGTH = 4  # of every sequence of tokens
# The first pattern that matches a setting's name gives its largest value.
_SIZES = {
    r"\w*(layers|depth|layers_per_block|_blocks)": 1,
    r"\w*heads": 2,
    r"\w*head_dim|dim_heads": 16,
    r"num_experts|\w*norm_num_groups|sample_(size|width|height)|pos_embed_max_size": 8,
    r"sample_frames|video_length": 1,
    r"max_text_seq_length": _LENGTH,
    r"vocab_size|pad_token_id|\w*codebook_size": 9,
    r"(\w+_)?(dim2?|hidden_size|intermediate_size)|(caption|base|encoder|decoder)_channels|ch|channels": _WIDTH,
}
# Some constructors leave these open, and the model needs them.
_NEEDED = {"in_channels": _WIDTH, "cross_attention_dim": _WIDTH, "caption_channels": _WIDTH}
# Inputs, by their names. A tuple stands for a random tensor of that shape.
_CONDITIONS = {
    r"(audio_)?encoder_hidden_states(_t5)?|text_bth|cap_feats": (1, _LENGTH, _WIDTH),
    r"pooled_\w+": (1, _WIDTH),
    r"(r_)?timesteps?|t": (1,),
    r"(img|txt)_ids": (_LENGTH, 3),
    r"original_size|target_size|crop_coords": (1, 2),
    r"encoder_attention_mask": torch.ones(1, _LENGTH, dtype=torch.bool),
    r"img_shapes": [(1, 2, 2)],
    r"height|width": 2,
    r"num_frames": 1,
}


def architectures(_):
    names = [
        name for name in dir(diffusers) if re.search(r"Transformer\w*Model$|UNet\w*Model$|^Autoencoder|^VQModel", name)
    ]
    return {name: name for name in names if not name.startswith("Flax")}


def model_of(name):
    """Raises if the model does not run on any of the usual forms of input."""
    cls = getattr(diffusers, name)
    settings = _shrunk(cls) | SETTINGS.get(name, {})
    with torch.device("meta"):
        if (size := sum(param.numel() for param in cls(**settings).parameters())) > _MOST:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = cls(**settings).eval()
    for param in model.parameters():  # A layer that starts at zero would hide all before it.
        param.data += 0.02 * torch.randn_like(param)
    names = ("in_channels", "audio_channels", "num_channels")
    channels = next(filter(None, map(model.config.get, names)), 1 if "Audio" in name else 3)
    shapes = [
        *[(1, channels, size, size) for size in (8, 32)],
        *[(1, channels, 1, size, size) for size in (8, 32)],
        (1, 1, channels, 8, 8),
        (1, _LENGTH, channels),
        (1, channels, 4096),
    ]
    first, *others = list(inspect.signature(model.forward).parameters)
    conditions = {other: _match(_CONDITIONS, other) for other in others if _match(_CONDITIONS, other) is not None}
    if "img_ids" in conditions:
        conditions["img_ids"] = conditions["txt_ids"] = (_LENGTH, len(model.config.axes_dims_rope))
    if model.config.get("guidance_embeds") and "guidance" in others:
        conditions["guidance"] = (1,)
    conditions = {key: value for key, value in conditions.items() if key in others}
    failure = Exception()
    for shape in shapes:
        cls.sweep_input = {first: shape} | conditions | INPUTS.get(name, {})
        try:
            output_of(model, 0)
            return model
        except Exception as error:
            failure = max(failure, error, key=_progress)
    raise failure


def output_of(model, seed):
    inner = model
    while not isinstance(inner, diffusers.ModelMixin):  # under an engine and PEFT
        inner = next(inner.children())
    generator = torch.Generator().manual_seed(seed)
    output = model(
        **{
            name: torch.rand(value, generator=generator) if isinstance(value, tuple) else value
            for name, value in inner.sweep_input.items()
        }
    )
    while not torch.is_tensor(output):
        output = output[0]
    return output


def _shrunk(cls):
    settings = {}
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        value, size = parameter.default, _match(_SIZES, name)
        if value is None and name in _NEEDED:
            settings[name] = _NEEDED[name]
        elif size and type(value) is int:
            settings[name] = min(value, size)
        elif not isinstance(value, tuple | list):
            continue
        elif name.endswith("block_out_channels"):
            settings[name] = [_WIDTH] * len(value)
        elif re.fullmatch(r"\w*_mults?|channel_multiples", name):
            settings[name] = [1] * len(value)
        elif re.fullmatch(r"axes_dims?(_rope)?|rope_(axes_dim|dim|dim_list)", name):  # They add up to a head's width.
            settings[name] = [16 - 4 * (len(value) - 1), *[4] * (len(value) - 1)]
        elif size:
            settings[name] = [size] * len(value)
    return settings


def _progress(error):
    """How far into the model's forward an attempt has got."""
    return [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.name == "forward"], bool(
        error.args
    )


def _match(table, name):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)
