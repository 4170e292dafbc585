"""What the plugin raises and warns with."""

from __future__ import annotations

import functools
import logging
import warnings

logger = logging.getLogger("ds_peft_patch")


class ZeroPatchError(RuntimeError):
    """Base class of the plugin's errors."""


class UnsupportedError(ZeroPatchError):
    """The operation cannot give the unpartitioned result."""


class RankMismatchError(ZeroPatchError):
    """The operation needs every rank, and another rank is doing something else."""


class PeerError(ZeroPatchError):
    """Another rank has died, or has failed in its part of the operation."""


class CheckpointError(ZeroPatchError):
    """A checkpoint is incomplete, or is of another model or optimizer."""


class PatchWarning(UserWarning):
    """A patch is not in force, or is running outside what was tested."""


@functools.cache
def warn_once(message: str) -> None:
    """Warn without ever raising: this runs inside the user's imports, also under `-W error`."""
    try:
        warnings.warn(f"ds_peft_patch: {message}", PatchWarning, stacklevel=2)
    except PatchWarning as warning:
        logger.warning("%s", warning)


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for a device's lack of memory. For the host's it raises a plain RuntimeError."""
    return type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)


def describe(error: BaseException) -> str:
    """An exception as one rank reports it to the others."""
    return f"{type(error).__name__}: {error}"[:2000]
