"""Multi-threaded vector kernels, compiled by Numba for the processor they run on.

Weights stay in their 16-bit type and are widened in registers; activations are fp32.
Importing this package raises `ImportError` where the kernels cannot run.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_lora_kernels.cpu import attention, linear, lora, rowwise
from vllm_lora_kernels.cpu.attention import AttentionPlan
from vllm_lora_kernels.cpu.jit import as_array
from vllm_lora_kernels.cpu.linear import PackedWeight
from vllm_lora_kernels.cpu.lora import LoraGroup
from vllm_lora_kernels.cpu.target import PANEL_WIDTH
from vllm_lora_kernels.cpu.threads import find_openmp
from vllm_lora_kernels.ops import NO_WINDOW, KVCache, Nonlinearity, PagedLayout, Segment, Slices

logger = logging.getLogger(__name__)

# Below this many values, waking threads costs more than a row-wise kernel takes.
_PARALLEL_VALUES = 16384


class CpuOps:
    activation_type = torch.float32

    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        if num_threads > 1 and not find_openmp():
            logger.warning("This torch has no usable OpenMP library: the kernels use one thread.")

    def pack(self, weight: Tensor) -> PackedWeight:
        return linear.pack(weight)

    def embed(self, token_ids: Tensor, weight: PackedWeight) -> Tensor:
        return linear.gather_rows(weight, token_ids)

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        rows = x.numpy()
        padded_width = len(weight.panels) * PANEL_WIDTH
        y = _empty(len(rows), padded_width)
        linear.linear(self._num_threads, y.numpy(), rows, weight.panels)
        if padded_width != weight.out_features:
            y = y[:, : weight.out_features].contiguous()
        return y if bias is None else y.add_(bias)

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        y, threads = _empty(len(x), len(matrix)), self._threads_for(matrix)
        linear.linear_unpacked(threads, y.numpy(), x.numpy(), as_array(matrix))
        return y

    def plan_lora(self, segments: Sequence[Segment]) -> list[LoraGroup]:
        return lora.plan(segments)

    def project(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        slices: Slices,
        plan: list[LoraGroup],
    ) -> Tensor:
        y = self.linear(x, weight, bias)
        first, bounds = slices
        for *tables, adapted in plan:
            if any(adapted[first : first + len(bounds) - 1]):
                lora.add_lora(self._num_threads, y.numpy(), x.numpy(), first, bounds, *tables)
        return y

    def rms_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out, rows = torch.empty_like(x), x.numpy()
        addend = rows if update is None else update.numpy()
        rowwise.rms_norm(
            self._threads_for(x), out.numpy(), rows, addend, update is not None, weight.numpy(), eps
        )
        return out

    def layer_norm(
        self, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        if update is not None:
            x += update
        out, threads = torch.empty_like(x), self._threads_for(x)
        rowwise.layer_norm(threads, out.numpy(), x.numpy(), weight.numpy(), bias.numpy(), eps)
        return out

    def activate(self, x: Tensor, function: Nonlinearity, is_gated: bool) -> Tensor:
        rows = x.numpy()
        out = _empty(len(rows), rows.shape[1] // 2 if is_gated else rows.shape[1])
        rowwise.activation(function, is_gated)(self._threads_for(x), out.numpy(), rows)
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
        rows, keys, values = qkv.numpy(), as_array(cache.keys), as_array(cache.values)
        threads, (_, num_kv_heads, _, head_size) = self._threads_for(qkv), values.shape
        if cos_sin is not None:
            num_turning = rows.shape[1] // head_size - num_kv_heads
            rowwise.rotate(threads, rows, cos_sin.numpy(), num_turning, head_size)
        limit = torch.finfo(cache.keys.dtype).max
        attention.write_kv(threads, rows, keys, values, plan.slots, limit)

    def attention(
        self,
        qkv: Tensor,
        cache: KVCache,
        plan: AttentionPlan,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        rows, keys, values = qkv.numpy(), as_array(cache.keys), as_array(cache.values)
        out = _empty(len(rows), rows.shape[1] - 2 * values.shape[1] * values.shape[3])
        attention.attend(
            self._num_threads,
            out.numpy(),
            rows,
            keys,
            values,
            plan.chunks,
            plan.block_tables,
            scale,
            window or NO_WINDOW,
            float(soft_cap or 0),
        )
        return out

    def _threads_for(self, x: Tensor) -> int:
        return self._num_threads if x.numel() >= _PARALLEL_VALUES else 1


def _empty(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, dtype=torch.float32)
