"""Every operation in plain torch: the specification, and the fallback on any device."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vllm_lora_kernels.ops import KVCache, Nonlinearity, NormWeights, PagedLayout, Segment, Slices
from vllm_lora_kernels.own_vectors import TorchVectors

# Rows that attend at a time: each holds a score for every head and every position.
ATTENDING_ROWS = 32

_FUNCTIONS: dict[Nonlinearity, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class ReferenceOps(TorchVectors):
    """The `Ops` in plain torch, with fp32 activations. Weights are widened at each use."""

    activation_type = torch.float32

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._device = torch.device(device)

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, copy=True)

    def embed(self, token_ids: Tensor, weight: Tensor) -> Tensor:
        return weight[token_ids].float()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight.float(), bias)

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        return self.linear(x, matrix, None)

    def plan_lora(self, segments: Sequence[Segment]) -> Sequence[Segment]:
        return segments

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        slices: Slices,
        plan: Sequence[Segment],
    ) -> Tensor:
        y = self.linear(x, weight, bias)
        for index in range(len(slices.bounds) - 1):
            module = slices.first_module + index
            left, right = slices.bounds[index : index + 2].tolist()
            for start, stop, weights, scale in plan:
                if weights.ranks[module]:
                    a, b = weights.factors(module, x.shape[1], right - left)
                    delta = x[start:stop] @ a.to(x).T @ b.to(x)
                    y[start:stop, left:right] += delta * (scale * float(weights.scales[module]))
        return y

    def _normalise(self, x: Tensor, update: Tensor | None, weights: NormWeights) -> Tensor:
        if update is not None:
            x += update
        if weights.bias is not None:
            x = x - x.mean(-1, keepdim=True)
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + weights.eps) * weights.weight
        return y if weights.bias is None else y + weights.bias

    def activate(self, x: Tensor, function: Nonlinearity, is_gated: bool) -> Tensor:
        if not is_gated:
            return _FUNCTIONS[function](x)
        gate, up = x.chunk(2, dim=-1)
        return _FUNCTIONS[function](gate) * up

    def allocate_kv(
        self,
        num_blocks: int,
        block_size: int,
        num_heads: int,
        head_size: int,
        kv_dtype: torch.dtype,
    ) -> KVCache:
        shape = (2, num_blocks, block_size, num_heads, head_size)
        return KVCache(*torch.empty(shape, dtype=kv_dtype, device=self._device))

    def plan_attention(self, layout: PagedLayout) -> PagedLayout:
        return layout

    def write_kv(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: KVCache, plan: PagedLayout
    ) -> None:
        num_heads, head_size = cache.keys.shape[2:]
        heads = qkv.view(len(qkv), -1, head_size)
        if cos_sin is not None:
            turning = heads[:, :-num_heads, : cos_sin.shape[1]]
            cos, sin = cos_sin[:, None].chunk(2, dim=-1)
            left, right = turning.chunk(2, dim=-1)
            turning.copy_(torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1))
        new = heads[:, -2 * num_heads :].unflatten(1, (2, num_heads))
        fits = new.abs().amax(dim=(1, 3))[..., None] <= torch.finfo(cache.keys.dtype).max
        slots = torch.from_numpy(plan.slots)
        cache.keys.flatten(0, 1)[slots] = new[:, 0].where(fits, torch.nan).to(cache.keys.dtype)
        cache.values.flatten(0, 1)[slots] = new[:, 1].where(fits, 0).to(cache.values.dtype)

    def attention(
        self,
        qkv: Tensor,
        cache: KVCache,
        plan: PagedLayout,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        block_size, num_kv_heads, head_size = cache.keys.shape[1:]
        queries = qkv.view(len(qkv), -1, head_size)[:, : -2 * num_kv_heads]
        queries = queries.unflatten(1, (num_kv_heads, -1))  # [T, G, H / G, D]
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for sequence, table in enumerate(torch.from_numpy(plan.block_tables)):
            start, stop = plan.query_starts[sequence : sequence + 2].tolist()
            context = torch.arange(plan.positions[stop - 1] + 1)
            where = table[context // block_size], context % block_size
            keys, values = cache.keys[where].float(), cache.values[where].float()
            for first in range(start, stop, ATTENDING_ROWS):
                rows = slice(first, min(first + ATTENDING_ROWS, stop))
                age = torch.from_numpy(plan.positions[rows])[:, None] - context
                unseen = ((age < 0) | (age >= (window or len(context)))).to(qkv.device)
                scores = torch.einsum("tghd,cgd->ghtc", queries[rows], keys) * scale
                if soft_cap:
                    scores.div_(soft_cap).tanh_().mul_(soft_cap)
                weights = scores.masked_fill_(unseen, -torch.inf).softmax(-1)
                out[rows] = torch.einsum("ghtc,cgd->tghd", weights, values)
        return out.flatten(1)
