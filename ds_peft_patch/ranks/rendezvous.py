"""Connecting the ranks through torch.distributed's store, in a fixed number of requests for each."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ds_peft_patch.errors import PeerError, RankMismatchError, warn_once
from ds_peft_patch.ranks import address, setup
from ds_peft_patch.ranks.counter import point_to_point
from ds_peft_patch.ranks.links import Links
from ds_peft_patch.ranks.threads import names_of, whereabouts

_SUSPICION = 30.0  # seconds after which a rank that has not come may be running without the plugin
_FIRST_WAIT, _LONGEST_PAUSE = 3.0, 0.25
_PROBE_TAG = 0x7A33


class CannotConnect(Exception):
    """Raised on all ranks alike."""


class Abandoned(Exception):
    """A rank will never come to the meeting."""


def connect(ranks: tuple[int, ...], patience: float) -> Links:
    store = dist.distributed_c10d._get_default_store()
    master, meeting = _master(store), Meeting(dist.PrefixStore(f"ds_peft_patch/{hash(ranks)}", store), ranks, patience)
    with contextlib.ExitStack() as undo:
        links = undo.enter_context(contextlib.closing(Links(meeting.rank, len(ranks))))

        def listen(spans_hosts: bool = False) -> object:
            if links.listener:
                links.listener.close()
            links.listener, host = address.listen(master, spans_hosts=spans_hosts)
            return host, links.listener.getsockname()[1], setup.mine()

        places = meeting.all_do("listen", listen)
        setups = [place[2] if len(place) > 2 else {setup.VERSION: "0.2.0 or older"} for place in places]
        setup.require_equal(dict(zip(ranks, setups, strict=True)))
        # The master's own host may know it as localhost. Only the other ranks' addresses tell that there are more.
        if len({address.is_loopback(host) for host, *_ in places}) > 1:
            places = meeting.all_do("listen for other hosts", lambda: listen(spans_hosts=True))
        links.addresses, links.secret = [(host or master, port) for host, port, _ in places], meeting.nonce.encode()
        meeting.all_do("connect", links.connect_to_neighbours)
        meeting.all_do("accept", links.accept_neighbours)
        undo.pop_all()
    return links


def _master(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()


class Meeting:
    """The store may hold the keys of a run before a restart, and nodes count their restarts differently. So each rank
    asks under a new token, and the first rank answers every token with a nonce, which names this run's keys."""

    def __init__(
        self, store: dist.Store, ranks: tuple[int, ...], patience: float, in_vain: Callable[[], bool] | None = None
    ) -> None:
        self._store, self._ranks, self._patience, self._in_vain = store, ranks, patience, in_vain
        self.rank, self.nonce = ranks.index(dist.get_rank()), ""
        self._welcomed: set[str] = set()

    def all_do(self, stage: str, action: Callable[[], object]) -> list[Any]:
        """Every rank's result. Raises `CannotConnect` if the action fails on any."""
        result, failure = None, ""
        try:
            result = action()
        except OSError as error:
            failure = f"rank {dist.get_rank()} could not {stage}: {error}"
        first = not self.nonce
        self.nonce = self.nonce or self._learn_nonce()
        key = f"{self.nonce}/{stage}"
        self._store.append(key, json.dumps([self.rank, result, failure]) + "\n")
        if self._store.add(f"{key}/count", 1) == len(self._ranks):
            self._store.set(f"{key}/all", "")
        self._await(f"{key}/all", lambda: self._missing(key), first)
        entries = self._read(key)
        if failures := [failure for _, _, failure in entries if failure]:
            raise CannotConnect(failures[0])
        return [result for _, result, _ in entries]

    def _missing(self, key: str) -> list[int]:
        return sorted(set(range(len(self._ranks))) - {entry[0] for entry in self._read(key)})

    def _read(self, key: str) -> list[Any]:
        return sorted(map(json.loads, self._store.get(key).splitlines()), key=lambda entry: entry[0])

    def _learn_nonce(self) -> str:
        token = secrets.token_hex(16)
        self._store.append("tokens", f"{token} ")
        if self.rank == 0:
            return secrets.token_hex(16)
        self._await(f"nonce/{token}", lambda: [0], False)
        return self._store.get(f"nonce/{token}").decode()

    def _await(self, key: str, missing: Callable[[], Sequence[int]], welcomes: bool) -> None:
        # A rank without the plugin cannot be told from a slow one, so this is no error until the time is up.
        early = min(_SUSPICION, self._patience / 2)
        for since, until in ((0, early), (early, self._patience)):
            if self._comes(key, until - since, welcomes and self.rank == 0, missing):
                return
            text = (
                f"{names_of(self._ranks, [self.rank])} ({whereabouts()[1]}) has waited {until:g} s for "
                f"{names_of(self._ranks, missing())}.\nImport ds_peft_patch on every rank, before the model is built."
            )
            if since:
                raise RankMismatchError(text)
            warn_once(f"{text} A rank that is only slow does no harm.")

    def _comes(self, key: str, seconds: float, welcomes: bool, missing: Callable[[], Sequence[int]]) -> bool:
        deadline, pause = time.monotonic() + seconds, 0.002
        if not welcomes and not self._in_vain:
            with contextlib.suppress(RuntimeError):  # One request will do, unless a rank is late.
                self._store.wait([key], timedelta(seconds=min(seconds, _FIRST_WAIT)))
                return True
        while True:
            if welcomes and (new := sorted(set(self._store.get("tokens").decode().split()) - self._welcomed)):
                self._store.multi_set([f"nonce/{token}" for token in new], [self.nonce] * len(new))
                self._welcomed.update(new)
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            if (complete := self._store.check([key])) or time.monotonic() > deadline:
                return complete
            if self._in_vain and self._in_vain():
                raise Abandoned
            suspects = {*missing()[:4], (self.rank + 1) % len(self._ranks)} if pause == _LONGEST_PAUSE else ()
            if (gone := sorted(filter(self._is_gone, suspects))) and not self._store.check([key]):
                raise PeerError(
                    f"{names_of(self._ranks, gone)} died or exited while {names_of(self._ranks, [self.rank])} was "
                    "waiting to connect.\nLook for the first error in the other ranks' logs, and restart the job."
                )

    def _is_gone(self, member: int) -> bool:
        """gloo refuses at once to receive from a rank whose connection has closed. NCCL tells nothing of the kind."""
        world, cpu = dist.group.WORLD, torch.device("cpu")
        if cpu not in world._device_types or not isinstance(gloo := world._get_backend(cpu), dist.ProcessGroupGloo):
            return False
        try:
            with point_to_point(world):
                gloo.recv([torch.empty_strided((1,), (1,), device=cpu)], self._ranks[member], _PROBE_TAG)
        except RuntimeError:
            return True
        return False
