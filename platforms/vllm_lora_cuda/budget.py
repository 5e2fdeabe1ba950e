"""Divide the GPU memory that the weights and a step leave between the KV cache and adapters."""

import math

import torch

from vllm_lora.config import EngineConfig
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.runtime.kv_cache import KVSpec
from vllm_lora_kernels.cuda.gpu import Memory
from vllm_lora_kernels.cuda.lora_plan import MAX_FIXED_RANK
from vllm_lora_kernels.cuda.pool import PoolShape

_UTILIZATION = 0.9
# For what profiling cannot see: the graphs, their activations and loaded kernels.
RESERVE_BYTES = 512 * 2**20
# The adapter pool's part of the room. The second applies if max_loras and max_lora_rank are set.
_LORA_FRACTION, _STATED_LORA_FRACTION = 0.25, 0.5
# A further part, for what adapters hold beyond LoRA on the inner layers, such as their own head.
_EXTRAS_FRACTION = 0.05
_SLOTS = 1024
_MAX_CACHED_TOKENS = 2**31 - 1  # Kernels number the cache's slots in 32 bits.


class Budget:
    """Sizes the adapter pool and the KV cache. A size that the user gives need only fit the card;
    the others share what `gpu_memory_utilization` allows."""

    def __init__(
        self, config: EngineConfig, kv: KVSpec, now: Memory, weight_bytes: int, step_bytes: int
    ) -> None:
        self._config, self._kv, cache = config, kv, config.cache
        self._stated_kv_bytes = (cache.num_blocks or 0) * kv.block_bytes or cache.memory_bytes
        self._utilization = config.gpu.memory_utilization or _UTILIZATION
        allowed, needed = int(now.total * self._utilization), step_bytes + RESERVE_BYTES
        self._free = now.free - needed
        self._room = min(allowed - weight_bytes - needed, self._free)
        self._facts = (
            f"The GPU has {_gib(now.total)}, of which gpu_memory_utilization={self._utilization} "
            f"allows {_gib(allowed)}. The weights take {_gib(weight_bytes)} and leave "
            f"{_gib(now.free)} free, and running a step takes {_gib(needed)}"
        )

    def take_adapters(self, dtype: torch.dtype, model: CausalLM, max_num_seqs: int) -> PoolShape:
        modules, specs = model.linear_modules().values(), model.module_specs().values()
        lora, asked = self._config.lora, self._config.gpu.adapter_bytes
        assert lora is not None
        fraction = _STATED_LORA_FRACTION if lora.max_loras and lora.max_rank else _LORA_FRACTION
        room = min(self._room, self._free - (self._stated_kv_bytes or 0))
        slots = lora.max_loras or max(_SLOTS, max_num_seqs)
        shape = PoolShape.within(asked or max(int(room * fraction), 0), dtype, modules, slots)
        if not asked:
            rank = lora.max_rank or MAX_FIXED_RANK
            largest = shape.pages_for(rank * sum(map(sum, modules)) * dtype.itemsize)
            whole_model = sum(math.prod(spec.weight_shape) for spec in specs) * dtype.itemsize
            extras = min(shape.num_slots * whole_model, max(int(room * _EXTRAS_FRACTION), 0))
            max_useful = shape.num_slots * largest + shape.pages_for(extras)
            shape = shape._replace(num_pages=min(shape.num_pages, max_useful))
        self._take(shape.total_bytes, "adapter pool", "max_gpu_lora_bytes")
        return shape

    def take_blocks(self, max_useful: int) -> int:
        cache, kv = self._config.cache, self._kv
        num_blocks = (self._stated_kv_bytes or self._room) // kv.block_bytes
        num_blocks = min(num_blocks, _MAX_CACHED_TOKENS // kv.block_size)
        if not (self._stated_kv_bytes or self._config.gpu.memory_utilization):
            num_blocks = min(num_blocks, max_useful)
        if num_blocks < 1:
            setting = "kv_cache_memory_bytes" if cache.memory_bytes else "gpu_memory_utilization"
            raise VLLMValidationError(
                f"There is no room for a KV block of {kv.block_bytes} bytes. {self._facts}. Raise "
                f"{setting}, lower max_num_batched_tokens or max_num_seqs, or free the GPU.",
                parameter=setting,
            )
        setting = "num_gpu_blocks_override" if cache.num_blocks else "kv_cache_memory_bytes"
        self._take(num_blocks * kv.block_bytes, "KV cache", setting)
        return num_blocks

    def _take(self, num_bytes: int, use: str, setting: str) -> None:
        if num_bytes > self._free:
            raise VLLMValidationError(
                f"The {use} of {_gib(num_bytes)} does not fit. {self._facts}. Lower {setting}, "
                "max_num_batched_tokens or max_num_seqs, or free the GPU.",
                parameter=setting,
            )
        self._free -= num_bytes
        self._room -= num_bytes
        self._facts += f"; the {use} takes {_gib(num_bytes)}"


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
