"""Each `Ops` implementation behind one face, and the float64 formulas it is held to."""

import itertools
import random

import numpy as np
import torch

from vllm_lora_kernels.ops import LoraWeights, PagedLayout, Segment


class Backend:
    def __init__(self, ops, device="cpu"):
        self.ops, self.device, self.dtype = ops, torch.device(device), ops.activation_type

    def randn(self, *shape):
        """Activations on the host, rounded to the backend's type."""
        return torch.randn(*shape).to(self.dtype)

    def put(self, tensor):
        return None if tensor is None else tensor.to(self.device, copy=True)

    def weight_type(self, wanted):
        return wanted

    def adapter_type(self, wanted):
        return wanted

    def hold(self, adapters, modules):
        """What segments name these adapters by. `modules` has each one's (in, out)."""
        return adapters

    def check(self, actual, expected, dtype=None):
        """In 16 bits, a few roundings of values near 1 are allowed."""
        assert actual.dtype == (dtype or self.dtype)
        assert actual.is_contiguous()
        rounding = torch.finfo(actual.dtype).eps
        rtol, atol = (1e-5, 2e-5) if actual.dtype == torch.float32 else (rounding, 4 * rounding)
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=rtol, atol=atol)


class CudaBackend(Backend):
    def __init__(self, dtype, pool_type=None):
        from vllm_lora_cuda.platform import open_gpu
        from vllm_lora_kernels.cuda.ops import CudaOps

        self.gpu, self._pool_type = open_gpu(), pool_type or dtype
        self.gpu.num_processors = max(self.gpu.num_processors, 8)  # Enough to cut contexts.
        super().__init__(CudaOps(self.gpu, dtype), self.gpu.device)

    def weight_type(self, wanted):
        return self.dtype

    def adapter_type(self, wanted):
        return self._pool_type

    def hold(self, adapters, modules, pool_bytes=2**22, usable_pages=slice(None)):
        """In scattered pages, among others full of NaN."""
        from vllm_lora_kernels.cuda.ops import CudaOps
        from vllm_lora_kernels.cuda.pool import AdapterPool, PoolShape

        self.pool = AdapterPool(PoolShape.within(pool_bytes, self._pool_type, modules, 8), self.gpu)
        self.ops = CudaOps(self.gpu, self.dtype, self.pool)
        self.pool.pages[usable_pages] = torch.nan
        self.pool._free_pages = self.pool._free_pages[usable_pages]
        random.Random(0).shuffle(self.pool._free_pages)
        return [self.pool.upload(a, self.pool.reserve(a.data.nbytes)) for a in adapters]


def random_adapter(ranks, in_features, widths, dtype):
    """Sized so that its update is near 1 at any rank."""
    factors = [
        (
            (torch.randn(rank, in_features) / in_features**0.5).to(dtype),
            (torch.randn(width, rank) / (16 * rank) ** 0.5).to(dtype),
        )
        for rank, width in zip(ranks, widths, strict=True)
    ]
    sizes = [a.numel() + b.numel() for a, b in factors]
    weights = LoraWeights(
        data=torch.cat([part.flatten() for a, b in factors for part in (a, b.T)]),
        offsets=np.cumsum([0, *sizes[:-1]]),
        ranks=np.array(ranks),
        scales=np.linspace(0.5, 2, len(ranks), dtype=np.float32),
    )
    return weights, factors


def lora_problem(backend, x, widths, cases, **holding):
    """Segments for `cases`, each (start, stop, ranks, type, scale), and their update to x's
    product. The first of the modules belongs to another layer."""
    in_features, bounds = x.shape[1], np.cumsum([0, *widths[1:]])
    update, adapters = torch.zeros(len(x), bounds[-1], dtype=torch.float64), []
    for start, stop, ranks, dtype, scale in cases:
        weights, factors = random_adapter(ranks, in_features, widths, backend.adapter_type(dtype))
        adapters.append(weights)
        for module, (left, right) in enumerate(itertools.pairwise(bounds), start=1):
            a, b = factors[module]
            delta = x[start:stop].double() @ a.double().T @ b.double().T
            update[start:stop, left:right] = scale * float(weights.scales[module]) * delta
    held = backend.hold(adapters, [(in_features, width) for width in widths], **holding)
    segments = [Segment(c[0], c[1], weights, c[4]) for c, weights in zip(cases, held, strict=True)]
    return segments, bounds, update


def layout_of(tables, block_size, spans):
    """A step with rows `spans[s]` of each sequence."""
    positions = [np.arange(*span) for span in spans]
    slots = [
        table[at // block_size] * block_size + at % block_size
        for table, at in zip(tables, positions, strict=True)
    ]
    starts = np.cumsum([0, *map(len, positions)])
    return PagedLayout(starts, np.concatenate(positions), np.concatenate(slots), tables)


def rows_of(sequences, spans):
    return torch.cat([rows[slice(*span)] for rows, span in zip(sequences, spans, strict=True)])


def attention_formula(rows, heads, kv_heads, kv_dtype, scale, window=None, soft_cap=None):
    """For one whole sequence."""
    q, k, v = rows.unflatten(1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], 1)
    k, v = (part.to(kv_dtype).double().repeat_interleave(heads // kv_heads, 1) for part in (k, v))
    scores = torch.einsum("thd,chd->htc", q.double(), k) * scale
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    weights = scores.exp().tril().triu(1 - (window or len(rows)))
    return torch.einsum("htc,chd->thd", weights / weights.sum(-1, keepdim=True), v).flatten(1)
