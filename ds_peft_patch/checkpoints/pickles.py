"""Opening a file that `torch.save` wrote, without reading its tensors, and if need be without running its code."""

from __future__ import annotations

import pickle
import re
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ds_peft_patch.errors import CheckpointError

_HARMLESS = re.compile(
    r"collections\.OrderedDict|torch\.(Size|Tensor|b?float\d+)|torch\._tensor\._rebuild_from_type_v2"
    r"|torch\._utils\._rebuild_(tensor_v2|parameter)|(builtins|__builtin__)\.set"
)


class _Inert:
    """Takes the place of any other class or function. It keeps an object's attributes, and does nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def _ignore(self, *_: object) -> None:
        pass

    __setitem__ = append = extend = _ignore


class _Unpickler(pickle.Unpickler):
    """torch's `weights_only` refuses all of a file for one object, and DeepSpeed's hold its own and the script's."""

    def find_class(self, module: str, name: str) -> Any:
        return (
            super().find_class(module, name) if _HARMLESS.fullmatch(f"{module}.{name}") else type(name, (_Inert,), {})
        )


_INERT = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load())


def load(path: Path, *, trusted: bool = False) -> Any:
    """The tensors are mapped from the file, so what is to outlive it must be copied."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"  # DeepSpeed's fast writer uses torch's older format, which cannot be mapped.
        if not trusted and _escapes_unpickler(path, is_zip):
            raise ValueError("it is a TorchScript or tar archive, which could run code")
        return torch.load(str(path), "cpu", pickle if trusted else _INERT, weights_only=False, mmap=is_zip)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing.") from None
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise damaged(path, error) from error


def _escapes_unpickler(path: Path, is_zip: bool) -> bool:
    """`torch.load` passes TorchScript to its interpreter, and reads its oldest format without checking bounds."""
    if not is_zip:
        return tarfile.is_tarfile(path)
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"{path} is cut off or damaged ({type(error).__name__}: {str(error).partition('. ')[0]}).")
