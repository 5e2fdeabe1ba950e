"""The base model's matrix products, on weights packed into panels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_lora_kernels.cpu.jit import as_array, kernel
from vllm_lora_kernels.cpu.primitives import CACHE_LINE_BYTES, address_of, pointer, share
from vllm_lora_kernels.cpu.target import PANEL_WIDTH, TILE_ROWS
from vllm_lora_kernels.cpu.threads import Part
from vllm_lora_kernels.cpu.tiles import multiply_panel, multiply_transposed

# A block of activations and two panels share a second-level cache. Tuned on AMD Zen 5 (1 MB).
_ROW_BLOCK = 96
_DEPTH_BLOCK = 768
_LEAD_BYTES = 4096
_UNPACKED_BLOCK = 32  # Rows of an unpacked matrix that all activations pass while they are cached.


class PackedWeight(NamedTuple):
    """An [out, in] matrix as [panel, in, PANEL_WIDTH], which a product reads front to back."""

    panels: np.ndarray
    by_row: Tensor  # The same memory as [panel, half of the panel, column of the half, in].
    out_features: int


def pack(weight: Tensor) -> PackedWeight:
    out_features, in_features = weight.shape
    if padding := -out_features % PANEL_WIDTH:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    panels = weight.new_empty(len(weight) // PANEL_WIDTH, in_features, PANEL_WIDTH)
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
    part: Part,
    y: np.ndarray,
    x: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    first_module: int,
    bounds: np.ndarray,
    extents: np.ndarray,
) -> None:
    """y[T, out] = x[T, in] @ Wᵀ + bias, if that is not empty. Each thread takes an equal run of
    rows, counted through the row blocks and, within a block, through the panels.

    While arithmetic is the limit, memory is idle. So the product fetches the LoRA factors that
    will be added to it: the `extents` of its modules, as `LoraGroup` has them."""
    first, last = share(len(x) * len(panels), part)
    num_rows, in_features = x.shape
    num_panels, width = len(panels), y.shape[1]
    row_bytes = PANEL_WIDTH * panels.itemsize
    overhang = np.empty(_ROW_BLOCK * PANEL_WIDTH, np.float32)  # For a last panel that is padded.
    factor, last_factor = share(extents.shape[1] * (len(bounds) - 1), part)
    address = remaining = 0
    for block in range(0, num_rows, _ROW_BLOCK):
        height = min(_ROW_BLOCK, num_rows - block)
        for k in range(0, in_features, _DEPTH_BLOCK):
            depth = min(_DEPTH_BLOCK, in_features - k)
            for panel in range(num_panels):
                offset, column = block * num_panels + panel * height, panel * PANEL_WIDTH
                top, bottom = max(first - offset, 0), min(last - offset, height)
                if top >= bottom:
                    continue
                columns = min(PANEL_WIDTH, width - column)
                weights = pointer(panels, (panel * in_features + k) * PANEL_WIDTH)
                passes = (bottom - top + TILE_ROWS - 1) // TILE_ROWS
                for index in range(passes):
                    row = top + (bottom - top) * index // passes
                    rows = top + (bottom - top) * (index + 1) // passes - row
                    if passes == 1:  # Bound by memory: stay a little ahead in this panel.
                        near = address_of(weights) + _LEAD_BYTES
                        ahead = near, row_bytes, near + CACHE_LINE_BYTES, row_bytes
                    else:  # Fetch a part of the next panel, and of the factors.
                        while remaining <= 0 and factor < last_factor:
                            segment, piece = divmod(factor, len(bounds) - 1)
                            address = extents[first_module + piece, segment, 0]
                            length = in_features + bounds[piece + 1] - bounds[piece]
                            remaining = extents[first_module + piece, segment, 1] * length
                            factor += 1
                        step = -(-row_bytes // passes)
                        following = address_of(weights) + in_features * row_bytes
                        stride = min(-(-max(remaining, 0) // depth), CACHE_LINE_BYTES)
                        ahead = following + index * depth * step, step, address, stride
                        address, remaining = address + stride * depth, remaining - stride * depth
                        if not ahead[2]:
                            ahead = ahead[0], step, following, 0
                    target = pointer(y, (block + row) * width + column), width
                    if columns < PANEL_WIDTH:
                        target = pointer(overhang, row * PANEL_WIDTH), np.int64(PANEL_WIDTH)
                    multiply_panel(
                        target,
                        (pointer(x, (block + row) * in_features + k), in_features),
                        (weights, np.int64(PANEL_WIDTH)),
                        (rows, PANEL_WIDTH, depth),
                        k > 0,
                        ahead,
                    )
                if k + depth == in_features and (len(bias) or columns < PANEL_WIDTH):
                    for row in range(top, bottom):
                        out = pointer(y, (block + row) * width + column)
                        sums = pointer(overhang, row * PANEL_WIDTH) if columns < PANEL_WIDTH else out
                        for index in range(columns):
                            out[index] = sums[index] + (bias[column + index] if len(bias) else np.float32(0))


@kernel
def linear_unpacked(part: Part, y: np.ndarray, x: np.ndarray, matrix: np.ndarray) -> None:
    """y[T, out] = x[T, in] @ matrix[out, in]ᵀ. Each thread takes an equal run of outputs."""
    (first, last), in_features = share(len(matrix), part), x.shape[1]
    for start in range(first, last, _UNPACKED_BLOCK):
        multiply_transposed(
            (pointer(y, start), y.shape[1]),
            (pointer(x, 0), in_features),
            (pointer(matrix, start * in_features), in_features),
            (len(x), min(_UNPACKED_BLOCK, last - start), in_features),
        )
