"""The base model's matrix products, on weights packed into panels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_lora_kernels.cpu import integers
from vllm_lora_kernels.cpu.integers import BLOCK_WORDS, add_outliers
from vllm_lora_kernels.cpu.jit import as_array, kernel, routine
from vllm_lora_kernels.cpu.lora import ADDRESS, BYTES, own_tasks, run_task
from vllm_lora_kernels.cpu.primitives import CACHE_LINE_BYTES, address_of, pointer, prefetch, split
from vllm_lora_kernels.cpu.target import PANEL_WIDTH, TARGET, TILE_ROWS
from vllm_lora_kernels.cpu.threads import Partition
from vllm_lora_kernels.cpu.tiles import INTEGER_PREFETCHES, multiply_panel, multiply_transposed
from vllm_lora_kernels.memory import Arena

# A block of activations and two panels share a second-level cache. Tuned on AMD Zen 5 (1 MB).
_ROW_BLOCK = 96
_DEPTH_BLOCK = 12 * BLOCK_WORDS
_LEAD_BYTES = 4096  # About what arrives from memory in the time that a request takes.
_UNPACKED_BLOCK = 32  # Rows of an unpacked matrix that all activations pass while they are cached.
_UNPACKED_LEAD = 8  # How many of its rows ahead it is fetched.


class PackedWeight(NamedTuple):
    """An [out, in] matrix as [panel, depth, PANEL_WIDTH], which a product reads front to back.
    Its depth is the inputs or, if it has `gains`, the words that `integers` makes of them."""

    panels: np.ndarray
    out_features: int
    # The next weight's address, its number of panels and the bytes in each, for a thread to fetch
    # its first panel of that one with its last of this.
    following: np.ndarray
    by_row: Tensor | None = None  # The panels as [panel, half of it, column of the half, in].
    gains: np.ndarray | None = None


def pack(weight: Tensor, arena: Arena) -> PackedWeight:
    out_features, in_features = weight.shape
    if padding := -out_features % PANEL_WIDTH:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    panels = arena.empty((len(weight) // PANEL_WIDTH, in_features, PANEL_WIDTH), weight.dtype)
    if weight.dtype == torch.bfloat16:  # Interleaved for `Emitter.load_pairs`.
        by_row = panels.unflatten(2, (-1, 2)).permute(0, 3, 2, 1)
    else:
        by_row = panels.unflatten(2, (2, -1)).permute(0, 2, 3, 1)
    by_row.copy_(weight.reshape(by_row.shape))
    return PackedWeight(as_array(panels), out_features, np.zeros(3, np.int64), by_row)


def pack_integers(weight: Tensor, arena: Arena, num_threads: int) -> PackedWeight:
    (out_features, in_features), values = weight.shape, as_array(weight.contiguous())
    shape = -(-out_features // PANEL_WIDTH), integers.num_words(in_features), PANEL_WIDTH
    panels, gains = arena.empty(shape, torch.int32).numpy(), np.empty(in_features, np.float32)
    integers.measure_gains(num_threads, gains, values)
    integers.round_weights(num_threads, panels, values, gains)
    return PackedWeight(panels, out_features, np.zeros(3, np.int64), gains=gains)


def gather_rows(weight: PackedWeight, rows: Tensor) -> Tensor:
    if weight.gains is not None:
        panel, column = np.divmod(rows.numpy(), PANEL_WIDTH)
        return torch.from_numpy(
            integers.restore_rows(weight.panels[panel, :, column], weight.gains)
        )
    assert weight.by_row is not None
    half = PANEL_WIDTH // 2
    return weight.by_row[rows // PANEL_WIDTH, rows // half % 2, rows % half].float().contiguous()


@kernel
def linear(
    part: Partition,
    y: np.ndarray,
    x: np.ndarray,
    inputs: np.ndarray,  # `x` as the panels take it.
    panels: np.ndarray,
    following: np.ndarray,
    bias: np.ndarray,
    deltas: np.ndarray,
    first_module: int,
    bounds: np.ndarray,
    spans: np.ndarray,
    factors: np.ndarray,
    scales: np.ndarray,
) -> None:
    """y[T, out] = x[T, in] @ Wᵀ + bias, which may be empty. Each thread takes an equal run of rows,
    counted through the row blocks and, within a block, through the panels.

    A short segment's LoRA task would only wait for memory, which is idle while this product
    computes. So each tile fetches a share of the tasks' factors, and a task whose own have arrived
    runs, into `deltas`."""
    first, last = split(len(x) * len(panels), part)
    (num_rows, pitch), width, full_depth = inputs.shape, y.shape[1], panels.shape[1]
    is_rounded = pitch > full_depth
    max_pace = CACHE_LINE_BYTES * (INTEGER_PREFETCHES if is_rounded else 1)
    overhang = np.empty((_ROW_BLOCK, PANEL_WIDTH), np.float32)  # For a last panel that is padded.
    tasks = own_tasks(part, x.shape[1], first_module, bounds, spans, factors, np.bool_(True))
    task = fetched = bytes_left = 0
    work_left = (last - first) * full_depth
    for index in range(len(tasks)):
        bytes_left += tasks[index, BYTES] * 17 // 16  # So that the last has time to arrive.
    for block in range(0, num_rows, _ROW_BLOCK):
        height = min(_ROW_BLOCK, num_rows - block)
        for k in range(0, full_depth, _DEPTH_BLOCK):
            depth = min(_DEPTH_BLOCK, full_depth - k)
            for panel in range(len(panels)):
                offset, column = block * len(panels) + panel * height, panel * PANEL_WIDTH
                top = block + max(first - offset, 0)
                count = block + min(last - offset, height) - top
                if count <= 0:
                    continue
                is_padded = column + PANEL_WIDTH > width
                sums, start = (overhang, 0) if is_padded else (y, top * width + column)
                stride, num_tiles = sums.shape[1], -(-count // TILE_ROWS)
                weights = pointer(panels, (panel * full_depth + k) * PANEL_WIDTH)
                ahead, step = _weights_ahead(address_of(weights), panels, num_tiles)
                if work_left == count * depth and num_tiles > 1 and following[0]:
                    ahead = following[0] + following[1] * part[0] // part[1] * following[2]
                    step = min(following[2] // (depth * num_tiles) + 1, max_pace)
                for tile in range(num_tiles):
                    row, stop = count * tile // num_tiles, count * (tile + 1) // num_tiles
                    for index in range(row, stop):
                        prefetch(address_of(pointer(sums, start + index * stride)), 4 * PANEL_WIDTH)
                    also, pace = ahead + CACHE_LINE_BYTES, step
                    if num_tiles > 1 and task < len(tasks):
                        also = tasks[task, ADDRESS] + fetched
                        share = bytes_left * (stop - row) * depth // work_left
                        pace = min(_next_fetch(tasks, task, fetched, share) // depth + 1, max_pace)
                        fetched, bytes_left = fetched + pace * depth, bytes_left - pace * depth
                    multiply_panel(
                        (pointer(sums, start + row * stride), stride),
                        (pointer(inputs, (top + row) * pitch + k), pitch),
                        (weights, np.int64(PANEL_WIDTH)),
                        (stop - row, PANEL_WIDTH, depth),
                        k > 0,
                        (ahead, step, also, pace),
                    )
                    ahead, work_left = ahead + step * depth, work_left - (stop - row) * depth
                    for index in range(row, stop if is_rounded else row):
                        if inputs[top + index, full_depth]:
                            own = pointer(sums, start + index * stride)
                            add_outliers(own, inputs[top + index], panels[panel], k, k + depth)
                    while task < len(tasks) and fetched >= tasks[task, BYTES]:
                        run_task(tasks[task], deltas, x, scales, np.int64(0))
                        fetched = fetched - tasks[task, BYTES] if _adjoins(tasks, task) else 0
                        task += 1
                if k + depth == full_depth and (is_padded or len(bias)):
                    _finish(y, top, count, column, (pointer(sums, start), stride), bias)
    for index in range(task, len(tasks)):
        prefetch(tasks[index, ADDRESS], tasks[index, BYTES])
        run_task(tasks[index], deltas, x, scales, np.int64(0))


@routine
def _adjoins(tasks: np.ndarray, task: int) -> bool:
    """Whether the next task's factors start where this one's end, as one adapter's do."""
    end = tasks[task, ADDRESS] + tasks[task, BYTES]
    return task + 1 < len(tasks) and tasks[task + 1, ADDRESS] == end


@routine
def _next_fetch(tasks: np.ndarray, task: int, fetched: int, share: int) -> int:
    """The bytes that a tile fetches: about its share, in one piece, and leaving no small rest."""
    left = tasks[task, BYTES] - fetched
    while _adjoins(tasks, task):
        task += 1
        left += tasks[task, BYTES]
    return left // max(round(left / max(share, 1)), 1)


@routine
def _weights_ahead(address: int, panels: np.ndarray, num_tiles: int) -> tuple[int, int]:
    """Where a panel's tiles start to prefetch, and how many bytes for each row they pass."""
    if num_tiles == 1:  # Bound by memory: stay a little ahead in this panel.
        return address + _LEAD_BYTES, panels.strides[1]
    return address + panels.strides[0], -(-panels.strides[1] // num_tiles)  # The next panel.


@routine
def _finish(
    y: np.ndarray, top: int, count: int, column: int, sums: tuple[Any, int], bias: np.ndarray
) -> None:
    """Store one panel's sums in y, with any bias."""
    for row in range(count):
        for index in range(min(PANEL_WIDTH, y.shape[1] - column)):
            value = sums[0][row * sums[1] + index]
            y[top + row, column + index] = value + bias[column + index] if len(bias) else value


@kernel
def linear_unpacked(part: Partition, y: np.ndarray, x: np.ndarray, matrix: np.ndarray) -> None:
    """y[T, out] = x[T, in] @ matrix[out, in]ᵀ. Each thread takes an equal run of outputs."""
    (first, last), in_features = split(len(matrix), part), x.shape[1]
    pace = 4 * TARGET.lanes * matrix.itemsize if len(x) == 1 else 0  # One row waits for memory.
    for start in range(first, last, _UNPACKED_BLOCK):
        rows = pointer(matrix, start * in_features)
        multiply_transposed(
            (pointer(y, start), y.shape[1]),
            (pointer(x, 0), in_features),
            (rows, in_features),
            (len(x), min(_UNPACKED_BLOCK, last - start), in_features),
            (address_of(rows) + _UNPACKED_LEAD * matrix.strides[0], pace),
        )
