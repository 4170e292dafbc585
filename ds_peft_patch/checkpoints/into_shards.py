"""Giving a ZeRO-3 engine what a checkpoint holds. Each rank reads its own slice of each weight."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ds_peft_patch.checkpoints import optimizers
from ds_peft_patch.checkpoints.contents import Checkpoint, State, Stored, bare, tensors_of, whole_state
from ds_peft_patch.errors import CheckpointError, describe
from ds_peft_patch.step import freezing, gradients
from ds_peft_patch.step.engine import Engine, engine_behind
from ds_peft_patch.step.updates import updates_of
from ds_peft_patch.upstream import CHECKPOINT_KEY, DeepSpeedEngine
from ds_peft_patch.weights import Weight, placeholders, storing, transfer, weight_of, weights_among, weights_in, write

WHAT = "in engine.load_checkpoint"


def can_restore(deepspeed: DeepSpeedEngine) -> bool:
    """Whether each weight is in plain slices over all ranks, as is the optimizer's state, and torch wrote the files."""
    engine, weights = engine_behind(deepspeed), weights_in(deepspeed.module)
    if not engine or not weights or deepspeed.mp_world_size != 1 or deepspeed.has_moe_layers:
        return False
    if engine.trains and (gradients.obstacle(deepspeed) or deepspeed.optimizer.swap_optimizer):
        return False
    by_torch = type(deepspeed.checkpoint_engine).__name__ in ("TorchCheckpointEngine", "NoneType")
    return by_torch and not deepspeed.load_universal_checkpoint() and all(weight.is_plain for weight in weights)


class Restoration:
    """`check` changes nothing, and once all ranks have passed it, `apply` has nothing left to refuse."""

    def __init__(self, deepspeed: DeepSpeedEngine) -> None:
        engine = engine_behind(deepspeed)
        assert engine
        self._engine: Engine = engine
        self._deepspeed, self._optimizer = deepspeed, deepspeed.optimizer
        self.tensors = tensors_of(deepspeed.module)
        self.names = {param: bare(name) for name, param in deepspeed.module.named_parameters()}
        self.shapes = {name: (weight_of(tensor) or tensor).shape for name, tensor in self.tensors.items()}
        self.channel = transfer.channel_of(weights_in(deepspeed.module)[0])
        self._updates = updates_of(deepspeed.optimizer) if engine.trains else None
        if self._updates:
            freezing.note_added_groups(engine, deepspeed.optimizer)

    @property
    def trained(self) -> list[Weight]:
        return list(itertools.chain(*self._updates.groups)) if self._updates else []

    @property
    def members(self) -> list[list[str]]:
        """The names in each of the optimizer's groups, with those that are frozen."""
        groups = self._updates.members if self._updates else []
        return [[self.names[param] for param in params if param in self.names] for params in groups]

    def agree(self, prepare: Callable[[], object]) -> list[Any]:
        """Each rank's result of `prepare`, a JSON value. If that fails on any rank, all raise."""
        try:
            outcome = {"result": prepare()}
        except Exception as error:
            outcome = {"failure": str(error) if isinstance(error, CheckpointError) else describe(error)}
        outcomes = self.channel.write(WHAT, "checkpoint", note=outcome).notes.values()
        if failures := [each["failure"] for each in outcomes if "failure" in each]:
            raise CheckpointError(f"{failures[0]}\nNothing was loaded.")
        return [each["result"] for each in outcomes]

    def check(self, checkpoint: Checkpoint) -> None:
        """The optimizer's part is wanted if the checkpoint has `groups`."""
        checkpoint.require_shapes(self.shapes)
        for name, value in checkpoint.values.items():
            if value.count > 1 and (weight := weight_of(self.tensors.get(name))):
                value.views(weight.span)  # It opens the files.
        if not checkpoint.groups or not (updates := self._updates):
            return
        trained = [self.names[weight.param] for weight in self.trained]
        joining = [self.names[weight.param] for weight in self._joining(checkpoint)]
        checkpoint.require_trained(trained, {*trained, *joining}, self.tensors)
        optimizers.require_alike(checkpoint, self._optimizer.optimizer)
        for group in [] if updates.whole and checkpoint.has_whole_states else updates.groups:
            for name in () if self._names_of(group) in checkpoint.flat_states else self._names_of(group):
                optimizers.require_elementwise(checkpoint, name)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """DeepSpeed releases the persistent weights for a load, and gathers them afterwards."""
        with write.by_deepspeed(weights_in(self._deepspeed.module), WHAT):
            getattr(self._optimizer, "checkpoint_event_prologue", bool)()
            try:
                yield
            finally:
                getattr(self._optimizer, "checkpoint_event_epilogue", bool)()

    @torch.no_grad()
    def apply(self, checkpoint: Checkpoint) -> None:
        """Inside `writing`."""
        if checkpoint.groups:
            freezing.take_in(self._engine, self._joining(checkpoint))
        values = {self.tensors[name]: value for name, value in checkpoint.values.items() if name in self.tensors}
        if self._updates:
            for group, master in enumerate(self._optimizer.fp32_partitioned_groups_flat):
                for weight, place in self._updates.places(group):
                    if value := values.pop(weight.param, None):
                        value.read_into(master.detach()[place], weight.span)
            self._load_optimizer(checkpoint)
        for tensor, value in values.items():
            if not (frozen := weight_of(tensor)):
                tensor.copy_(value.whole())
            elif frozen.await_whole():
                storing.store(frozen, value.whole().to(frozen.device))
            else:
                value.read_into(frozen.shard, frozen.span)
                storing.shard_changed(frozen)

    def _joining(self, checkpoint: Checkpoint) -> list[Weight]:
        """Those that the saved run had unfrozen, and that the optimizer here can take in."""
        saved = weights_among(self.tensors.get(name) for name, state in checkpoint.states.items() if state)
        return freezing.could_take_in(self._engine, saved)

    def _names_of(self, weights: Sequence[Weight]) -> tuple[str, ...]:
        return tuple(self.names[weight.param] for weight in weights)

    def _load_optimizer(self, checkpoint: Checkpoint) -> None:
        """DeepSpeed is given its own state dict back, with the masters filled. It copies them to the shards."""
        optimizer, updates = self._optimizer, self._updates
        assert updates
        content = optimizer.state_dict()
        if checkpoint.groups:
            inner = content["optimizer_state_dict"]
            inner["param_groups"] = optimizers.settings_for(checkpoint, inner["param_groups"], self.members)
            inner["state"], content[CHECKPOINT_KEY] = self._states(checkpoint)
            if optimizer.dynamic_loss_scale:  # The saved object may be of another release.
                scaler = vars(optimizer.loss_scaler)
                scaler.update({key: checkpoint.scaler[key] for key in scaler.keys() & checkpoint.scaler.keys()})
        with placeholders():
            optimizer.load_state_dict([content] * self.channel.size, bool(checkpoint.groups), True)

    def _states(self, checkpoint: Checkpoint) -> tuple[dict[int, State], State]:
        """For each flat master, and what `Updates` keeps beside those."""
        updates, inner = self._updates, self._optimizer.optimizer
        assert updates
        if updates.whole and checkpoint.has_whole_states:
            states = [whole_state(checkpoint.states[name]) for name in self._names_of(self.trained)]
            return {}, {"whole_state": dict(enumerate(states))}
        flats: dict[int, State] = {}
        missed: list[int | None] = []
        for group, weights in enumerate(updates.groups):
            states = [checkpoint.states[name] for name in self._names_of(weights)]
            if flat := checkpoint.flat_states.get(self._names_of(weights)):
                flat = tree_map_only(Tensor, Tensor.clone, flat)
            else:
                flat = _flatten(states, updates.places(group))
            if flat:
                flats[group] = optimizers.for_optimizer(flat, inner)
            count = int(flat.get("step", 0))
            missed += [count - int(state.get("step", 0)) if state or not flat else None for state in states]
        uneven = {index: count for index, count in enumerate(missed) if count != 0 and updates.is_exact}
        return flats, {"missed_steps": uneven}


def _flatten(states: Sequence[State], places: Sequence[tuple[Weight, slice]]) -> State:
    """This rank's slices of the weights' states, side by side. The count is that of the weight with the most steps."""
    flat: State = {}
    for state, (weight, place) in zip(states, places, strict=True):
        for key, value in state.items():
            if isinstance(value, Stored):
                if flat.get(key) is None:
                    flat[key] = torch.zeros(places[-1][1].stop, dtype=torch.float32, device="cpu")
                value.read_into(flat[key][place], weight.span)
            elif key not in flat or (key == "step" and value > flat[key]):
                flat[key] = value.clone() if isinstance(value, Tensor) else value
    return flat
