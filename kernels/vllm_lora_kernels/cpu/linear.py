"""The base model's matrix products, on weights packed into panels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_lora_kernels.cpu.jit import as_array, kernel, routine
from vllm_lora_kernels.cpu.lora import ADDRESS, BYTES, EARLY_ROWS, own_tasks, run_task
from vllm_lora_kernels.cpu.primitives import CACHE_LINE_BYTES, address_of, pointer, prefetch, split
from vllm_lora_kernels.cpu.target import PANEL_WIDTH, TILE_ROWS
from vllm_lora_kernels.cpu.threads import Partition
from vllm_lora_kernels.cpu.tiles import multiply_panel, multiply_transposed
from vllm_lora_kernels.memory import Arena

# A block of activations and two panels share a second-level cache. Tuned on AMD Zen 5 (1 MB).
_ROW_BLOCK = 96
_DEPTH_BLOCK = 768
_LEAD_BYTES = 4096  # About what arrives from memory in the time that a request takes.
_UNPACKED_BLOCK = 32  # Rows of an unpacked matrix that all activations pass while they are cached.


class PackedWeight(NamedTuple):
    """An [out, in] matrix as [panel, in, PANEL_WIDTH], which a product reads front to back."""

    panels: np.ndarray
    by_row: Tensor  # The same memory as [panel, half of the panel, column of the half, in].
    out_features: int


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
    return PackedWeight(as_array(panels), by_row, out_features)


def gather_rows(weight: PackedWeight, rows: Tensor) -> Tensor:
    half = PANEL_WIDTH // 2
    return weight.by_row[rows // PANEL_WIDTH, rows // half % 2, rows % half].float().contiguous()


@kernel
def linear(
    part: Partition,
    y: np.ndarray,
    x: np.ndarray,
    panels: np.ndarray,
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

    A LoRA task of up to `EARLY_ROWS` rows would only wait for memory, which is idle while this
    product computes. So each tile fetches a part of a task's factors, and once they have arrived
    the task runs, into `deltas`."""
    first, last = split(len(x) * len(panels), part)
    (num_rows, in_features), width = x.shape, y.shape[1]
    overhang = np.empty((_ROW_BLOCK, PANEL_WIDTH), np.float32)  # For a last panel that is padded.
    tasks = own_tasks(part, in_features, first_module, bounds, spans, factors, EARLY_ROWS)
    task = fetched = 0
    for block in range(0, num_rows, _ROW_BLOCK):
        height = min(_ROW_BLOCK, num_rows - block)
        for k in range(0, in_features, _DEPTH_BLOCK):
            depth = min(_DEPTH_BLOCK, in_features - k)
            for panel in range(len(panels)):
                offset, column = block * len(panels) + panel * height, panel * PANEL_WIDTH
                top = block + max(first - offset, 0)
                count = block + min(last - offset, height) - top
                if count <= 0:
                    continue
                is_padded = column + PANEL_WIDTH > width
                sums, start = (overhang, 0) if is_padded else (y, top * width + column)
                stride, num_tiles = sums.shape[1], -(-count // TILE_ROWS)
                weights = pointer(panels, (panel * in_features + k) * PANEL_WIDTH)
                ahead, step = _weights_ahead(address_of(weights), panels, num_tiles)
                for tile in range(num_tiles):
                    row, stop = count * tile // num_tiles, count * (tile + 1) // num_tiles
                    for index in range(row, stop):
                        prefetch(address_of(pointer(sums, start + index * stride)), 4 * PANEL_WIDTH)
                    also, pace = ahead, step
                    if num_tiles > 1 and task < len(tasks):
                        also = tasks[task, ADDRESS] + fetched
                        pace = min((tasks[task, BYTES] - fetched) // depth + 1, CACHE_LINE_BYTES)
                        fetched += pace * depth
                    multiply_panel(
                        (pointer(sums, start + row * stride), stride),
                        (pointer(x, (top + row) * in_features + k), in_features),
                        (weights, np.int64(PANEL_WIDTH)),
                        (stop - row, PANEL_WIDTH, depth),
                        k > 0,
                        (ahead, step, also, pace),
                    )
                    ahead += step * depth
                    if task < len(tasks) and fetched >= tasks[task, BYTES]:
                        run_task(tasks[task], deltas, x, scales, np.int64(0))
                        task, fetched = task + 1, 0
                if k + depth == in_features and (is_padded or len(bias)):
                    _finish(y, top, count, column, (pointer(sums, start), stride), bias)
    for index in range(task, len(tasks)):
        prefetch(tasks[index, ADDRESS], tasks[index, BYTES])
        run_task(tasks[index], deltas, x, scales, np.int64(0))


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
    for start in range(first, last, _UNPACKED_BLOCK):
        multiply_transposed(
            (pointer(y, start), y.shape[1]),
            (pointer(x, 0), in_features),
            (pointer(matrix, start * in_features), in_features),
            (len(x), min(_UNPACKED_BLOCK, last - start), in_features),
        )
