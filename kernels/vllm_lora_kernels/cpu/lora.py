"""Segmented LoRA: every adapter of a step in one call, read in place at its own rank."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_lora_kernels.cpu.jit import as_array, kernel, routine
from vllm_lora_kernels.cpu.primitives import pointer, pointer_to, prefetch
from vllm_lora_kernels.cpu.target import TILE_ROWS
from vllm_lora_kernels.cpu.threads import Partition, describe, run_partitions
from vllm_lora_kernels.cpu.tiles import multiply, multiply_transposed
from vllm_lora_kernels.ops import Segment

EARLY_ROWS = 8  # Up to this many, a task takes longer to read than to compute.
_CHUNK_ROWS = 24  # Shrunk together.
_READ_ROWS = 4  # Reading a module's factors costs as much as applying them to this many rows.
# A task applies one module of one adapter to some rows. Its first fields are the module's: where A
# starts, the entry of `_apply` for its type, and the size of that type. SCALE indexes `scales`.
ADDRESS, RANK, ENTRY, ITEMSIZE, BYTES, SCALE, ROW, ROWS, COLUMN, COLUMNS = range(10)
_MODULE_FIELDS, _TASK_FIELDS = BYTES, COLUMNS + 1


class LoraPlan(NamedTuple):
    spans: np.ndarray  # [segment, 2]: first row, number of rows
    factors: np.ndarray  # [module, segment, field]
    scales: np.ndarray  # [module, segment]


def plan(segments: Sequence[Segment]) -> LoraPlan:
    """Tabulate the segments' factors by raw address: valid while their weights are alive."""
    shape = len(segments[0].weights.ranks) if segments else 0, len(segments)
    spans, scales = np.empty((len(segments), 2), np.int64), np.empty(shape, np.float32)
    factors = np.empty((*shape, _MODULE_FIELDS), np.int64)
    for index, (start, stop, adapter, scale) in enumerate(segments):
        own, dtype = factors[:, index], adapter.data.dtype
        own[:, ADDRESS] = adapter.offsets * dtype.itemsize + adapter.data.data_ptr()
        own[:, RANK], own[:, ENTRY], own[:, ITEMSIZE] = adapter.ranks, _entry(dtype), dtype.itemsize
        spans[index], scales[:, index] = (start, stop - start), adapter.scales * np.float32(scale)
    return LoraPlan(spans, factors, scales)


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
    max_rows: int,
) -> np.ndarray:
    """This partition's tasks, a row of fields each. Partitions are of equal cost and follow the
    rows, so that a thread mostly gets those in its own cache. Base rows are in no task."""
    num_slices = len(bounds) - 1
    ends = np.empty(len(spans), np.int64)
    total = 0
    for segment in range(len(spans)):
        for piece in range(num_slices):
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
            if factors[module, segment, RANK] and 0 < bottom - top <= max_rows:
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
def add_lora(
    part: Partition,
    y: np.ndarray,
    x: np.ndarray,
    deltas: np.ndarray,
    first_module: int,
    bounds: np.ndarray,
    spans: np.ndarray,
    factors: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Add every task to y[T, out]. Those of up to `EARLY_ROWS` rows are in `deltas` already, from a
    `linear` in as many partitions; a prompt's run here. Either way gives the same bits."""
    tasks = own_tasks(part, x.shape[1], first_module, bounds, spans, factors, len(x))
    for index in range(len(tasks)):
        task = tasks[index]
        if task[ROWS] > EARLY_ROWS:
            prefetch(task[ADDRESS], task[BYTES])
            run_task(task, y, x, scales, np.int64(1))
            continue
        for row in range(task[ROW], task[ROW] + task[ROWS]):
            start = row * y.shape[1] + task[COLUMN]
            sums, terms = pointer(y, start), pointer(deltas, start)
            for column in range(task[COLUMNS]):
                sums[column] += terms[column]
