"""`generate`, on ranks that stop at different lengths, or on some ranks only."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ds_peft_patch.errors import is_out_of_memory, warn_once
from ds_peft_patch.patches import GENERATE
from ds_peft_patch.ranks.transport import timeout_of
from ds_peft_patch.step import hooks
from ds_peft_patch.upstream import (
    PreTrainedModel,
)
from ds_peft_patch.weights import Hold, State, Weight, construction, gather, transfer, weights_in
from ds_peft_patch.wrapping import Call, T

_RATE = 1e9  # bytes a second that are taken to reach the reader


@GENERATE.wraps("transformers.generation.utils:GenerationMixin.generate")
def _generate(call: Call[T], model: PreTrainedModel, /, synced_gpus: bool | None) -> T:
    """Ranks that finish early serve the rest. transformers' own remedy, `synced_gpus`, hangs unless all take part."""
    weights = weights_in(model)
    if (
        not weights and synced_gpus is None and construction.is_config_live()
    ):  # It would wait for all ranks after each token.
        return call(synced_gpus=False)
    if all(weight.state is State.OPEN for weight in weights):
        return call()
    channel, what = transfer.channel_of(weights[0]), f"generating with {type(model).__name__}"
    with channel.join(what, weights[0].id, patient=True) as members, ExitStack() as stack:
        on_engine = len(members) == channel.size and hooks.is_hooked(model)
        if len(members) < channel.size:
            stack.enter_context(_kept_whole(weights, what))
        in_step = on_engine and channel.together(what, "in step").agreed
        return call() if in_step or synced_gpus else call(synced_gpus=False)


@contextmanager
def _kept_whole(weights: Sequence[Weight], what: str) -> Iterator[None]:
    """Gather the model once for all tokens, if the user's budget and the device have room. If not, tell the cost.

    The other ranks serve each weight through the host and TCP, as often as it is asked for.
    """
    numel, budget = sum(weight.numel for weight in weights), min(weight.budget for weight in weights)
    with ExitStack() as stack:
        if numel > budget:
            _warn(weights, what, f"its {numel:,} parameters exceed stage3_max_live_parameters ({budget:,})")
        else:
            try:
                for batch in transfer.batches((weight, weight.nbytes) for weight in weights):
                    stack.enter_context(gather.held(batch, what, Hold.COMPUTE))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                stack.close()
                _warn(weights, what, "there is no memory to keep it whole")
        yield


def _warn(weights: Sequence[Weight], what: str, cause: str) -> None:
    group = weights[0].group
    moved = sum(weight.nbytes for weight in weights if not weight.is_whole) * (group.size() - 1) / group.size()
    seconds, timeout = moved / _RATE, timeout_of(group)
    limit = f" Ranks that wait in a collective end the job after {timeout:g} s." if timeout else ""
    warn_once(
        f"this rank is {what} without the others, and {cause}. So each token moves up to {moved / 1e9:.2g} GB over "
        f"TCP, which takes {seconds:.2g} s at {_RATE / 1e9:g} GB/s.{limit} Call generate on every rank, or make room "
        "for the whole model."
    )
