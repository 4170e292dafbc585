"""Generating without the other ranks, which serve each weight through the host and TCP as often as it is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ds_peft_patch.errors import is_out_of_memory, warn_once
from ds_peft_patch.ranks import groups
from ds_peft_patch.weights import gather, transfer
from ds_peft_patch.weights.param import ShardedParam

_RATE = 1e9  # bytes a second that are taken to reach the reader


@contextmanager
def kept_whole(weights: Sequence[ShardedParam], what: str) -> Iterator[None]:
    """Gather the model once for all tokens, if the user's budget and the device have room. If not, tell the cost."""
    numel, budget = sum(weight.numel for weight in weights), min(weight.budget for weight in weights)
    with ExitStack() as stack:
        if numel > budget:
            _warn(weights, what, f"its {numel:,} parameters exceed stage3_max_live_parameters ({budget:,})")
        else:
            try:
                for batch in transfer.batches((weight, weight.nbytes) for weight in weights):
                    stack.enter_context(gather.held(batch, what, stores=None))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                stack.close()
                _warn(weights, what, "there is no memory to keep it whole")
        yield


def _warn(weights: Sequence[ShardedParam], what: str, cause: str) -> None:
    group = weights[0].group
    moved = sum(weight.nbytes for weight in weights if not weight.has_copy) * (group.size() - 1) / group.size()
    seconds, timeout = moved / _RATE, groups.timeout_of(group)
    limit = f" Ranks that wait in a collective end the job after {timeout:g} s." if timeout else ""
    warn_once(
        f"this rank is {what} without the others, and {cause}. So each token moves up to {moved / 1e9:.2g} GB over "
        f"TCP, which takes {seconds:.2g} s at {_RATE / 1e9:g} GB/s.{limit} Call generate on every rank, or make room "
        "for the whole model."
    )
