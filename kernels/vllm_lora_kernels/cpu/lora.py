"""Segmented LoRA: every adapter of a step in one call, read in place at its own rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_lora_kernels.cpu.jit import as_array, kernel, routine
from vllm_lora_kernels.cpu.primitives import pointer, pointer_to, prefetch
from vllm_lora_kernels.cpu.target import TILE_ROWS
from vllm_lora_kernels.cpu.threads import Part
from vllm_lora_kernels.cpu.tiles import multiply, multiply_transposed
from vllm_lora_kernels.ops import Segment

EARLY_ROWS = 8  # Up to this many, a task takes longer to read than to compute.
_CHUNK_ROWS = 24  # Shrunk together.
_READ_ROWS = 4  # Reading a module's factors costs as much as applying them to this many rows.
# A task applies one module of one adapter to some rows. SCALE is an index into `scales`.
ROW, ROWS, COLUMN, COLUMNS, ADDRESS, BYTES, RANK, SCALE = range(8)


class LoraGroup(NamedTuple):
    """The segments whose adapters have one element type."""

    spans: np.ndarray  # [segment, 2]: first row, number of rows
    factors: np.ndarray  # [module, segment, 3]: the address of A, the rank, an element's bytes
    scales: np.ndarray  # [module, segment]
    sample: np.ndarray  # Any of the buffers: its type selects the compiled kernel.


def plan(segments: Sequence[Segment]) -> list[LoraGroup]:
    """The result holds raw addresses: it is valid while the segments' weights are alive."""
    dtypes = sorted({segment.weights.data.dtype for segment in segments}, key=str)
    return [_group([s for s in segments if s.weights.data.dtype == dtype]) for dtype in dtypes]


def no_segments(carrier: np.dtype) -> LoraGroup:
    spans, factors = np.empty((0, 2), np.int64), np.empty((0, 0, 3), np.int64)
    return LoraGroup(spans, factors, np.empty((0, 0), np.float32), np.empty(0, carrier))


def _group(segments: list[Segment]) -> LoraGroup:
    adapters = [segment.weights for segment in segments]
    sample = as_array(adapters[0].data)
    factors = np.full((len(adapters[0].ranks), len(adapters), 3), sample.itemsize)
    scales = np.empty(factors.shape[:2], np.float32)
    for index, (_, _, adapter, scale) in enumerate(segments):
        factors[:, index, 0] = adapter.offsets * sample.itemsize + adapter.data.data_ptr()
        factors[:, index, 1] = adapter.ranks
        scales[:, index] = adapter.scales * np.float32(scale)
    spans = np.array([(segment.start, segment.stop - segment.start) for segment in segments])
    return LoraGroup(spans, factors, scales, sample)


@routine
def own_tasks(
    part: Part,
    in_features: int,
    first_module: int,
    bounds: np.ndarray,
    spans: np.ndarray,
    factors: np.ndarray,
    most_rows: int,
) -> np.ndarray:
    """This part's equal share of the work, as a row of fields for each task. Shares follow the
    rows, so that a thread mostly gets those that it has in its own cache."""
    num_slices = len(bounds) - 1
    ends = np.empty(len(spans), np.int64)
    total = 0
    for segment in range(len(spans)):
        for piece in range(num_slices):
            length = in_features + bounds[piece + 1] - bounds[piece]
            rank = factors[first_module + piece, segment, 1]
            total += rank * length * (spans[segment, 1] + _READ_ROWS)
        ends[segment] = total
    low, high = total * part[0] // part[1], total * (part[0] + 1) // part[1]
    tasks, count, start = np.empty((len(spans) * num_slices, 8), np.int64), 0, 0
    for segment in range(len(spans)):
        cost, rows = ends[segment] - start, spans[segment, 1]
        for piece in range(num_slices if cost and low < ends[segment] and high > start else 0):
            # Slices round differently, so that threads can share even a single row.
            rounding = cost * (2 * piece + 1) // (2 * num_slices)
            top = (max(low - start, 0) * rows + rounding) // cost
            bottom = (min(high - start, cost) * rows + rounding) // cost
            module = first_module + piece
            length = in_features + bounds[piece + 1] - bounds[piece]
            num_bytes = factors[module, segment, 1] * length * factors[module, segment, 2]
            if num_bytes and 0 < bottom - top <= most_rows:
                task = tasks[count]
                task[ROW], task[ROWS] = spans[segment, 0] + top, bottom - top
                task[COLUMN], task[COLUMNS] = bounds[piece], length - in_features
                task[ADDRESS], task[BYTES] = factors[module, segment, 0], num_bytes
                task[RANK], task[SCALE] = factors[module, segment, 1], module * len(spans) + segment
                count += 1
        start = ends[segment]
    return tasks[:count]


@routine
def run_task(
    task: np.ndarray,
    out: np.ndarray,
    x: np.ndarray,
    scales: np.ndarray,
    sample: np.ndarray,
    add: bool,
) -> None:
    """out (+)= scale * (x @ Aᵀ) @ Bᵀ, in the task's rows and columns."""
    in_features, width = x.shape[1], out.shape[1]
    rank, a, columns, last_row = task[RANK], task[ADDRESS], task[COLUMNS], task[ROW] + task[ROWS]
    b, scale = a + rank * in_features * sample.itemsize, pointer(scales, task[SCALE])[0]
    shrunk = np.empty(min(task[ROWS], _CHUNK_ROWS) * rank, np.float32)
    for row in range(task[ROW], last_row, _CHUNK_ROWS):
        num_rows = min(_CHUNK_ROWS, last_row - row)
        multiply_transposed(
            (pointer(shrunk, 0), rank),
            (pointer(x, row * in_features), in_features),
            (pointer_to(a, sample), in_features),
            (num_rows, rank, in_features),
        )
        for index in range(num_rows * rank):
            shrunk[index] *= scale
        for top in range(0, num_rows, TILE_ROWS):  # So that `out` is passed along its rows.
            multiply(
                (pointer(out, (row + top) * width + task[COLUMN]), width),
                (pointer(shrunk, top * rank), rank),
                (pointer_to(b, sample), columns),
                (min(TILE_ROWS, num_rows - top), columns, rank),
                add,
                (),
            )


@kernel
def add_lora(
    part: Part,
    y: np.ndarray,
    x: np.ndarray,
    deltas: np.ndarray,
    early_rows: int,
    first_module: int,
    bounds: np.ndarray,
    spans: np.ndarray,
    factors: np.ndarray,
    scales: np.ndarray,
    sample: np.ndarray,
) -> None:
    """Add every task to y[T, out]. Those of up to `early_rows` rows are in `deltas` already, from
    a `linear` in as many parts. Either way gives the same bits."""
    tasks = own_tasks(part, x.shape[1], first_module, bounds, spans, factors, len(x))
    for index in range(len(tasks)):
        task = tasks[index]
        if task[ROWS] > early_rows:
            prefetch(task[ADDRESS], task[BYTES])
            run_task(task, y, x, scales, sample, np.bool_(True))
            continue
        for row in range(task[ROW], task[ROW] + task[ROWS]):
            start = row * y.shape[1] + task[COLUMN]
            sums, terms = pointer(y, start), pointer(deltas, start)
            for column in range(task[COLUMNS]):
                sums[column] += terms[column]
