"""Segmented LoRA: every adapter of a step in one call, read in place at its own rank."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vllm_lora_kernels.cpu.jit import as_array, kernel, routine
from vllm_lora_kernels.cpu.primitives import pointer, pointer_to, prefetch, split
from vllm_lora_kernels.cpu.target import TILE_ROWS
from vllm_lora_kernels.cpu.threads import Partition, describe, run_partitions
from vllm_lora_kernels.cpu.tiles import multiply, multiply_transposed
from vllm_lora_kernels.ops import Segment

_SHORT_ROWS = 8  # A segment of up to this many takes longer to read than to compute.
_CHUNK_ROWS = 24  # Shrunk together.
_READ_ROWS = 4  # Reading a module's factors costs as much as applying them to this many rows.
# A task applies one module of one adapter to some rows. Its first fields are the module's: where A
# starts, the entry of `_apply` for its type, and the size of that type. SCALE indexes `scales`.
ADDRESS, RANK, ENTRY, ITEMSIZE, BYTES, SCALE, ROW, ROWS, COLUMN, COLUMNS = range(10)
_MODULE_FIELDS, _TASK_FIELDS = BYTES, COLUMNS + 1


@dataclass(frozen=True)
class LoraPlan:
    """Iterating gives the arrays that kernels take."""

    spans: np.ndarray  # [segment, 2]: first row, number of rows
    factors: np.ndarray  # [module, segment, field]
    scales: np.ndarray  # [module, segment]
    has_short_segments: bool
    has_long_segments: bool

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.spans, self.factors, self.scales))


def plan(segments: Sequence[Segment]) -> LoraPlan:
    """Tabulate the segments' factors by raw address: valid while their weights are alive."""
    adapters = [segment.weights for segment in segments]
    spans = np.array([(s.start, s.stop - s.start) for s in segments], np.int64).reshape(-1, 2)
    shape = len(adapters[0].ranks) if adapters else 0, len(adapters)
    factors, scales = np.empty((*shape, _MODULE_FIELDS), np.int64), np.empty(shape, np.float32)
    if adapters:
        sizes = np.array([adapter.data.itemsize for adapter in adapters])
        offsets = np.array([adapter.offsets for adapter in adapters]).T * sizes
        factors[..., ADDRESS] = offsets + [adapter.data.data_ptr() for adapter in adapters]
        factors[..., RANK] = np.array([adapter.ranks for adapter in adapters]).T
        factors[..., ENTRY] = [_entry(adapter.data.dtype) for adapter in adapters]
        factors[..., ITEMSIZE] = sizes
        strengths = np.array([segment.scale for segment in segments], np.float32)
        scales[:] = np.array([adapter.scales for adapter in adapters]).T * strengths
    is_short = {segment.stop - segment.start <= _SHORT_ROWS for segment in segments}
    return LoraPlan(spans, factors, scales, True in is_short, False in is_short)


@functools.cache
def _entry(dtype: torch.dtype) -> int:
    """The entry of `_apply` for factors of `dtype`, so that callers compile once for all types."""
    matrix, sample = np.empty((1, 1), np.float32), torch.empty(1, dtype=dtype, device="cpu")
    return _apply(0, np.empty(1, np.int64), matrix, matrix, matrix, 0, as_array(sample))


@routine
def own_tasks(
    part: Partition,
    in_features: int,
    first_module: int,
    bounds: np.ndarray,
    spans: np.ndarray,
    factors: np.ndarray,
    is_short: np.bool_,
) -> np.ndarray:
    """This partition's tasks from the short segments or the long ones, a row of fields each.
    Partitions are of equal cost and follow the rows, so that a thread mostly gets those in its own
    cache. Base rows are in no task."""
    num_slices = len(bounds) - 1
    ends = np.empty(len(spans), np.int64)
    total = 0
    for segment in range(len(spans)):
        for piece in range(num_slices if (spans[segment, 1] <= _SHORT_ROWS) == is_short else 0):
            length = in_features + bounds[piece + 1] - bounds[piece]
            rank = factors[first_module + piece, segment, RANK]
            total += rank * length * (spans[segment, 1] + _READ_ROWS)
        ends[segment] = total
    low, high = total * part[0] // part[1], total * (part[0] + 1) // part[1]
    tasks, count, start = np.empty((len(spans) * num_slices, _TASK_FIELDS), np.int64), 0, 0
    for segment in range(len(spans)):
        cost, rows = ends[segment] - start, spans[segment, 1]
        for piece in range(num_slices if cost and low < ends[segment] and high > start else 0):
            # Slices round differently, so that threads can share even a single row.
            rounding = cost * (2 * piece + 1) // (2 * num_slices)
            top = (max(low - start, 0) * rows + rounding) // cost
            bottom = (min(high - start, cost) * rows + rounding) // cost
            module = first_module + piece
            if factors[module, segment, RANK] and bottom > top:
                task = tasks[count]
                for field in range(_MODULE_FIELDS):
                    task[field] = factors[module, segment, field]
                task[ROW], task[ROWS] = spans[segment, 0] + top, bottom - top
                task[COLUMN], task[COLUMNS] = bounds[piece], bounds[piece + 1] - bounds[piece]
                task[BYTES] = task[RANK] * (in_features + task[COLUMNS]) * task[ITEMSIZE]
                task[SCALE] = module * len(spans) + segment
                count += 1
        start = ends[segment]
    return tasks[:count]


@routine
def run_task(
    task: np.ndarray, out: np.ndarray, x: np.ndarray, scales: np.ndarray, adds: int
) -> None:
    """out (+)= scale * (x @ Aᵀ) @ Bᵀ, in the task's rows and columns."""
    run_partitions(0, 1, task[ENTRY], describe((task, out, x, scales, adds, task)))


@kernel
def _apply(
    _: Partition,
    task: np.ndarray,
    out: np.ndarray,
    x: np.ndarray,
    scales: np.ndarray,
    adds: int,
    sample: np.ndarray,  # Never read: its type is that of the factors.
) -> None:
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
            (),
        )
        for index in range(num_rows * rank):
            shrunk[index] *= scale
        for top in range(0, num_rows, TILE_ROWS):  # So that `out` is passed along its rows.
            multiply(
                (pointer(out, (row + top) * width + task[COLUMN]), width),
                (pointer(shrunk, top * rank), rank),
                (pointer_to(b, sample), columns),
                (min(TILE_ROWS, num_rows - top), columns, rank),
                adds != 0,
                (),
            )


@kernel
def add_long_segments(
    part: Partition,
    y: np.ndarray,
    x: np.ndarray,
    first_module: int,
    bounds: np.ndarray,
    spans: np.ndarray,
    factors: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Add the long segments' terms to y[T, out]. A row gets the same bits as in a short one."""
    tasks = own_tasks(part, x.shape[1], first_module, bounds, spans, factors, np.bool_(False))
    for index in range(len(tasks)):
        prefetch(tasks[index, ADDRESS], tasks[index, BYTES])
        run_task(tasks[index], y, x, scales, np.int64(1))


@kernel
def add_deltas(
    part: Partition,
    y: np.ndarray,
    deltas: np.ndarray,
    first_module: int,
    bounds: np.ndarray,
    spans: np.ndarray,
    factors: np.ndarray,
    _: np.ndarray,
) -> None:
    """Add to y[T, out] the short segments' terms, which `linear` has left in `deltas`."""
    first, last = split(len(y), part)
    for segment in range(len(spans)):
        top, count = spans[segment, 0], spans[segment, 1]
        for row in range(max(top, first), min(top + count, last) if count <= _SHORT_ROWS else 0):
            for piece in range(len(bounds) - 1):
                if factors[first_module + piece, segment, RANK]:
                    start = row * y.shape[1] + bounds[piece]
                    sums, terms = pointer(y, start), pointer(deltas, start)
                    for column in range(bounds[piece + 1] - bounds[piece]):
                        sums[column] += terms[column]
