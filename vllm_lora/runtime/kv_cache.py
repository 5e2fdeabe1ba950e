"""The size and the tensors of a model's KV cache."""

from typing import NamedTuple

import torch

from vllm_lora.config import CacheConfig
from vllm_lora.layers.attention import Attention
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora_kernels.ops import KVCache, Ops, num_kv_scales

_BLOCK_SIZE = 16
# Where few blocks can be in use at once, this many still leave the prefix cache some room.
_PREFIX_CACHE_BLOCKS = 256


class PagedCache(NamedTuple):
    layers: list[KVCache]
    block_size: int


class KVSpec:
    """The type, block size and bytes per block of a model's KV cache."""

    def __init__(self, model: CausalLM, config: CacheConfig, auto_type: torch.dtype) -> None:
        self._layers = model.layers_of(Attention).values()
        self.dtype = auto_type if config.dtype == "auto" else getattr(torch, config.dtype)
        self.block_size = config.block_size or _BLOCK_SIZE
        scales = num_kv_scales(self.dtype)
        values_per_token = sum(a.num_kv_heads * (2 * a.head_size + scales) for a in self._layers)
        self.block_bytes = self.block_size * values_per_token * self.dtype.itemsize

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def max_useful_blocks(self, max_num_seqs: int, max_model_len: int) -> int:
        return max(max_num_seqs * self.blocks_for(max_model_len), _PREFIX_CACHE_BLOCKS)

    def allocate(self, ops: Ops, num_blocks: int) -> PagedCache:
        layers = [
            ops.allocate_kv(num_blocks, self.block_size, a.num_kv_heads, a.head_size, self.dtype)
            for a in self._layers
        ]
        return PagedCache(layers, self.block_size)
