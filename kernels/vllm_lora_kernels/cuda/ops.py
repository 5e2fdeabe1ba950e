"""The `Ops` of a GPU: cuBLAS for the base products, and Triton for the rest."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vllm_lora_kernels.cuda import attention, attention_plan, lora_plan, rowwise, sgmv
from vllm_lora_kernels.cuda.attention_plan import AttentionPlan
from vllm_lora_kernels.cuda.cache import use_checked_cache
from vllm_lora_kernels.cuda.common import uses_tensor_cores
from vllm_lora_kernels.cuda.gpu import Gpu
from vllm_lora_kernels.cuda.lora_plan import LoraPlan
from vllm_lora_kernels.cuda.pool import AdapterPool
from vllm_lora_kernels.cuda.tables import Fixed
from vllm_lora_kernels.ops import (
    NO_WINDOW,
    KVCache,
    Nonlinearity,
    NormWeights,
    PagedLayout,
    Segment,
    Slices,
)
from vllm_lora_kernels.own_vectors import TorchVectors


class CudaOps(TorchVectors):
    """The CUDA kernels. Activations have the weights' type; segments name adapters in `pool`."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, pool: AdapterPool | None = None) -> None:
        self._gpu, self.activation_type, self._pool = gpu, dtype, pool
        use_checked_cache()

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self._gpu.device, self.activation_type, copy=True)

    def embed(self, token_ids: Tensor, weight: Tensor) -> Tensor:
        return weight.index_select(0, token_ids).float()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Logits rounded to 16 bits would tie, and be off by up to a sixteenth in bfloat16.
        y = x @ weight.T if x.dtype == torch.float32 else self._gpu.product_in_fp32(x, weight.T)
        return y if bias is None else y.add_(bias)

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        if x.dtype != matrix.dtype:  # Neither is rounded.
            x, matrix = x.float(), matrix.float()
        return self.linear(x, matrix, None)

    def plan_lora(self, segments: Sequence[Segment], fixed: Fixed | None = None) -> LoraPlan | None:
        """Plan a step's LoRA launches: None if it has no adapter, unless the plan is `fixed`."""
        if fixed is None and all(segment.start == segment.stop for segment in segments):
            return None
        assert self._pool is not None
        has_tensor_cores = uses_tensor_cores(self.activation_type, self._pool.shape.dtype)
        return lora_plan.plan(self._gpu, segments, has_tensor_cores, fixed)

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, slices: Slices, plan: LoraPlan | None
    ) -> Tensor:
        modules = ((1 << len(slices.bounds) - 1) - 1) << slices.first_module
        if plan is None or not plan.adapted & modules:
            return functional.linear(x, weight, bias)
        assert self._pool is not None
        pool, processors = self._pool, self._gpu.num_processors
        partials = sgmv.allocate_partials(x, slices, plan)
        shrink = partial(sgmv.shrink, partials, x, slices, plan, pool, processors)
        if plan.is_fixed:  # The shrink runs on a second stream, beside the base product.
            with self._gpu.beside(shrink):
                y = functional.linear(x, weight, bias)
        else:  # Outside a graph, changing streams costs the host more than the overlap saves.
            shrink()
            y = functional.linear(x, weight, bias)
        sgmv.expand(y, partials, x.shape[1], slices, plan, pool, processors)
        return y

    def _normalise(self, x: Tensor, update: Tensor | None, weights: NormWeights) -> Tensor:
        weight, bias, eps, _ = weights
        return rowwise.norm(x, update, weight, bias, eps, self.activation_type)

    def activate(self, x: Tensor, function: Nonlinearity, is_gated: bool) -> Tensor:
        return rowwise.activate(x, function, is_gated)

    def allocate_kv(
        self,
        num_blocks: int,
        block_size: int,
        num_heads: int,
        head_size: int,
        kv_dtype: torch.dtype,
    ) -> KVCache:
        shape = num_blocks, num_heads, block_size, head_size
        keys = torch.empty(shape, dtype=kv_dtype, device=self._gpu.device)
        return KVCache(keys, torch.empty_like(keys))

    def plan_attention(self, layout: PagedLayout, fixed: Fixed | None = None) -> AttentionPlan:
        return attention_plan.plan(self._gpu, layout, fixed)

    def write_kv(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: KVCache, plan: AttentionPlan
    ) -> None:
        rowwise.write_kv(qkv, cos_sin, cache, plan.slots)

    def attention(
        self,
        qkv: Tensor,
        cache: KVCache,
        plan: AttentionPlan,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        window = min(window or NO_WINDOW, NO_WINDOW)
        return attention.attend(qkv, cache, plan, scale, window, soft_cap)
