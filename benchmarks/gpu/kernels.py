"""The SGMV kernels beside torch's gather and batched product, with no base product."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.timing import median_seconds
from benchmarks.report import print_table
from benchmarks.workloads import RANK, projection_shapes
from vllm_lora_kernels.cuda import lora_plan, sgmv
from vllm_lora_kernels.cuda.gpu import Gpu
from vllm_lora_kernels.cuda.ops import CudaOps
from vllm_lora_kernels.cuda.pool import AdapterPool, PoolShape
from vllm_lora_kernels.cuda.tables import Fixed
from vllm_lora_kernels.ops import LoraWeights, Segment, Slices

_MIXED_RANKS = [4, 8, 16, 32, 64, 128, 16, 8] * 4
# Tokens in each request, the adapter of each request, and the rank of each adapter.
CASES = {
    "decode, single": (1, [0], [RANK]),
    "decode, identical": (1, [0] * 32, [RANK]),
    "decode, distinct": (1, list(range(32)), [RANK] * 32),
    "decode, ranks 4 to 128": (1, list(range(32)), _MIXED_RANKS),
    "prefill, distinct": (128, list(range(32)), [RANK] * 32),
    "prefill, 25 of 32 on one": (128, [0] * 25 + list(range(1, 8)), [RANK] * 8),
    "prefill, ranks 4 to 128": (128, list(range(32)), _MIXED_RANKS),
}
_FUSED = (0, 3, 4, 6, 7)  # Where each launch's modules start: q k v, o, gate up, down.


@torch.inference_mode()
def compare_kernels(gpu: Gpu, config: Any, bandwidth: float, rounds: int) -> None:
    def rows() -> Iterator[list[str]]:
        for name, case in CASES.items():
            problem = _Problem(gpu, config, *case)
            problem.check()
            seconds = median_seconds(gpu, [problem.with_sgmv, problem.with_torch], rounds)
            ours, theirs = (total / problem.layers * 1e6 for total in seconds)
            share = problem.min_bytes / bandwidth / seconds[0]
            yield [name, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}x", f"{share:.0%}"]

    print_table(["LoRA, µs a layer", "SGMV", "Gather and bmm", "Ratio", "Of bandwidth"], rows())


class _Problem:
    def __init__(
        self, gpu: Gpu, config: Any, tokens: int, chosen: list[int], ranks: list[int]
    ) -> None:
        self._gpu, self._chosen, dtype = gpu, gpu.send(chosen), config.dtype
        # Enough layers that the adapters do not stay in the card's cache.
        self.layers = -(-2 * config.num_hidden_layers // len(ranks))
        modules, rows = list(projection_shapes(config).values()) * self.layers, tokens * len(chosen)

        def randn(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=gpu.device)

        # For torch, each module's A and Bᵀ are stacked by adapter and padded to the highest rank.
        has_rank = (torch.arange(max(ranks)) < torch.tensor(ranks)[:, None]).to(gpu.device)
        self._factors = [
            [randn(*has_rank.shape, width) * has_rank[..., None] / width**0.5 for width in shape]
            for shape in modules
        ]
        self._launches = []
        for first, stop in pairwise(_FUSED):
            bounds = np.cumsum([0, *(width for _, width in modules[first:stop])])
            x, y = randn(rows, modules[first][0]), randn(rows, bounds[-1])
            self._launches += [(x, y, Slices(7 * i + first, bounds)) for i in range(self.layers)]

        widths = np.array([sum(shape) for shape in modules])
        adapter_bytes = sum(ranks) * int(widths.sum()) * dtype.itemsize
        self.min_bytes = adapter_bytes + sum(x.nbytes + 2 * y.nbytes for x, y, _ in self._launches)
        self._pool = AdapterPool(
            PoolShape.within(2 * adapter_bytes + 2**27, dtype, modules, 32), gpu
        )
        segments: list[Segment] = []
        for index, requests in groupby(chosen):
            rank, sizes = ranks[index], ranks[index] * widths
            data = torch.cat([f[index, :rank].flatten() for pair in self._factors for f in pair])
            every = np.ones_like(sizes)
            weights = LoraWeights(
                data.cpu(), sizes.cumsum() - sizes, rank * every, np.float32(every)
            )
            adapter = self._pool.upload(weights, self._pool.reserve(data.nbytes))
            start = segments[-1].stop if segments else 0
            segments.append(Segment(start, start + tokens * len(list(requests)), adapter, 1.0))
        # A decode is planned as the engine's graphs plan it.
        buffer = torch.zeros(
            lora_plan.fixed_buffer_size(rows), dtype=torch.int32, device=gpu.device
        )
        fixed = Fixed(rows, buffer) if tokens == 1 else None
        self._plan = CudaOps(gpu, dtype, self._pool).plan_lora(segments, fixed)

    def with_sgmv(self) -> Tensor:
        plan, pool, processors = self._plan, self._pool, self._gpu.num_processors
        for x, y, slices in self._launches:
            partials = sgmv.allocate_partials(x, slices, plan)
            sgmv.shrink(partials, x, slices, plan, pool, processors)
            sgmv.expand(y, partials, x.shape[1], slices, plan, pool, processors)
        return y

    def with_torch(self) -> Tensor:
        for x, y, (first, bounds) in self._launches:
            xs, ys = (part.unflatten(0, (len(self._chosen), -1)) for part in (x, y))
            for module, (left, right) in enumerate(pairwise(bounds.tolist()), first):
                a, b = (factor[self._chosen] for factor in self._factors[module])
                ys[..., left:right].baddbmm_(torch.bmm(xs, a.mT), b)
        return y

    def check(self) -> None:
        outputs, results = [y for _, y, _ in self._launches[:: self.layers]], []
        for compute in self.with_sgmv, self.with_torch:
            for y in outputs:
                y.zero_()
            compute()
            results.append(torch.cat(outputs, dim=1).float())
        error = (results[0] - results[1]).norm() / results[1].norm()
        # Each of up to 64 layers rounds the same outputs again, in both.
        if not error < 4 * torch.finfo(outputs[0].dtype).eps:
            raise RuntimeError(f"SGMV differs from torch by {error:.2g} of the result.")
