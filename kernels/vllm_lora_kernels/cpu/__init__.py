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

from vllm_lora_kernels.cpu import attention, integers, linear, lora, own_vectors, rowwise
from vllm_lora_kernels.cpu.attention import AttentionPlan
from vllm_lora_kernels.cpu.jit import Kernel, as_array
from vllm_lora_kernels.cpu.linear import PackedWeight
from vllm_lora_kernels.cpu.lora import LoraPlan
from vllm_lora_kernels.cpu.own_vectors import VectorPlan
from vllm_lora_kernels.cpu.target import TARGET
from vllm_lora_kernels.cpu.threads import find_openmp
from vllm_lora_kernels.memory import Arena
from vllm_lora_kernels.ops import (
    NO_WINDOW,
    KVCache,
    Nonlinearity,
    NormWeights,
    PagedLayout,
    Segment,
    Slices,
    num_kv_scales,
)

logger = logging.getLogger(__name__)

# Below this many values, waking threads costs more than a kernel takes.
PARALLEL_VALUES = 16384


class CpuOps:
    """The CPU kernels. Activations go only through `_empty` and `_launch`, for `Recorder`."""

    activation_type = torch.float32

    def __init__(self, num_threads: int, may_round: bool = False) -> None:
        """With `may_round`, 16-bit weights are multiplied as integers where that is faster."""
        self.num_threads, self._memory = num_threads, Arena()
        self._following = np.zeros(3, np.int64)
        self._rounds = may_round and TARGET.integer_product is not None
        if num_threads > 1 and not find_openmp():
            logger.warning("This torch has no usable OpenMP library: the kernels use one thread.")

    def pack(self, weight: Tensor) -> PackedWeight:
        if self._rounds and weight.dtype != torch.float32:
            packed = linear.pack_integers(weight, self._memory, self.num_threads)
        else:
            packed = linear.pack(weight, self._memory)
        # Weights are packed in about the order in which they are used.
        self._following[:] = packed.panels.ctypes.data, len(packed.panels), packed.panels.strides[0]
        self._following = packed.following
        return packed

    def embed(self, token_ids: Tensor, weight: PackedWeight) -> Tensor:
        return linear.gather_rows(weight, token_ids)

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        return self.project(x, weight, bias, Slices(0, np.zeros(1, np.int64)), lora.plan([]))

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        y = self._empty(x, len(matrix))
        self._launch(linear.linear_unpacked, y, x, matrix)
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
        deltas = self._empty(x, weight.out_features) if plan.has_short_segments else y
        inputs = x
        if weight.gains is not None:
            inputs = self._empty(x, integers.rounded_width(x.shape[1]))
            depth = weight.panels.shape[1]
            self._launch(
                integers.round_activations, inputs, x, weight.gains, depth, is_rowwise=True
            )
        arguments = y, x, inputs, weight.panels, weight.following, _or_empty(bias), deltas
        self._launch(linear.linear, *arguments, *slices, *plan)
        if plan.has_long_segments:
            self._launch(lora.add_long_segments, y, x, *slices, *plan)
        if plan.has_short_segments:
            self._launch(lora.add_deltas, y, deltas, *slices, *plan, is_rowwise=True)
        return y

    def plan_vectors(self, segments: Sequence[Segment]) -> VectorPlan:
        return own_vectors.plan(segments)

    def apply_vectors(self, y: Tensor, bias: Tensor | None, layer: int, plan: VectorPlan) -> None:
        self._launch(own_vectors.apply_vectors, y, _or_empty(bias), layer, *plan, is_rowwise=True)

    def norm(
        self, x: Tensor, update: Tensor | None, weights: NormWeights, plan: VectorPlan
    ) -> Tensor:
        out = self._empty(x, x.shape[1])
        self._norm(out, x, update, range(x.shape[1]), weights, plan)
        return out

    def norm_heads(
        self, qkv: Tensor, columns: range, weights: NormWeights, plan: VectorPlan
    ) -> None:
        self._norm(qkv, qkv, None, columns, weights, plan)

    def activate(self, x: Tensor, function: Nonlinearity, is_gated: bool) -> Tensor:
        out = self._empty(x, x.shape[1] // 2 if is_gated else x.shape[1])
        self._launch(rowwise.activation(function, is_gated), out, x, is_rowwise=True)
        return out

    def allocate_kv(
        self,
        num_blocks: int,
        block_size: int,
        num_heads: int,
        head_size: int,
        kv_dtype: torch.dtype,
    ) -> KVCache:
        key_rows = head_size + num_kv_scales(kv_dtype)
        return KVCache(
            keys=self._memory.empty((num_blocks, num_heads, key_rows, block_size), kv_dtype),
            values=self._memory.empty((num_blocks, num_heads, block_size, head_size), kv_dtype),
        )

    def plan_attention(self, layout: PagedLayout) -> AttentionPlan:
        return attention.plan(layout)

    def write_kv(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: KVCache, plan: AttentionPlan
    ) -> None:
        width, (_, num_kv_heads, _, head_size) = qkv.shape[1], cache.values.shape
        if cos_sin is not None:
            num_turning = width // head_size - num_kv_heads
            self._launch(rowwise.rotate, qkv, cos_sin, num_turning, head_size, is_rowwise=True)
        dtype = cache.keys.dtype
        limit = torch.finfo(dtype if dtype.is_floating_point else torch.float32).max
        self._launch(attention.write_kv, qkv, *cache, plan.slots, limit, is_rowwise=True)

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
        self._launch(attention.attend, *arguments)
        return out

    def _norm(
        self,
        out: Tensor,
        x: Tensor,
        update: Tensor | None,
        columns: range,
        weights: NormWeights,
        plan: VectorPlan,
    ) -> None:
        weight, bias, eps, layer = weights
        if len(columns) % len(weight) or (out is not x and len(columns) != len(weight)):
            raise ValueError(f"A norm of {len(weight)} values was given {len(columns)}.")
        rows = (out, x, x, 0) if update is None else (out, x, update, 1)
        settings = columns.start, columns.stop, weight, _or_empty(bias), float(eps), layer
        self._launch(own_vectors.norm, *rows, *settings, *plan, is_rowwise=True)

    def _empty(self, like: Tensor, width: int) -> Tensor:
        return torch.empty(like.shape[0], width, dtype=torch.float32)

    def _launch(self, kernel: Kernel, *arguments: Any, is_rowwise: bool = False) -> None:
        """Run a kernel on arrays and numbers. If it `is_rowwise`, each thread touches only its
        `split` of the rows, which the first argument has."""
        is_large = not is_rowwise or arguments[0].numel() >= PARALLEL_VALUES
        arrays = (as_array(a) if isinstance(a, Tensor) else a for a in arguments)
        kernel(self.num_threads if is_large else 1, *arrays)


def _or_empty(vector: Tensor | None) -> Tensor | np.ndarray:
    return np.empty(0, np.float32) if vector is None else vector
