"""`Weight`, the owner of one partitioned parameter: whether it is whole, and who keeps it so."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from operator import attrgetter
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.upstream import Optimizer
from ds_peft_patch.weights import streams
from ds_peft_patch.weights.shards import Shards, of_param, raw
from ds_peft_patch.weights.state import Weights

if TYPE_CHECKING:
    from torch.multiprocessing.reductions import StorageWeakRef
    from torch.utils.hooks import RemovableHandle

    from ds_peft_patch.weights.alias import Alias
    from ds_peft_patch.weights.cache import Copy
    from ds_peft_patch.weights.gradient import Store
    from ds_peft_patch.weights.tensor.intercept import Interceptor

PIN = -1  # among a weight's users, the id of no module: an engine does not release what has a user
DEFAULT_BUDGET = 10**9  # DeepSpeed's stage3_max_live_parameters
_DATA = torch._C.TensorBase.data


class State(Enum):
    RELEASED = auto()  # its data is the placeholder: an empty tensor that keeps the dtype and the device
    IN_FLIGHT = auto()  # an engine is gathering it
    IDLE = auto()  # whole, though nothing uses it: it is persistent, or an engine has prefetched or kept it
    IN_USE = auto()  # whole, as a module or the plugin computes with it
    OPEN = auto()  # whole, as the user's code has asked for that


class Hold(Enum):
    """A reason to keep a weight whole."""

    COMPUTE = auto()  # the plugin's own
    READ = auto()  # gathered()
    WRITE = auto()  # gathered(write=True), or a write of the plugin's
    CONTEXT = auto()  # GatheredParameters
    MODIFIER = auto()  # GatheredParameters with a modifier_rank
    ALL_GATHER = auto()  # param.all_gather()


# Under DeepSpeed's own holds, an engine or `param.partition()` may release the weight, as it does without the plugin.
_PINNING = frozenset((Hold.COMPUTE, Hold.READ, Hold.WRITE))
id_of = attrgetter("id")


class Owner(Protocol):
    """The engine, as far as a weight needs to know it."""

    stream: torch.Stream | None  # on which it gathers
    budget: int

    def await_prefetch(self, weight: Weight) -> None: ...

    @property
    def has_gradients(self) -> bool: ...

    def take_gradient(self, weight: Weight) -> None: ...

    def show_gradient(self, weight: Weight) -> Tensor | None: ...

    def assign_gradient(self, weight: Weight, value: Tensor | None) -> bool: ...

    def gradient_store(self) -> Store | None: ...


class Weight(Shards):
    """Get one from `finding.weight_of`. It lives on its parameter, as long as that does."""

    def __init__(self, param: nn.Parameter) -> None:
        self.param = param
        self.id: int = param.ds_id  # the same on all ranks
        self.holds: list[Hold] = []
        self.version = 0  # counts changes of the shards. A copy is current if it was made at this version
        self.placeholder: Tensor | None = None  # the one that it was last released to
        self.kept: Copy | None = None  # a whole copy from an earlier pass, which may be out of date
        self.optimizer_slot: Tensor | None = None  # the shard's place in a flat buffer, while a cast has moved it out
        self.engine_dtype: torch.dtype | None = None  # its dtype before it was first cast under an engine
        self.parked_from: torch.device | None = None  # where the shard belongs, while its model is moved to the CPU
        self.interceptor: Interceptor | None = None  # while true_weights is in force
        self.aliases: weakref.WeakValueDictionary[int, Alias] = weakref.WeakValueDictionary()
        self.graphs: weakref.WeakSet[object] = weakref.WeakSet()  # autograd's nodes for its uses without an engine
        self.recent: dict[str, tuple[int, StorageWeakRef]] = {}  # by purpose: a copy that may be alive, and its version
        self.addresses: Tensor | None = None  # untouched memory, for code that only compares pointers
        # While its whole copy has a merge that the shards lack: the adapters that they have, and the copy from before.
        self.merged: tuple[set[str], Tensor | None] | None = None
        # All that have ever shared its shard, if any has. Each rank collects a dead one in its own time.
        self.twins: weakref.WeakSet[Weight] | None = None
        self.statuses = type(param.ds_status)._member_map_
        self.engine_ref: weakref.ref[Owner] | None = None
        self._refusal: RemovableHandle | None = None
        self.hooks: list[RemovableHandle] = []  # by which its engine gets its gradients
        param._zero_patch = Weights.current.by_id[self.id] = self
        if intercept := Weights.current.intercept:
            intercept(self)

    @property
    def state(self) -> State:
        if (status := self.param.ds_status._name_) != "AVAILABLE":
            return State.IN_FLIGHT if status == "INFLIGHT" else State.RELEASED
        if self.holds:
            return State.IN_USE if self.holds.count(Hold.COMPUTE) == len(self.holds) else State.OPEN
        if self.users:
            return State.IN_USE
        return State.IDLE if self.param.ds_persist or self.engine else State.OPEN

    @property
    def is_whole(self) -> bool:
        """In any of the three states that are."""
        return self.param.ds_status._name_ == "AVAILABLE"

    @property
    def is_released(self) -> bool:
        return self.param.ds_status._name_ == "NOT_AVAILABLE"

    def await_whole(self) -> bool:
        """`is_whole`, after waiting for a weight that is in flight."""
        if (status := self.param.ds_status._name_) != "INFLIGHT":
            return status == "AVAILABLE"
        if engine := self.engine:
            engine.await_prefetch(self)
        return self.is_whole

    def hold(self, reason: Hold) -> None:
        self.holds.append(reason)
        if reason is not Hold.COMPUTE and self.kept and self.kept.value.data_ptr() == self.data.data_ptr():
            self.kept = None  # What the user writes to it may be meant to be dropped.
        if reason in _PINNING and self.engine:
            self.users.add(PIN)
        self.refresh()

    def let_go(self, reason: Hold) -> None:
        """It stays whole. What has been written to it is stored now, unless it is still in use."""
        self.holds.remove(reason)
        if not self.holds or _PINNING.isdisjoint(self.holds):
            self.users.discard(PIN)
        self.refresh()

    # The ids of the modules that an engine is running with it. DeepSpeed adds to and discards from this set.
    users: set[int] = of_param("ds_active_sub_modules")

    @property
    def data(self) -> Tensor:
        """The whole copy, or the placeholder."""
        with raw():
            return _DATA.__get__(self.param)

    @data.setter
    def data(self, value: Tensor) -> None:
        with raw():
            _DATA.__set__(self.param, value)

    def whole_copy(self) -> Tensor | None:
        """`data`, if that is whole now. It waits for no prefetch: a stopped rank never joins one."""
        data = self.data  # First, as the training thread may be releasing it.
        if not self.is_whole or data.shape != self.shape:
            return None
        # An engine calls it available before any stream waits for it, and a thread or a signal may come in between.
        if (engine := self.engine) and PIN not in self.users:
            streams.join(engine.stream)
        return data

    def fill(self, value: Tensor) -> None:
        """Make `value` its whole copy."""
        with raw():
            _DATA.__set__(self.param, value)
        self._set_status("AVAILABLE")

    def take_true_shape(self) -> None:
        """torch gives a gradient only to a tensor of the same shape. So a released weight gets one with no memory."""
        if not self.await_whole():
            self.data = stand_in(self.shape, self.data)

    def drop_true_shape(self) -> None:
        if self.is_released:
            self.release()

    @contextmanager
    def in_true_shape(self) -> Iterator[None]:
        self.take_true_shape()
        try:
            yield
        finally:
            self.drop_true_shape()

    def mark_in_flight(self) -> None:
        self._set_status("INFLIGHT")

    def release(self) -> None:
        """The placeholder is used again, as a step releases each weight twice and making one is a call into torch."""
        param, empty = self.param, self.placeholder
        with raw():
            if is_new := empty is None or empty.dtype != param.dtype or empty.device != param.device:
                with torch.inference_mode(False):
                    empty = self.placeholder = self.data.new_empty(0)
            _DATA.__set__(param, empty)
        self._set_status("NOT_AVAILABLE")
        if is_new:
            self.guard_placeholder()

    def guard_placeholder(self) -> None:
        """Make compiled code that takes the placeholder's pointer raise. Python has told it the true shape."""
        with raw():
            if self.interceptor is not None and self.param.shape == (0,):
                torch._C._set_throw_on_mutable_data_ptr(self.param)

    def unguard_placeholder(self) -> None:
        self.placeholder = None
        if (data := self.data).shape == (0,):
            with torch.inference_mode(False):
                self.data = data.new_empty(0)

    @property
    def kind(self) -> type[nn.Parameter]:
        """The parameter's own class."""
        return type(self.param) if self.interceptor is None else self.interceptor.ordinary

    @property
    def written(self) -> bool:
        """Whether the whole copy has changes that the shard lacks, as far as can be seen."""
        return self.interceptor is not None and self.interceptor.written

    @written.setter
    def written(self, value: bool) -> None:
        if self.interceptor is not None:
            self.interceptor.written = value

    def refresh(self) -> None:
        if self.interceptor is not None:
            self.interceptor.refresh()

    def note_change(self) -> None:
        """Its shards have changed, so every copy that was made before is out of date."""
        for weight in self.twins or (self,):
            weight.version, weight.kept = weight.version + 1, None

    @property
    def engine(self) -> Owner | None:
        return self.engine_ref() if self.engine_ref else None

    @property
    def budget(self) -> int:
        """The `stage3_max_live_parameters` that it is under: how many elements may be gathered at a time."""
        return engine.budget if (engine := self.engine) else vars(self.init).get("_zero_patch_budget", DEFAULT_BUDGET)

    @property
    def reuse_distance(self) -> int:
        """The `stage3_max_reuse_distance` that it was partitioned under: how many elements may be kept for later."""
        return vars(self.init).get("_zero_patch_reuse", DEFAULT_BUDGET)

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer that keeps a master of it."""
        optimizer = getattr(self.param, "_z3_optimizer", None)
        return optimizer if optimizer and optimizer.get_param_id(self.param) in optimizer.grad_position else None

    def attach(self, engine: Owner) -> None:
        self.engine_ref = weakref.ref(engine)
        self.accept_gradients()

    def detach(self) -> None:
        self.await_whole()
        self.engine_ref = self.engine_dtype = self.kept = None
        self.users.clear()
        self.param.is_external_param = False
        vars(self.param).pop("ds_z3_leaf_module", None)

    def refuse_gradients(self, owner: str) -> None:
        """Raise only when one arrives. Many reference models are never frozen, and never get one."""
        if not self._refusal and self.param.requires_grad and torch.is_grad_enabled() and not self.engine:
            self._refusal = self.param.register_hook(lambda _: self.raise_for_gradient(owner))

    def accept_gradients(self) -> None:
        if self._refusal:
            self._refusal = self._refusal.remove()

    def raise_for_gradient(self, owner: str) -> None:
        if self.state is State.OPEN:  # It then gets a whole gradient without the plugin too.
            return
        raise UnsupportedError(
            f"backward reached a trainable partitioned weight of {owner}, shape {tuple(self.shape)}, but no DeepSpeed "
            "engine will reduce its gradient.\nFreeze the model with requires_grad_(False), run it under "
            "torch.no_grad(), or pass it to deepspeed.initialize."
        )

    def _set_status(self, name: str) -> None:
        self.param.ds_status = self.statuses[name]


def placeholders(weights: Sequence[Weight] = ()) -> AbstractContextManager[None]:
    """A context for code that is written for them: in this thread, a released parameter is its placeholder.

    Those of `weights` get fresh ones, as what comes of a guarded placeholder could be neither saved nor copied into.
    """
    return _unguarded(weights) if weights else raw()


@contextmanager
def _unguarded(weights: Sequence[Weight]) -> Iterator[None]:
    for weight in weights:
        weight.unguard_placeholder()
    try:
        with raw():
            yield
    finally:
        for weight in weights:
            weight.unguard_placeholder()
            weight.guard_placeholder()


def stand_in(shape: Sequence[int], like: Tensor) -> Tensor:
    """A tensor of a weight's shape that takes no memory. NaN, so that a read of its values does not pass unseen."""
    with torch.inference_mode(False):
        value = torch.empty_strided((), (), dtype=like.dtype, device=like.device)  # zero.Init replaces the others.
        return value.fill_(torch.nan if like.is_floating_point() else 0).expand(shape)


def shows_placeholders() -> bool:
    return not torch._C._is_torch_function_enabled()


@contextmanager
def released_on_error(weights: Sequence[Weight]) -> Iterator[None]:
    """Around one of DeepSpeed's gathers. If that runs out of memory, it leaves weights half gathered for good."""
    released = [weight for weight in weights if weight.is_released]
    try:
        yield
    except BaseException:
        for weight in released:
            weight.release()
        raise


@contextmanager
def untracked(weights: Sequence[Weight]) -> Iterator[None]:
    """What the block writes to the whole copies is its own business: nothing else is going to store it."""
    before = [weight.written for weight in weights]
    try:
        yield
    finally:
        for weight, written in zip(weights, before, strict=True):
            weight.written = written
