"""Finds inputs that a transformers model runs on: with an image or a sound if it takes one, and with text alone."""

import contextlib
import inspect
import re

import torch

_TEXT = torch.arange(12, 20)[None]


def find(model):
    """The forms of input that work, the richest first. A tuple stands for a random tensor of that shape."""
    takes = inspect.signature(model.forward).parameters
    text = {name: _TEXT for name in ("input_ids", "qformer_input_ids") if name in takes}
    if getattr(model.config, "is_encoder_decoder", False):
        text["decoder_input_ids"] = _TEXT
    media = [form for form in (*_images(model.config), *_sounds(model.config)) if form.keys() <= takes.keys()]
    forms = [next(filter(None, (_with_placeholders(model, text, form, takes) for form in media)), None)]
    with contextlib.suppress(*[Exception] if forms[0] else []):
        logits(model, text, 0)
        forms.append(text)
    return list(filter(None, forms))


def logits(model, form, seed):
    generator, inputs = torch.Generator().manual_seed(seed), {}
    for name, value in form.items():
        if isinstance(value, tuple):
            value = torch.randn(value, generator=generator)
        elif name.endswith("input_ids"):  # The text varies, and the placeholders stay.
            value = torch.where(torch.isin(value, _TEXT), value + seed, value)
        inputs[name] = value
    return model(**inputs).logits


def _with_placeholders(model, text, media, takes):
    """The text needs one placeholder for each feature. A model that gets too few says how many."""
    name, value = next(iter(media.items()))
    kind = "image" if "pixel" in name else "audio"
    token = getattr(model.config, f"{kind}_token_id", getattr(model.config, "video_token_id", None))
    counts = [1, 4, 8, 16, 0] if token is not None and "input_ids" in text else [0]
    for count in counts:
        form = media | text
        if count:
            form["input_ids"] = torch.cat([_TEXT[:, :2], torch.full((1, count), token), _TEXT[:, 2:]], 1)
            if "mm_token_type_ids" in takes:
                form["mm_token_type_ids"] = (form["input_ids"] == token).long()
        try:
            without = form | {name: torch.ones(getattr(value, "shape", value))}
            if not torch.equal(logits(model, form, 0), logits(model, without, 0)):
                return form
        except Exception as error:
            named = map(int, re.findall(r"features\D{0,3}(\d+)", str(error)))
            counts += [number for number in named if number < 99 and number not in counts]
    return None


def _images(config):
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size, patch = (_first(vision, name, default) for name, default in (("image_size", 64), ("patch_size", 16)))
    image, sizes = (3, size, size), {"image_sizes": torch.tensor([[size, size]])}
    grid = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
    tiles = {"aspect_ratio_ids": torch.ones(1, 1).long(), "aspect_ratio_mask": torch.ones(1, 1, 4).long()}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    return [
        {"pixel_values": (1, *image)},
        {"pixel_values": (1, *image)} | sizes,
        {"pixel_values": (1, *image), "image_embeds_position_mask": _TEXT < 16},
        {"pixel_values": (1, 1, *image), "image_attention_mask": torch.ones(1, 8, 1)},
        {"pixel_values": (1, 1, *image)},
        {"pixel_values": (1, 2, *image)} | sizes,
        {"pixel_values": (1, 1, 4, *image)} | tiles,
        *[{"pixel_values": (16, frames * 3 * patch * patch)} | grid for frames in (1, 2)],
        {"pixel_values": (16, 3, patch, patch)} | grid,
        {"pixel_values": (1, 36, 3 * patch * patch), "image_position_ids": places},
        {"pixel_values_images": (1, *image)},
        {"flattened_patches": torch.ones(1, 4, 770).cumsum(1)},
    ]


def _sounds(config):
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", config)
    bins, frames = _first(audio, "num_mel_bins", 80), 2 * _first(audio, "max_source_positions", 32)
    features = {(1, bins, frames): frames} | {(1, 64, width): 64 for width in (bins, 160, 320)}  # with their lengths
    masks = {shape: torch.ones(1, length, dtype=torch.bool) for shape, length in features.items()}
    return [
        *({"input_features": shape} for shape in features),
        *({"input_features": shape, "input_features_mask": mask} for shape, mask in masks.items()),
        {"input_values": (1, 1600)},
        {"input_values": (1, 1, 3200)},
        {"inputs": (1, 1600)},
    ]


def _first(config, name, default):
    value = getattr(config, name, None) or default
    return value[0] if isinstance(value, list | tuple) else value
