"""Segmented LoRA: every adapter of a step in one call, read in place at its own rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_lora_kernels.cpu.jit import as_array, kernel
from vllm_lora_kernels.cpu.primitives import pointer, pointer_to, prefetch, take_next
from vllm_lora_kernels.cpu.threads import Part
from vllm_lora_kernels.cpu.tiles import multiply, multiply_transposed
from vllm_lora_kernels.ops import Segment

# Long segments are cut up, so that one adapter's prompt still occupies every thread.
_CHUNK_ROWS = 24


class LoraGroup(NamedTuple):
    """The segments whose adapters have one element type."""

    chunks: np.ndarray  # [chunk, 3]: segment, first row, number of rows
    extents: np.ndarray  # [module, segment, 2]: the address of A, and the bytes of a column of it
    ranks: np.ndarray  # [module, segment]
    scales: np.ndarray  # [module, segment]
    sample: np.ndarray  # Any of the buffers: its type selects the compiled kernel.


def plan(segments: Sequence[Segment]) -> list[LoraGroup]:
    """The result holds raw addresses: it is valid while the segments' weights are alive."""
    dtypes = sorted({segment.weights.data.dtype for segment in segments}, key=str)
    return [_group([s for s in segments if s.weights.data.dtype == dtype]) for dtype in dtypes]


def _group(segments: list[Segment]) -> LoraGroup:
    chunks = [
        (index, row, min(_CHUNK_ROWS, segment.stop - row))
        for index, segment in enumerate(segments)
        for row in range(segment.start, segment.stop, _CHUNK_ROWS)
    ]
    adapters = [segment.weights for segment in segments]
    sample = as_array(adapters[0].data)
    ranks = np.stack([adapter.ranks for adapter in adapters], axis=1)
    offsets = np.stack([adapter.offsets for adapter in adapters], axis=1)
    scales = np.stack([adapter.scales for adapter in adapters], axis=1)
    addresses = offsets * sample.itemsize + [adapter.data.data_ptr() for adapter in adapters]
    return LoraGroup(
        chunks=np.array(chunks, dtype=np.int64).reshape(-1, 3),
        extents=np.stack([addresses, ranks * sample.itemsize], axis=2),
        ranks=ranks,
        scales=scales * np.array([segment.scale for segment in segments], dtype=np.float32),
        sample=sample,
    )


@kernel
def add_lora(
    part: Part,
    y: np.ndarray,
    x: np.ndarray,
    first_module: int,
    bounds: np.ndarray,
    chunks: np.ndarray,
    extents: np.ndarray,
    ranks: np.ndarray,
    scales: np.ndarray,
    sample: np.ndarray,
) -> None:
    """y[T, out] += scale * (x[T, in] @ Aᵀ) @ Bᵀ. One task is one chunk of one slice; rows
    outside every chunk are not touched."""
    in_features, y_width, num_slices = x.shape[1], y.shape[1], len(bounds) - 1
    highest_rank = 0
    for module in range(first_module, first_module + num_slices):
        for segment in range(ranks.shape[1]):
            highest_rank = max(highest_rank, ranks[module, segment])
    shrunk = np.empty(_CHUNK_ROWS * highest_rank, np.float32)
    while True:
        task = take_next(part)
        if task >= len(chunks) * num_slices:
            return
        chunk, piece = divmod(task, num_slices)
        segment, row, num_rows = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        module = first_module + piece
        rank, a = ranks[module, segment], extents[module, segment, 0]
        if rank == 0:
            continue
        out_features = bounds[piece + 1] - bounds[piece]
        b = a + rank * in_features * sample.itemsize
        prefetch(a, rank * (in_features + out_features) * sample.itemsize)
        multiply_transposed(
            (pointer(shrunk, 0), rank),
            (pointer(x, row * in_features), in_features),
            (pointer_to(a, sample), in_features),
            (num_rows, rank, in_features),
        )
        scale = scales[module, segment]
        for index in range(num_rows * rank):
            shrunk[index] *= scale
        multiply(
            (pointer(y, row * y_width + bounds[piece]), y_width),
            (pointer(shrunk, 0), rank),
            (pointer_to(b, sample), out_features),
            (num_rows, out_features, rank),
            True,
            (b, 0),
        )
