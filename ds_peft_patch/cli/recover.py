"""`recover`: an adapter or a model from the ZeRO-3 shards of a run whose own save came out empty."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from ds_peft_patch.checkpoints import zero_files
from ds_peft_patch.checkpoints.contents import Stored, bare
from ds_peft_patch.checkpoints.whole_files import saved_name
from ds_peft_patch.cli import check
from ds_peft_patch.cli.report import InputError, libraries_silenced, one_line
from ds_peft_patch.cli.weight_files import Weights, checkpoints_in, open_weights, read_json
from ds_peft_patch.saving import staging, streaming

_KOHYA = re.compile(r"\.lora_down\.weight$")
_FILE_SIZE = "5GB"
_BESIDE_A_MODEL = re.compile(
    r"(tokenizer|vocab|merges|spiece|chat_template|\w+_tokens\w*|\w+_config)\.(json|model|txt|jinja)"
)


def run(checkpoint: Path, out: Path, config: Path | None, adapter: str) -> int:
    step = _step_folder(checkpoint)
    is_taken = os.path.lexists(out) and (not out.is_dir() or any(out.iterdir()))
    if is_taken or Path(os.path.realpath(out)).is_relative_to(step.parent):
        raise InputError(f"{out} must be a new or empty folder outside {step.parent}")

    write = _writer(step, config, adapter)
    with staging.hidden_folder(out) as folder:
        write(folder)
        staging.publish(folder, out)
    return check.run(out, None, as_json=False)


def _writer(step: Path, given: Path | None, adapter: str) -> Callable[[Path], None]:
    config = given or step.parent / ("" if adapter == "default" else adapter)
    if config.is_dir():
        config /= "config.json" if _is_full_run(config) else "adapter_config.json"
    if config.is_file():
        return _adapter_in(step, config, adapter) if "peft_type" in read_json(config) else _model_in(step, config)
    if not given and zero_files.is_zero3(step) and any(map(_KOHYA.search, state := _read(step, frozen=False))):
        # Such a LoRA has no config: its names say where it goes, and a buffer beside each pair has the scale.
        tensors = {name: value.whole() for name, value in state.items()}
        return lambda folder: save_file(tensors, folder / "pytorch_lora_weights.safetensors", {"format": "pt"})
    raise InputError(f"{config} does not exist. Give the run's adapter_config.json or config.json with --config")


def _is_full_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and not (folder / "adapter_config.json").is_file()


def _adapter_in(step: Path, config: Path, adapter: str) -> Callable[[Path], None]:
    earlier = Weights(config.parent)
    with contextlib.suppress(InputError):
        if config.parent == step.parent or config.parent.parent == step.parent:
            earlier = open_weights(config.parent)  # Its tensors are empty, but their names say what belongs in it.
    state = _adapter_from(step, adapter, read_json(config), earlier)

    def write(folder: Path) -> None:
        save_file(state, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        _copy_config(config, folder / "adapter_config.json")

    return write


def _model_in(step: Path, config: Path) -> Callable[[Path], None]:
    """A file's worth of weights is in memory at a time."""
    state = _read(step, frozen=True)
    if any(name.startswith("base_model.") or ".lora_" in name for name in state):
        raise InputError(f"{step} holds an adapter. Give the run's adapter_config.json with --config")
    stem = "diffusion_pytorch_model" if "_class_name" in read_json(config) else "model"

    def write_part(folder: str, names: dict[str, Any]) -> None:
        Path(folder).mkdir()
        part = {name: state[name].whole() for name in tqdm(names, "rebuilding", unit="tensor")}
        save_file(part, Path(folder, f"{stem}.safetensors"), metadata={"format": "pt"})

    def write(folder: Path) -> None:
        sizes = {name: torch.empty(()).expand(value.shape) for name, value in state.items()}
        streaming.write_model(sizes, str(folder), _FILE_SIZE, write_part)
        for path in filter(lambda path: _BESIDE_A_MODEL.fullmatch(path.name), config.parent.iterdir()):
            shutil.copyfile(path, folder / path.name)
        _copy_config(config, folder / "config.json")

    return write


def _copy_config(source: Path, target: Path) -> None:
    """As plain UTF-8, the only form that the libraries load."""
    target.write_text(json.dumps(read_json(source), indent=2) + "\n")


def _step_folder(checkpoint: Path) -> Path:
    # A run that was killed while it saved leaves a last checkpoint without `latest`.
    if finished := [path for path in checkpoints_in(checkpoint) if (path / "latest").is_file()]:
        print(f"Taking {finished[-1]}, the last finished checkpoint in {checkpoint}.")
        checkpoint = finished[-1]
    if tag := zero_files.latest_in(checkpoint):
        checkpoint /= tag
    elif len(steps := list(checkpoint.glob("global_step*"))) == 1:
        checkpoint = steps[0]
    if not any(checkpoint.glob("*_optim_states.pt")):
        raise InputError(f"{checkpoint} is not a DeepSpeed checkpoint: it has no *_optim_states.pt")
    return checkpoint.resolve()


def _read(step: Path, frozen: bool) -> dict[str, Stored]:
    if not zero_files.is_zero3(step):
        return _read_through_deepspeed(step, frozen)
    (files := zero_files.ZeroFiles(step)).check()
    checkpoint = files.read()
    values = {name: value for name, value in checkpoint.values.items() if frozen or name in checkpoint.states}
    values |= {name: Stored.of(buffer) for name, buffer in files.buffers().items()}
    return values | {name: values[first] for name, first in files.ties().items() if first in values}


def _read_through_deepspeed(step: Path, frozen: bool) -> dict[str, Stored]:
    """For ZeRO's earlier stages."""
    print(f"Unpickling {step}. Pickles can run code, so it must be a checkpoint that you trust.", file=sys.stderr)
    with libraries_silenced():
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

        try:
            state = read(str(step.parent), step.name, exclude_frozen_parameters=not frozen, lazy_mode=True)
        except Exception as error:  # Unpickling a damaged file can raise anything.
            raise InputError(f"DeepSpeed cannot read {step}: {one_line(error)}") from None
    return {bare(name): Stored.of(value.contiguous()) for name, value in state.items()}


def _adapter_from(step: Path, adapter: str, settings: dict[str, Any], earlier: Weights) -> dict[str, Tensor]:
    trained = _read(step, frozen=False)
    if "num_virtual_tokens" in settings:
        return _prompt(trained, adapter, settings)
    own = [name for name in trained if adapter in name.split(".")]
    if not own:
        raise InputError(f"{step} holds no trained adapter called {adapter!r}. Name it with --adapter")
    biases = [name for name in trained if name.endswith(".bias") and settings.get("bias", "none") != "none"]
    found = {saved_name(name, adapter): trained[name] for name in own + biases}
    for name, shape in earlier.shapes.items():
        if name not in found and all(shape):
            found[name] = Stored.of(torch.cat([piece.reshape(-1) for piece in earlier.pieces(name)]).view(shape))
    if frozen := earlier.shapes.keys() - found.keys():  # resized embeddings, for instance
        everything = {saved_name(name, adapter): value for name, value in _read(step, frozen=True).items()}
        found |= {name: everything[name] for name in frozen & everything.keys()}
        for name in sorted(frozen - everything.keys()):
            print(
                f"warning: {name} is frozen and not in the checkpoint; the base model's will be used", file=sys.stderr
            )
    return {name: value.whole() for name, value in tqdm(found.items(), "rebuilding", unit="tensor")}


def _prompt(trained: dict[str, Stored], adapter: str, settings: dict[str, Any]) -> dict[str, Tensor]:
    """Prompt learning saves its encoder's output."""
    import peft

    prefix = f"prompt_encoder.{adapter}."
    state = {name.removeprefix(prefix): value.whole() for name, value in trained.items() if name.startswith(prefix)}
    heads = {saved_name(n, adapter): v.whole() for n, v in trained.items() if ".modules_to_save." in n}
    encoders = {"P_TUNING": peft.PromptEncoder, "PREFIX_TUNING": peft.PrefixEncoder}
    if not state or settings["peft_type"] not in ("PROMPT_TUNING", *encoders):
        raise InputError(f"cannot rebuild a {settings['peft_type']} adapter called {adapter!r} from this checkpoint")
    prompt = state["embedding.weight"]
    if settings["peft_type"] in encoders:
        encoder = encoders[settings["peft_type"]](
            peft.PeftConfig.from_peft_type(**settings | {"inference_mode": False})
        )
        encoder.load_state_dict(state)
        prompt = encoder.eval()(torch.arange(len(prompt))[None])[0]
    return {"prompt_embeddings": prompt.detach().clone(), **heads}
