"""Cut each adapter's rows into chunks, and those into the tasks that the SGMV kernels read from
device memory. Base rows are in no chunk. With few tasks, the shrink's inputs get more splits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_lora_kernels.cuda.gpu import Gpu
from vllm_lora_kernels.cuda.tables import Fixed, buffer_size, send_tables
from vllm_lora_kernels.ops import Segment

MAX_FIXED_RANK = 512  # What a fixed plan has room for.


class Tiles(NamedTuple):
    rows: int  # Of a chunk.
    ranks: int
    depth: int  # Inputs in one step of the shrink.
    columns: int  # Outputs of one expand task.
    max_splits: int  # Of the inputs, among shrink tasks.
    expand_warps: int


# Tile sizes, here and in attention, come from the compiler's reports on registers and shared
# memory, not from timings.
_FEW_ROWS = Tiles(rows=16, ranks=16, depth=128, columns=256, max_splits=8, expand_warps=4)
_MANY_ROWS = Tiles(rows=64, ranks=16, depth=128, columns=128, max_splits=4, expand_warps=8)
_HIGH_RANKS = Tiles(rows=64, ranks=64, depth=64, columns=64, max_splits=2, expand_warps=8)
_FP32 = Tiles(rows=16, ranks=16, depth=32, columns=128, max_splits=8, expand_warps=8)
# Segments that average more rows than this fill the larger tiles.
FEW_ROWS = 32
# Ranks above this take the wide tile, which reads the activations a quarter as often.
LOW_RANK = 32
_SHRINK_TASKS_PER_PROCESSOR = 4


class LoraPlan(NamedTuple):
    counts: Tensor  # Of chunks, parts and splits.
    chunks: Tensor  # [chunk, 4]: first row, number of rows, slot, the bits of the fp32 scale
    parts: Tensor  # [part, 4]: a chunk's first three, and the first of `tiles.ranks` ranks
    tiles: Tiles
    # Bounds on what `counts` holds, and on the ranks.
    max_chunks: int
    max_parts: int
    max_splits: int
    max_rank: int
    adapted: int  # Bit m is clear if no adapter can have module m.
    is_fixed: bool


def fixed_buffer_size(rows: int) -> int:
    return buffer_size(3, 4 * rows, 4 * rows * MAX_FIXED_RANK // _FEW_ROWS.ranks)


def plan(
    gpu: Gpu, segments: Sequence[Segment], has_tensor_cores: bool, fixed: Fixed | None
) -> LoraPlan:
    max_rank = max((segment.weights.max_rank for segment in segments), default=0)
    num_rows = sum(segment.stop - segment.start for segment in segments)
    if not has_tensor_cores:
        tiles = _FP32
    elif fixed or num_rows <= FEW_ROWS * len(segments):
        tiles = _FEW_ROWS
    else:
        tiles = _MANY_ROWS if max_rank <= LOW_RANK else _HIGH_RANKS

    chunks: list[int] = []
    parts: list[int] = []
    adapted = 0
    scales = np.array([segment.scale for segment in segments], np.float32).view(np.int32).tolist()
    for (start, stop, adapter, _), scale in zip(segments, scales, strict=True):
        adapted |= adapter.adapted
        for row in range(start, stop, tiles.rows):
            chunk = row, min(tiles.rows, stop - row), adapter.slot
            chunks += (*chunk, scale)
            for rank in range(0, adapter.max_rank, tiles.ranks):
                parts += (*chunk, rank)
    max_chunks, max_parts = len(chunks) // 4, len(parts) // 4
    wanted = _SHRINK_TASKS_PER_PROCESSOR * gpu.num_processors
    splits = min(tiles.max_splits, -(-wanted // max(max_parts, 1)))
    counts = [max_chunks, max_parts, splits]
    if fixed:
        assert max_rank <= MAX_FIXED_RANK
        max_chunks, max_parts = fixed.rows, fixed.rows * MAX_FIXED_RANK // tiles.ranks
        splits, max_rank, adapted = tiles.max_splits, MAX_FIXED_RANK, -1
    on_device = send_tables(gpu, [counts, chunks, parts], [3, 4 * max_chunks], fixed)
    return LoraPlan(
        counts=on_device[0],
        chunks=on_device[1],
        parts=on_device[2],
        tiles=tiles,
        max_chunks=max_chunks,
        max_parts=max_parts,
        max_splits=splits,
        max_rank=-(-max_rank // tiles.ranks) * tiles.ranks,
        adapted=adapted,
        is_fixed=fixed is not None,
    )
