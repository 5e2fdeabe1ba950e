"""Replay decode steps from CUDA graphs. Other steps run eagerly."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_lora.config import SamplingConfig
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.overrides import overriding_body
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.runtime.kv_cache import PagedCache
from vllm_lora.runtime.runner import ModelRunner
from vllm_lora_kernels.cuda import attention_plan, lora_plan
from vllm_lora_kernels.cuda.gpu import Gpu
from vllm_lora_kernels.cuda.ops import CudaOps
from vllm_lora_kernels.cuda.tables import Fixed, buffer_size, send_tables
from vllm_lora_kernels.ops import PagedLayout, Segment

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 257, 32), *range(320, 513, 64))


class GraphRunner(ModelRunner):
    """A `ModelRunner` that replays CUDA graphs. A step of up to `rows_each` rows for each sequence
    is padded to the next bucket. A bucket has a graph for any mix of adapters and base rows, and
    one with no LoRA launches for steps with no adapter.

    The head and the sampler stay outside: the host queues them while the graph runs.
    """

    _ops: CudaOps

    def __init__(
        self,
        model: CausalLM,
        ops: CudaOps,
        cache: PagedCache,
        gpu: Gpu,
        sampling: SamplingConfig,
        max_rows: int,
        rows_each: int,
        max_blocks: int,
    ) -> None:
        super().__init__(model, ops, cache, gpu, sampling)
        self._gpu, rows = gpu, min(max_rows, _BUCKETS[-1])
        self._rows_each = rows_each
        self._buckets = [*(size for size in _BUCKETS if size < rows), rows]
        self._graphs: dict[tuple[int, bool], Callable[[], Tensor]] = {}
        # The graphs read each step's inputs from these.
        new_buffer = partial(torch.zeros, dtype=torch.int32, device=gpu.device)
        self._tokens = new_buffer(buffer_size(rows, rows))
        self._attention = new_buffer(attention_plan.fixed_buffer_size(gpu, rows, max_blocks))
        self._lora = new_buffer(lora_plan.fixed_buffer_size(rows))

    @torch.no_grad()  # Before torch 2.11, capturing in inference mode breaks the caller's captures.
    def capture(self, has_lora: bool) -> None:
        """Capture every bucket's graphs, largest first, so that the rest fit in its memory."""
        empty = np.zeros(0, np.int64)
        no_rows = PagedLayout(np.zeros(1, np.int64), empty, empty, empty.reshape(0, 1))
        with torch.autocast(self._gpu.device.type, enabled=False):
            for rows in reversed(self._buckets):
                for is_adapted in (True, False) if has_lora else (False,):
                    batch = self._stage(rows, is_adapted, [], no_rows, [])
                    self._graphs[rows, is_adapted] = self._gpu.capture(partial(self._model, batch))

    def _forward(
        self, token_ids: list[int], layout: PagedLayout, segments: list[Segment]
    ) -> Tensor:
        count, counts = len(token_ids), np.diff(layout.query_starts)
        if (
            not self._graphs
            or count > self._buckets[-1]
            or counts.max() > self._rows_each
            or any(segment.weights.max_rank > lora_plan.MAX_FIXED_RANK for segment in segments)
            or overriding_body(segments)
        ):
            return super()._forward(token_ids, layout, segments)
        if count > len(counts):  # A layer writes before it attends, so each row can decode alone.
            tables = layout.block_tables.repeat(counts, axis=0)
            layout = layout._replace(query_starts=np.arange(count + 1), block_tables=tables)
        rows, is_adapted = self._buckets[bisect_left(self._buckets, count)], bool(segments)
        self._stage(rows, is_adapted, token_ids, layout, segments)
        return self._graphs[rows, is_adapted]()[:count]

    def _stage(
        self,
        rows: int,
        is_adapted: bool,
        token_ids: list[int],
        layout: PagedLayout,
        segments: list[Segment],
    ) -> Batch:
        """Copy a step's inputs into the graph's fixed buffers, and return their `Batch`."""
        positions, tokens = send_tables(
            self._gpu,
            [layout.positions, token_ids + [0] * (rows - len(token_ids))],
            [rows],
            Fixed(rows, self._tokens),
        )
        fixed_lora = Fixed(rows, self._lora) if is_adapted else None
        return Batch(
            token_ids=tokens[:rows],
            positions=positions[:rows],
            ops=self._ops,
            kv_caches=self._cache.layers,
            attention_plan=self._ops.plan_attention(layout, Fixed(rows, self._attention)),
            lora_plan=self._ops.plan_lora(segments, fixed_lora),
        )
