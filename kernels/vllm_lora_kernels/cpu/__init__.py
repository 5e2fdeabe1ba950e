"""Multi-threaded vector kernels, compiled by Numba for the processor they run on.

Weights stay in their 16-bit type and are widened in registers; activations are fp32.
Importing this package raises `ImportError` where the kernels cannot run.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_lora_kernels.cpu import attention, linear, lora, rowwise
from vllm_lora_kernels.cpu.attention import AttentionPlan
from vllm_lora_kernels.cpu.jit import Kernel, as_array
from vllm_lora_kernels.cpu.linear import PackedWeight
from vllm_lora_kernels.cpu.lora import LoraPlan
from vllm_lora_kernels.cpu.threads import find_openmp
from vllm_lora_kernels.memory import Arena
from vllm_lora_kernels.ops import NO_WINDOW, KVCache, Nonlinearity, PagedLayout, Segment, Slices

logger = logging.getLogger(__name__)

# Below this many values, waking threads costs more than a kernel takes.
PARALLEL_VALUES = 16384
_ALWAYS = PARALLEL_VALUES  # Values for each row, for a kernel that is worth all threads.


class CpuOps:
    """The CPU kernels. Activations go only through `_empty` and `_launch`, for `Recorder`."""

    activation_type = torch.float32

    def __init__(self, num_threads: int) -> None:
        self._num_threads, self._weights = num_threads, Arena()
        if num_threads > 1 and not find_openmp():
            logger.warning("This torch has no usable OpenMP library: the kernels use one thread.")

    def pack(self, weight: Tensor) -> PackedWeight:
        return linear.pack(weight, self._weights)

    def embed(self, token_ids: Tensor, weight: PackedWeight) -> Tensor:
        return linear.gather_rows(weight, token_ids)

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        return self.project(x, weight, bias, Slices(0, np.zeros(1, np.int64)), lora.plan([]))

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        y = self._empty(x, len(matrix))
        self._launch(linear.linear_unpacked, matrix.numel(), y, x, matrix)
        return y

    def plan_lora(self, segments: Sequence[Segment]) -> LoraPlan:
        return lora.plan(segments)

    def project(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        slices: Slices,
        plan: LoraPlan,
    ) -> Tensor:
        y = self._empty(x, weight.out_features)
        addend = np.empty(0, np.float32) if bias is None else bias
        deltas = self._empty(x, weight.out_features) if len(plan.spans) else y
        self._launch(linear.linear, _ALWAYS, y, x, weight.panels, addend, deltas, *slices, *plan)
        if len(plan.spans):
            self._launch(lora.add_lora, _ALWAYS, y, x, deltas, *slices, *plan)
        return y

    def rms_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return self._normalise(rowwise.rms_norm, x, update, weight, float(eps))

    def layer_norm(
        self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        return self._normalise(rowwise.layer_norm, x, update, weight, bias, float(eps))

    def activate(self, x: Tensor, function: Nonlinearity, is_gated: bool) -> Tensor:
        out = self._empty(x, x.shape[1] // 2 if is_gated else x.shape[1])
        self._launch(rowwise.activation(function, is_gated), x.shape[1], out, x)
        return out

    def allocate_kv(
        self,
        num_blocks: int,
        block_size: int,
        num_heads: int,
        head_size: int,
        kv_dtype: torch.dtype,
    ) -> KVCache:
        return KVCache(
            keys=torch.empty(num_blocks, num_heads, head_size, block_size, dtype=kv_dtype),
            values=torch.empty(num_blocks, num_heads, block_size, head_size, dtype=kv_dtype),
        )

    def plan_attention(self, layout: PagedLayout) -> AttentionPlan:
        return attention.plan(layout)

    def write_kv(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: KVCache, plan: AttentionPlan
    ) -> None:
        width, (_, num_kv_heads, _, head_size) = qkv.shape[1], cache.values.shape
        if cos_sin is not None:
            num_turning = width // head_size - num_kv_heads
            self._launch(rowwise.rotate, width, qkv, cos_sin, num_turning, head_size)
        limit = torch.finfo(cache.keys.dtype).max
        self._launch(attention.write_kv, width, qkv, *cache, plan.slots, limit)

    def attention(
        self,
        qkv: Tensor,
        cache: KVCache,
        plan: AttentionPlan,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        _, num_kv_heads, _, head_size = cache.values.shape
        out = self._empty(qkv, qkv.shape[1] - 2 * num_kv_heads * head_size)
        scale, window, cap = float(scale), window or NO_WINDOW, float(soft_cap or 0)
        arguments = out, qkv, *cache, plan.chunks, plan.block_tables, scale, window, cap
        self._launch(attention.attend, _ALWAYS, *arguments)
        return out

    def _normalise(self, kernel: Kernel, x: Tensor, update: Tensor | None, *rest: Any) -> Tensor:
        out, addend = self._empty(x, x.shape[1]), (x, 0) if update is None else (update, 1)
        self._launch(kernel, x.shape[1], out, x, *addend, *rest)
        return out

    def _empty(self, like: Tensor, width: int) -> Tensor:
        return torch.empty(like.shape[0], width, dtype=torch.float32)

    def _launch(self, kernel: Kernel, values_per_row: int, *arguments: Any) -> None:
        """Run a kernel on arrays and numbers. The first argument has the rows."""
        is_large = arguments[0].shape[0] * values_per_row >= PARALLEL_VALUES
        arrays = (as_array(a) if isinstance(a, Tensor) else a for a in arguments)
        kernel(self._num_threads if is_large else 1, *arrays)
