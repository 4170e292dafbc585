"""Python's signal handlers run between any two lines of the main thread. Here they wait for a moment that is safe.

That is how a handler can save: it never meets a round that is half played, or a step that is half written.
"""

from __future__ import annotations

import ctypes
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

import torch

from ds_peft_patch.patches import SERVE_PEERS
from ds_peft_patch.ranks.threads import afresh, thread
from ds_peft_patch.wrapping import wrapped

Handler = Callable[[int, FrameType | None], object]
_SIGACTION_SIZE = 512  # bytes, more than any system's struct has
_FATAL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class _Deferring:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        thread.signals.append((time.monotonic(), functools.partial(self.handler, number, frame)))
        if not thread.deferring:
            run_pending()


class deferred:
    """A context at whose end the handlers run. A class, as every round enters it."""

    def __enter__(self) -> None:
        thread.deferring += 1

    def __exit__(self, *_: object) -> None:
        thread.deferring -= 1
        if thread.signals and not thread.deferring:
            run_pending()


def run_pending(older_than: float = 0) -> None:
    """Run the handlers as a thread that is in the middle of nothing, whatever they have interrupted."""
    pending = thread.signals
    while pending:
        try:
            if time.monotonic() - pending[0][0] < older_than:
                return
            _, handler = pending.pop(0)
        except IndexError:  # Another signal has come in between, and has run them all.
            return
        with afresh(), torch._C._EnableTorchFunction():
            handler()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A short block that no signal cuts in two, not even one that has no handler and ends the process.

    Only the main thread can put signals off. A handler does not interrupt another thread, but the process's end does.
    """
    with deferred(), ExitStack() as stack:
        for number in _FATAL if _is_main_thread() else ():
            if signal.getsignal(number) is signal.SIG_DFL and not any(_native(number).raw[:8]):
                stack.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, _Deferring(_die))
        if not SERVE_PEERS.on:
            stack.callback(_replace_handlers, _unwrap)
            _replace_handlers(_wrap)
        yield


@SERVE_PEERS.installs("torch")
@contextmanager
def _deferring_handlers() -> Iterator[None]:
    """Put a `_Deferring` around each handler, out of sight of the program."""
    _replace_handlers(_wrap)
    try:
        with (
            wrapped(signal, "signal", _install, aliases=True),
            wrapped(signal, "getsignal", lambda original, *args, **kwargs: _unwrap(original(*args, **kwargs))),
        ):
            yield
    finally:
        _replace_handlers(_unwrap)


def _replace_handlers(change: Callable[[Any], Any]) -> None:
    for number in signal.valid_signals() if _is_main_thread() else ():
        if (new := change(old := signal.getsignal(number))) is not old:
            native = _native(number)  # Python would replace that too, and it may be faulthandler's or a library's.
            with suppress(OSError, ValueError):
                signal.signal(number, new)
            ctypes.CDLL(None).sigaction(number, native, None)


def _native(number: int) -> ctypes.Array[ctypes.c_char]:
    """The system's `struct sigaction`. It begins with the handler's address, which is 0 for the default action."""
    ctypes.CDLL(None).sigaction(number, None, action := ctypes.create_string_buffer(_SIGACTION_SIZE))
    return action


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _die(number: int, _: FrameType | None) -> None:
    signal.raise_signal(number)


def _install(original: Callable[..., object], signalnum: int, handler: object) -> object:
    return _unwrap(original(signalnum, _wrap(handler)))


def _wrap(handler: Any) -> Any:
    return _Deferring(handler) if callable(handler) and not isinstance(handler, _Deferring) else handler


def _unwrap(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Deferring) else handler
