"""New parameters made from partitioned ones: deep copies and `Embedding.from_pretrained`."""

from __future__ import annotations

import weakref

from torch import Tensor, nn

from ds_peft_patch.patches import DEEPCOPY
from ds_peft_patch.weights import construction, convert, gather, transfer, write
from ds_peft_patch.weights.alias import source_of
from ds_peft_patch.weights.finding import weight_of
from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.weight import State, Weight, stand_in
from ds_peft_patch.wrapping import Call


@DEEPCOPY.wraps("torch:nn.Parameter.__deepcopy__")
def _deepcopy(call: Call[nn.Parameter], param: nn.Parameter, /, memo: dict[int, object]) -> object:
    """torch copies the placeholder and drops DeepSpeed's attributes. In the user's own gather, that is right."""
    if id(param) in memo or not (weight := weight_of(param)) or weight.state is State.OPEN:
        return call()
    memo[id(param)] = derive(weight, param.requires_grad, "copying a partitioned parameter", share=False)
    return memo[id(param)]


def embedding_around(call: Call[nn.Embedding], embeddings: Tensor, freeze: bool) -> nn.Embedding:
    """As in torch, the new weight shares the old one's memory but has a `requires_grad` of its own."""
    if not (table := source_of(embeddings)) or table.state is State.OPEN or isinstance(table, Gradient):
        return call()
    with construction.suspended():
        embedding = call(embeddings=stand_in(table.shape, table.data))
    if table.param.requires_grad and not freeze:
        embedding.weight = table.param  # Two trained parameters cannot share shards, and tying comes to the same.
    else:
        embedding.weight = derive(table, not freeze, "calling Embedding.from_pretrained", share=True)
    return embedding


def derive(weight: Weight, requires_grad: bool, what: str, *, share: bool) -> nn.Parameter:
    """A new partitioned parameter with the values of `weight`, or an ordinary one for a rank that is on its own."""
    with write.writing([weight], what, optional=True) as agreed:
        if agreed and weight.is_plain:
            return _with_shard_of(weight, requires_grad, share).param
    new = nn.Parameter(gather.read([weight], what)[0].clone(), requires_grad)
    if agreed:
        convert.partition_alike(weight, [new])
    return new


def _with_shard_of(weight: Weight, requires_grad: bool, share: bool) -> Weight:
    shard = weight.param.ds_tensor
    if not share:
        shard = shard.detach().to(weight.dtype, copy=True)
        vars(shard).update(vars(weight.param.ds_tensor))
    param = nn.Parameter(stand_in(weight.shape, weight.data), requires_grad)
    weight.init._convert_to_deepspeed_param(param)
    param.ds_tensor, param.ds_numel_aligned = shard, weight.param.ds_numel_aligned
    (new := Weight(param)).release()
    new.parked_from = weight.parked_from
    if share:
        new.twins = weight.twins = weight.twins or weakref.WeakSet([weight])
        weight.twins.add(new)
    transfer.serve_from_now_on(new)
    return new
