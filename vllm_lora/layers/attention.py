"""Attention over the paged cache."""

from typing import Any

from torch import Tensor, nn

from vllm_lora import checks
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.norm import Norm


class Attention(nn.Module):
    """Causal, grouped-query attention over this layer's part of the paged cache.

    Scores are multiplied by `scale`, by default 1 / √head_size, and a `soft_cap` c turns each
    into c tanh(score / c). With a `window`, a token sees that many at most, itself included.
    """

    def __init__(
        self,
        config: Any,
        layer: int,
        *,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> None:
        super().__init__()
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        if heads % kv_heads:
            checks.invalid("num_key_value_heads", kv_heads, f"a divisor of {heads} heads")
        self.head_size = head_size_of(config)
        self.keep_heads(heads, kv_heads)
        self._layer, self._soft_cap = layer, soft_cap
        self._scale = self.head_size**-0.5 if scale is None else float(scale)
        self.window = checks.optional_integer("sliding_window", window, 1)

    def keep_heads(self, num_heads: int, num_kv_heads: int) -> None:
        self.num_kv_heads = num_kv_heads
        self.q_size, self.kv_size = num_heads * self.head_size, num_kv_heads * self.head_size

    def forward(self, qkv: Tensor, cos_sin: Tensor | None, batch: Batch) -> Tensor:
        """Cache keys and values, and attend: [T, q_size + 2 kv_size], overwritten, to [T,
        q_size]."""
        ops, cache, plan = batch.ops, batch.kv_caches[self._layer], batch.attention_plan
        ops.write_kv(qkv, cos_sin, cache, plan)
        return ops.attention(qkv, cache, plan, self._scale, self.window, self._soft_cap)

    def normalise_heads(
        self, qkv: Tensor, q_norm: nn.Module, k_norm: nn.Module, batch: Batch
    ) -> None:
        """Pass each query head and each key head through its norm, in place."""
        queries, keys = range(self.q_size), range(self.q_size, self.q_size + self.kv_size)
        for columns, norm in (queries, q_norm), (keys, k_norm):
            if isinstance(norm, Norm) and type(norm).forward is Norm.forward:
                batch.ops.norm_heads(qkv, columns, norm.weights, batch.vector_plan)
            else:
                heads = qkv[:, columns.start : columns.stop]
                rows = heads.contiguous().view(-1, self.head_size)
                heads.copy_(norm(rows, None, batch).view(heads.shape))


def head_size_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def window_of(config: Any, layer: int) -> int | None:
    """A layer's sliding window: None if `layer_types` gives it full attention."""
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return config.sliding_window
    if len(kinds) != config.num_hidden_layers:
        checks.invalid("layer_types", kinds, f"a list of {config.num_hidden_layers} types")
    kind = checks.choice("layer_types", kinds[layer], ("full_attention", "sliding_attention"))
    if kind == "full_attention":
        return None
    return checks.integer("sliding_window", config.sliding_window, 1)
