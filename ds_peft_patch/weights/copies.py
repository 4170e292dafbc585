"""New parameters made from partitioned ones: deep copies and `Embedding.from_pretrained`."""

from __future__ import annotations

from torch import Tensor, nn

from ds_peft_patch.weights import construction, gather, transfer, write
from ds_peft_patch.weights.alias import source_of
from ds_peft_patch.weights.finding import sharded
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.wrapping import Call


def deepcopy(call: Call[nn.Parameter], param: nn.Parameter, memo: dict[int, object]) -> object:
    """Inside the user's own gather, torch's whole copy is what they want."""
    if id(param) in memo or not (weight := sharded(param)) or weight.gathered_by_user:
        return call()
    memo[id(param)] = derive(weight, param.requires_grad, "copying a partitioned parameter", share=False)
    return memo[id(param)]


def embedding_around(call: Call[nn.Embedding], embeddings: Tensor, freeze: bool) -> nn.Embedding:
    """As in torch, the new weight shares the old one's memory but has a `requires_grad` of its own."""
    if not (table := source_of(embeddings)) or table.gathered_by_user:
        return call()
    with construction.suspended():
        embedding = call(embeddings=table.stand_in())
    if table.param.requires_grad and not freeze:
        embedding.weight = table.param  # Two trained parameters cannot share shards, and tying comes to the same.
    else:
        embedding.weight = derive(table, not freeze, "calling Embedding.from_pretrained", share=True)
    return embedding


def derive(weight: ShardedParam, requires_grad: bool, what: str, *, share: bool) -> nn.Parameter:
    """A new partitioned parameter with the values of `weight`, or an ordinary one for a rank that is on its own."""
    with write.writing([weight], what, optional=True) as agreed:
        if agreed and weight.is_plain:
            derived = weight.derive(requires_grad, share=share)
            transfer.serve_from_now_on(derived)
            return derived.param
    new = nn.Parameter(gather.read([weight], what)[0].clone(), requires_grad)
    if agreed:
        weight.partition_alike([new])
    return new
