"""Attention over the paged cache."""

from torch import Tensor, nn

from vllm_lora.models.batch import Batch


class Attention(nn.Module):
    """Rotary, causal, grouped-query attention over this layer's part of the paged cache."""

    def __init__(self, layer: int, num_kv_heads: int, head_size: int) -> None:
        super().__init__()
        self._layer, self.num_kv_heads, self.head_size = layer, num_kv_heads, head_size

    def forward(self, qkv: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        ops, cache = batch.ops, batch.kv_caches[self._layer]
        ops.write_kv(qkv, cos_sin, cache, batch.attention_plan)
        return ops.attention(qkv, cache, batch.attention_plan, self.head_size**-0.5)
