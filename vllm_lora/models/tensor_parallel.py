"""Shard a model's layers across ranks, as in Megatron-LM (Shoeybi et al., 2019).

In attention and in an MLP, the first linear layer is column-parallel and the last row-parallel, so
each takes one all-reduce. The embedding and the head are sharded along the hidden size: they stay
tied, and an adapter's added tokens need no special case. All else is replicated.
"""

import math
from itertools import accumulate

from torch import nn

from vllm_lora import checks
from vllm_lora.layers.activation import Activation
from vllm_lora.layers.attention import Attention
from vllm_lora.layers.embedding import Embedding, Head
from vllm_lora.layers.linear import Linear
from vllm_lora.layers.shard import WHOLE, Shard, TPGroup
from vllm_lora.models.causal_lm import CausalLM

_DECLARATION = "tensor_parallel"


def shard_model(model: CausalLM, group: TPGroup) -> CausalLM:
    """Give each layer its shard, before `load`. `ValueError` if the heads do not divide."""
    if group.world_size == 1:
        return model
    for module in model.modules():
        if names := _declared(module):
            _shard_block(module, names, group)
    embedding, head = model.get_submodule(model.token_embedding), model.lm_head
    head.shard = Shard(group)
    count = group.world_size
    if type(embedding) is Embedding and type(head) is Head and not embedding.shape[1] % count:
        own = group.own_range(embedding.shape[1])
        embedding.shard, head.shard = Shard(group, outputs=(own,)), Shard(group, inputs=own)
    return model


def is_sharded(model: CausalLM) -> bool:
    return any(layer.shard != WHOLE for layer in model.layers_of(Linear).values())


def _declared(module: nn.Module) -> tuple[str, ...]:
    """A module's `tensor_parallel` names. A subclass with its own `forward` inherits none."""
    for kind in type(module).__mro__:
        if {_DECLARATION, "forward"} & vars(kind).keys():
            return vars(kind).get(_DECLARATION, ())
    return ()


def _shard_block(module: nn.Module, names: tuple[str, ...], group: TPGroup) -> None:
    layers = [getattr(module, name, None) for name in names]
    kinds = [type(layer) for layer in layers]
    if kinds not in ([Linear, Attention, Linear], [Linear, Activation, Linear]):
        return  # A subclass has put in a layer of its own, which may mix what the ranks hold.
    first, middle, last = (module.get_submodule(name) for name in names)
    assert isinstance(first, Linear) and isinstance(last, Linear)
    if isinstance(middle, Attention):
        sections = [middle.q_size, middle.kv_size, middle.kv_size]
    else:
        sections = [last.in_features] * (2 if middle.is_gated else 1)
    starts = [0, *accumulate(sections)]
    ends = {spec.first_output + spec.out_features for spec in first.module_specs("").values()}
    if not ends <= set(starts) or max(ends) != starts[-1] or last.in_features != sections[0]:
        name = f"{type(module).__name__}.{_DECLARATION}"
        checks.invalid(name, names, "layers that each take all the outputs of the one before")
    if isinstance(middle, Attention):
        outputs = _shard_heads(middle, group)
    elif last.in_features % group.world_size:
        return
    else:
        outputs = [group.own_range(last.in_features, start) for start in starts[:-1]]
    first.shard, last.shard = Shard(group, outputs=tuple(outputs)), Shard(group, inputs=outputs[0])


def _shard_heads(attention: Attention, group: TPGroup) -> list[range]:
    """The columns of this rank's queries, keys and values. A KV head goes to each rank that has one
    of its query heads, and is repeated there if the rank's groups would otherwise be unequal."""
    size, q_size, kv_size = attention.head_size, attention.q_size, attention.kv_size
    num_heads, per_kv = q_size // size, q_size // kv_size
    if num_heads % group.world_size:
        divisors = ", ".join(str(n) for n in range(1, num_heads + 1) if not num_heads % n)
        wanted = f"a divisor of the model's {num_heads} attention heads ({divisors})"
        checks.invalid("tensor_parallel_size", group.world_size, wanted)
    heads = group.own_range(num_heads)
    kv_heads = [head // per_kv for head in heads[:: math.gcd(per_kv, len(heads))]]
    attention.keep_heads(len(heads), len(kv_heads))
    runs = [range(head * size, (head + 1) * size) for head in kv_heads]
    if len(set(kv_heads)) == len(kv_heads):
        runs = [range(runs[0].start, runs[-1].stop)]
    shifted = (range(at + r.start, at + r.stop) for at in (q_size, q_size + kv_size) for r in runs)
    return [group.own_range(q_size), *shifted]
