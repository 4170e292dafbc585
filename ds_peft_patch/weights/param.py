"""`ShardedParam`, the owner of one partitioned weight.

param        the `nn.Parameter` that the model holds
placeholder  its `.data` while it is released: an empty tensor that keeps the dtype and the device
shard        this rank's one of N equal slices of the flattened weight. The last ones end in padding, which is garbage
             on DeepSpeed 0.16
master       the optimizer's fp32 copy of the shard, from which each step overwrites the shard
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import streams
from ds_peft_patch.weights.device import make_current
from ds_peft_patch.weights.formats import Format, format_of, quantization_of
from ds_peft_patch.wrapping import replaced

if TYPE_CHECKING:
    from deepspeed.runtime.zero import Init
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
    from torch.utils.hooks import RemovableHandle

    from ds_peft_patch.weights.alias import Alias

PIN = -1  # in ds_active_sub_modules, the id of no module: an engine does not release what is in use
MARK = "ds_id"  # an attribute that a partitioned parameter has: a quick first test, and one that Dynamo can trace
DEFAULT_BUDGET = 10**9  # DeepSpeed's stage3_max_live_parameters
_DATA = torch._C.TensorBase.data

raw = torch._C.DisableTorchFunctionSubclass  # a context in which a parameter shows what it really holds


class Owner(Protocol):
    """The engine, as far as a weight needs to know it."""

    used_outside: bool
    stream: torch.Stream | None  # on which it gathers

    @property
    def budget(self) -> int: ...

    def await_prefetch(self, weight: ShardedParam) -> None: ...

    def add_gradient(self, weight: ShardedParam, grad: Tensor) -> None: ...

    def need_in_backward(self, weight: ShardedParam) -> None:
        """Gather the block of a released weight, if it has one."""


class Interceptor(Protocol):
    """What stands between a weight and the code that uses it, while the patch true_weights is in force."""

    ordinary: type[nn.Parameter]  # the parameter's own class
    in_use: bool  # whether the parameter has that class now
    written: bool  # whether code has written to the gathered copy, in a way that the shard knows nothing of

    def lend(self) -> Tensor:
        """The gathered copy, for code whose writes to it count as `written`."""

    def refresh(self) -> None:
        """Call when the weight is taken into use or leaves it."""

    def uninstall(self) -> None: ...


class ShardedParam:
    """Get one from `finding.sharded`. It lives on its parameter, as long as that does."""

    def __init__(self, param: nn.Parameter) -> None:
        self.param = param
        self.id: int = param.ds_id  # the same on all ranks
        self.holds = 0  # open holds of ours
        self.changes = 0  # counts writes to the shards outside an optimizer step, and is the same on all ranks
        self.in_block = False  # whether an engine has ever fetched it with a block
        self.contexts: list[bool] = []  # open contexts that keep it whole: whether each stores changes at its end
        self.optimizer_slot: Tensor | None = None  # the shard's place in a flat buffer, while a cast has moved it out
        self.parked_from: torch.device | None = None  # where the shard belongs, while its model is moved to the CPU
        self.interceptor: Interceptor | None = None
        self.aliases: weakref.WeakValueDictionary[int, Alias] = weakref.WeakValueDictionary()
        self.graphs: weakref.WeakSet[object] = weakref.WeakSet()  # autograd's nodes for its uses outside its module
        self._twins: weakref.WeakSet[ShardedParam] | None = None  # all that share its shard, if any other does
        self._engine: weakref.ref[Owner] | None = None
        self._guard: RemovableHandle | None = None
        param._zero_patch = runtime.weights[self.id] = self
        if runtime.intercept:
            runtime.intercept(self)

    # The weight and its shard

    @property
    def shape(self) -> torch.Size:
        return self.param.ds_shape

    @property
    def numel(self) -> int:
        return self.param.ds_numel

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def dtype(self) -> torch.dtype:
        with raw():
            return self.param.dtype

    @property
    def device(self) -> torch.device:
        """Where the whole weight goes. An offloaded shard is elsewhere."""
        with raw():
            return self.param.device

    @functools.cached_property
    def init(self) -> Init:
        """The zero.Init that partitioned it, which only the closures that it left on the parameter know."""
        return inspect.getclosurevars(self.param.convert_to_zero_parameters).nonlocals["self"]

    @property
    def rank_device(self) -> torch.device:
        """Where its collectives run."""
        return self.init.local_device

    @property
    def kind(self) -> type[nn.Parameter]:
        """The parameter's own class."""
        return type(self.param) if self.interceptor is None else self.interceptor.ordinary

    @property
    def group(self) -> dist.ProcessGroup:
        return self.param.ds_process_group or dist.group.WORLD

    @property
    def format(self) -> Format:
        return format_of(self.param)

    @property
    def is_plain(self) -> bool:
        return format_of(self.param) is Format.PLAIN

    @property
    def quantization(self) -> str:
        return quantization_of(self.param)

    @property
    def is_tensor_parallel(self) -> bool:
        """Whether even the whole of it is only this rank's slice of a layer, as under AutoTP or Megatron."""
        return bool(vars(self.param).get("tensor_model_parallel"))

    @property
    def shard_numel(self) -> int:
        """With the padding, and so the same on all ranks."""
        return self.param.ds_tensor.ds_numel

    @property
    def span(self) -> tuple[int, int]:
        """The part of the flattened weight that this rank owns."""
        size, numel = self.shard_numel, self.numel
        start = min(size * self.group.rank(), numel)
        return start, min(start + size, numel)

    @property
    def padded_shard(self) -> Tensor:
        return self.param.ds_tensor.data

    @property
    def shard(self) -> Tensor:
        """Without the padding, as a view."""
        start, stop = self.span
        return self.padded_shard[: stop - start]

    def shares_shard_with(self, other: ShardedParam) -> bool:
        """As after `Embedding.from_pretrained`."""
        return self.param.ds_tensor is other.param.ds_tensor

    # The gathered copy

    @property
    def data(self) -> Tensor:
        """The gathered copy, or the placeholder."""
        with raw():
            return _DATA.__get__(self.param)

    @data.setter
    def data(self, value: Tensor) -> None:
        with raw():
            _DATA.__set__(self.param, value)

    @property
    def is_released(self) -> bool:
        """Neither gathered nor on its way."""
        return self.param.ds_status._name_ == "NOT_AVAILABLE"

    @property
    def is_in_flight(self) -> bool:
        return self.param.ds_status._name_ == "INFLIGHT"

    @property
    def is_gathered(self) -> bool:
        """Whether `data` is whole, after waiting for a prefetch that is under way."""
        if self.is_in_flight and (engine := self.engine):
            engine.await_prefetch(self)
        return self.param.ds_status._name_ == "AVAILABLE"

    def copy_at_hand(self) -> Tensor | None:
        """The gathered copy, if there is one now. It waits for no prefetch: a stopped rank never joins one."""
        data = self.data  # First, as the training thread may be releasing it.
        if not self.has_copy or data.shape != self.shape:
            return None
        # An engine calls it available before any stream waits for it, and a thread or a signal may come in between.
        if (engine := self.engine) and not self.holds:
            streams.join(engine.stream)
        return data

    @property
    def has_copy(self) -> bool:
        return self.param.ds_status._name_ == "AVAILABLE"

    @property
    def gathered_by_user(self) -> bool:
        """Whether code has asked for it to be whole, in a context or by `all_gather()`. Engines do so unasked."""
        return self.has_copy and bool(self.contexts or not (self.holds or self.param.ds_persist or self.engine))

    @property
    def stored_by_context(self) -> bool:
        """Whether an open context is going to store changes, as `GatheredParameters(modifier_rank=0)` does."""
        return any(self.contexts) and self.is_gathered

    @property
    def in_use(self) -> bool:
        """Whether an engine is running a module that needs it, or must keep it for a hold."""
        return bool(self.param.ds_active_sub_modules)

    @property
    def is_open(self) -> bool:
        """Whether code may be treating it as an ordinary parameter, and writing to it."""
        return bool(self.holds or self.contexts) or (self.interceptor is not None and self.interceptor.in_use)

    @property
    def users(self) -> set[int]:
        """The ids of the modules that an engine is running with it. DeepSpeed adds to and discards from this set."""
        return self.param.ds_active_sub_modules

    @users.setter
    def users(self, value: set[int]) -> None:
        self.param.ds_active_sub_modules = value

    @property
    def written(self) -> bool:
        """Whether the gathered copy has changes that the shard lacks, as far as can be seen."""
        return self.interceptor is not None and self.interceptor.written

    @written.setter
    def written(self, value: bool) -> None:
        if self.interceptor is not None:
            self.interceptor.written = value

    def fill(self, value: Tensor) -> None:
        self.data = value
        self._set_status("AVAILABLE")

    def swap_in(self, value: Tensor) -> Tensor:
        """As `fill`, inside `raw`. Returns the placeholder."""
        placeholder = _DATA.__get__(self.param)
        _DATA.__set__(self.param, value)
        self._set_status("AVAILABLE")
        return placeholder

    def mark_as_gathered(self, value: Tensor) -> None:
        """For a whole copy that code takes for the parameter. TRL's fused losses ask for its status."""
        value.ds_status, value.ds_shape, value.ds_numel = type(self.param.ds_status).AVAILABLE, self.shape, self.numel

    def mark_in_flight(self) -> None:
        self._set_status("INFLIGHT")

    def release(self, placeholder: Tensor | None = None) -> None:
        with raw():
            if placeholder is None or placeholder.dtype != self.param.dtype:
                with torch.inference_mode(False):
                    placeholder = self.data.new_empty(0)
            _DATA.__set__(self.param, placeholder)
        self._set_status("NOT_AVAILABLE")
        self.guard_placeholder()

    def guard_placeholder(self) -> None:
        """Make compiled code that takes the placeholder's pointer raise. Python has told it the true shape."""
        with raw():
            if self.interceptor is not None and self.param.shape == (0,):
                torch._C._set_throw_on_mutable_data_ptr(self.param)

    def unguard_placeholder(self) -> None:
        if (data := self.data).shape == (0,):
            with torch.inference_mode(False):
                self.data = data.new_empty(0)

    def hold(self) -> None:
        """Keep an engine from releasing it until `let_go`."""
        self.holds += 1
        if self.engine:
            self.param.ds_active_sub_modules.add(PIN)
        self._refresh()

    def let_go(self) -> None:
        self.holds -= 1
        if not self.holds:
            self.param.ds_active_sub_modules.discard(PIN)
            self._refresh()

    def enter_context(self, *, stores: bool) -> None:
        self.contexts.append(stores)
        self._refresh()

    def leave_context(self) -> None:
        self.contexts.pop()
        self._refresh()

    def refuse_if_in_flight(self, what: str) -> None:
        if self.is_in_flight:
            raise UnsupportedError(
                f"{what} needs a weight that an engine is prefetching, and the patch engine_tracking is not in force."
                "\nCall engine.empty_partition_cache() first."
            )

    def stand_in(self) -> Tensor:
        """A tensor of the true shape that takes no memory. NaN, so that a read of its values does not pass unseen."""
        with torch.inference_mode(False):
            return self.data.new_full((), torch.nan if self.dtype.is_floating_point else 0).expand(self.shape)

    def gather_through_deepspeed(self) -> Tensor:
        """A collective, for the formats that only DeepSpeed can swap in or dequantize."""
        make_current(self.rank_device)
        with seeing_placeholders(), released_on_error([self]):
            self.param.all_gather_coalesced([self.param], quantize=self.format is Format.QUANTIZED).wait()
            value = self.data.clone() if self.group.size() == 1 else self.data
            self.param.partition()
        return value

    # Writes

    def store(self, value: Tensor, *, keep_precision: bool = False) -> None:
        """Make `value`, which all ranks have whole, the weight's: in the shard, the gathered copy and the master.

        With `keep_precision`, the master keeps its extra digits wherever an element is unchanged. It communicates only
        for shards on NVMe.
        """
        value, (start, stop) = value.detach(), self.span
        if self.is_gathered and value.data_ptr() != self.data.data_ptr():
            self.data.copy_(value)
        part = value.reshape(-1)[start:stop]
        if self.format is Format.NVME:
            with seeing_placeholders():
                self._store_through_deepspeed(value)
        else:
            self.shard.copy_(part)
        self._update_copies(part.to(self.dtype), keep_precision)
        for twin in self._twins or ():
            if twin is not self and twin.is_gathered:
                twin.data.copy_(value)

    def shard_changed(self, *, keep_precision: bool = False) -> None:
        """Call after writing to `shard`, and to the gathered copy if there is one."""
        self._update_copies(self.shard, keep_precision)

    @property
    def has_twins(self) -> bool:
        """Whether its shard has ever been shared. Ranks must agree, and each collects a dead twin in its own time."""
        return self._twins is not None

    def cast_shard(self) -> None:
        """Give the shard the parameter's dtype. A trained one leaves its optimizer slot until it is cast back."""
        shard = self.padded_shard
        if self.optimizer_slot is None and self.optimizer and self.engine:
            self.optimizer_slot = shard
            runtime.cast_weights.add(self)
        if self.optimizer_slot is not None and self.optimizer_slot.dtype == self.dtype:
            self.param.ds_tensor.data = self.optimizer_slot.copy_(shard)
            self.forget_optimizer_slot()
        else:
            self.param.ds_tensor.data = shard.to(self.dtype)
        self.shard_changed()

    def follow_device(self) -> None:
        """After the placeholder has moved: the shard leaves the accelerator with it, and comes back with it."""
        if self.device.type == "cpu" != self.rank_device.type:
            if not self.parked_from and self.is_plain and not self.engine and not self.optimizer:
                self.parked_from, self.param.ds_tensor.data = self.padded_shard.device, self.padded_shard.cpu()
        elif self.parked_from:
            self.param.ds_tensor.data, self.parked_from = self.padded_shard.to(self.parked_from), None

    # The engine and the optimizer

    @property
    def engine(self) -> Owner | None:
        return self._engine() if self._engine else None

    @property
    def budget(self) -> int:
        """The `stage3_max_live_parameters` that it is under: how many elements may be gathered at a time."""
        return engine.budget if (engine := self.engine) else vars(self.init).get("_zero_patch_budget", DEFAULT_BUDGET)

    @property
    def optimizer(self) -> DeepSpeedZeroOptimizer_Stage3 | None:
        """The optimizer that keeps a master of it."""
        optimizer = getattr(self.param, "_z3_optimizer", None)
        return optimizer if optimizer and optimizer.get_param_id(self.param) in optimizer.grad_position else None

    def attach(self, engine: Owner) -> None:
        if self.parked_from:  # An engine computes on the rank's device.
            self.data = self.data.to(self.rank_device)
            self.follow_device()
        self._engine = weakref.ref(engine)
        self.remove_guard()

    def detach_engine(self) -> None:
        if engine := self.engine:
            engine.await_prefetch(self)
        self._engine = None
        self.param.ds_active_sub_modules.clear()
        self.param.is_external_param = False
        vars(self.param).pop("ds_z3_leaf_module", None)

    def detach_optimizer(self) -> None:
        self.param._z3_optimizer = None
        self.forget_optimizer_slot()

    def forget_optimizer_slot(self) -> None:
        self.optimizer_slot = None
        runtime.cast_weights.discard(self)

    def guard(self, owner: str) -> None:
        """Refuse a gradient when one arrives. Many reference models are never frozen, and never get one."""
        if not self._guard and self.param.requires_grad and torch.is_grad_enabled() and not self.engine:
            self._guard = self.param.register_hook(lambda _: self.refuse_gradient(owner))

    def remove_guard(self) -> None:
        if self._guard:
            self._guard = self._guard.remove()

    def refuse_gradient(self, owner: str) -> None:
        if self.gathered_by_user:  # It then gets a whole gradient without the plugin too.
            return
        raise UnsupportedError(
            f"backward reached a trainable partitioned weight of {owner}, shape {tuple(self.shape)}, but no DeepSpeed "
            "engine will reduce its gradient.\nFreeze the model with requires_grad_(False), run it under "
            "torch.no_grad(), or pass it to deepspeed.initialize."
        )

    # New weights

    def derive(self, requires_grad: bool, *, share: bool) -> ShardedParam:
        """A new partitioned parameter with this one's plain shard, or a copy of it. Every rank must make it."""
        shard = self.param.ds_tensor
        if not share:
            shard = shard.detach().to(self.dtype, copy=True)
            vars(shard).update(vars(self.param.ds_tensor))
        new = nn.Parameter(self.stand_in(), requires_grad)
        self.init._convert_to_deepspeed_param(new)
        new.ds_tensor, new.ds_numel_aligned = shard, self.param.ds_numel_aligned
        (twin := ShardedParam(new)).release()
        twin.parked_from = self.parked_from
        if share:
            twin._twins = self._twins = self._twins or weakref.WeakSet([self])
            self._twins.add(twin)
        return twin

    def partition_anew(self, value: Tensor) -> None:
        """Make the parameter a new weight, of any shape, with the first rank's `value`. A collective."""
        if self.interceptor is not None:
            self.interceptor.uninstall()
        if self._twins is not None:
            self._twins.discard(self)
        self.data = value.detach().to(self.device, memory_format=torch.contiguous_format, copy=True)
        del self.param.ds_id, self.param._zero_patch, runtime.weights[self.id]
        self.param.ds_tensor = None
        self.partition_alike([self.param])

    @torch.no_grad()
    def partition_alike(self, params: list[nn.Parameter]) -> None:
        """Partition ordinary parameters as this one is. A collective."""
        self.param.convert_to_zero_parameters(param_list=params)

    def _refresh(self) -> None:
        if self.interceptor is not None:
            self.interceptor.refresh()

    def _set_status(self, name: str) -> None:
        self.param.ds_status = type(self.param.ds_status)._member_map_[name]

    def _update_copies(self, part: Tensor, keep_precision: bool) -> None:
        for weight in self._twins or [self]:
            weight.param.ds_secondary_tensor = None  # hpZ's copy; DeepSpeed rebuilds it at the next release
            weight.changes += 1
            runtime.exposed.pop(weight, None)
            if weight.optimizer:
                with raw():
                    weight._update_master(part, keep_precision)

    def _update_master(self, part: Tensor, keep_precision: bool) -> None:
        from deepspeed.utils import safe_get_local_fp32_param, safe_set_local_fp32_param

        trainable = self.param.requires_grad
        # DeepSpeed's setter ignores a parameter that set_adapter has frozen, yet the next step copies its master.
        self.param.requires_grad = True
        try:
            if keep_precision and part.dtype != torch.float32:
                master = safe_get_local_fp32_param(self.param)[: len(part)].to(part.device)
                part = master.where(master.to(part.dtype) == part, part)
            safe_set_local_fp32_param(self.param, nn.functional.pad(part, (0, self.shard_numel - len(part))))
        finally:
            self.param.requires_grad = trainable

    def _store_through_deepspeed(self, value: Tensor) -> None:
        param, was_gathered, users = self.param, self.is_gathered, self.param.ds_active_sub_modules
        value = value.to(self.device, self.dtype)
        if was_gathered:
            self.release()
        param.all_gather()  # swaps the shard in
        self.data, param.ds_active_sub_modules = value, set()
        param.partition(has_been_updated=True)
        param.ds_active_sub_modules = users
        if was_gathered:
            param.all_gather()


def seeing_placeholders() -> AbstractContextManager[None]:
    """A context in which a released parameter is its placeholder, for code that is written for that."""
    return replaced(runtime.thread, "sees_placeholders", True)


@contextmanager
def released_on_error(weights: Sequence[ShardedParam]) -> Iterator[None]:
    """Around one of DeepSpeed's gathers. If that runs out of memory, it leaves weights half gathered for good."""
    released = [weight for weight in weights if weight.is_released]
    try:
        yield
    except BaseException:
        for weight in released:
            weight.release()
        raise


@contextmanager
def untracked(weights: Sequence[ShardedParam]) -> Iterator[None]:
    """What the block writes to the gathered copies is its own business: nothing else is going to store it."""
    before = [weight.written for weight in weights]
    try:
        yield
    finally:
        for weight, written in zip(weights, before, strict=True):
            weight.written = written
