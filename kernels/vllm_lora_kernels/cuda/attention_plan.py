"""Cut a step's sequences into the tiles that the attention kernels read from device memory."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_lora_kernels.cuda.gpu import Gpu
from vllm_lora_kernels.cuda.tables import Fixed, buffer_size, padded, send_tables
from vllm_lora_kernels.ops import PagedLayout

# A tile is: first row, number of rows, first position, where its block table starts, and which
# of how many pieces of the context it covers. One with no rows is padding.
TILE_FIELDS = 6
PREFILL_TILE_ROWS = 128
MAX_PIECES = 64
_MIN_PIECE_TOKENS = 128


class AttentionPlan(NamedTuple):
    slots: Tensor  # [T]; -1 for padding
    prefills: Tensor  # Tiles of up to PREFILL_TILE_ROWS rows, in one piece.
    decodes: Tensor  # Tiles of one row, with a row's pieces side by side.
    merges: Tensor  # [row that has several pieces, 3]: the row, its first tile, how many
    block_tables: Tensor
    num_prefills: int
    num_decodes: int
    num_merges: int


def fixed_buffer_size(gpu: Gpu, rows: int, most_blocks: int) -> int:
    num_decodes, num_merges = _most_decodes_and_merges(gpu, rows)
    return buffer_size(rows, TILE_FIELDS * num_decodes, 3 * num_merges, rows * most_blocks)


def plan(gpu: Gpu, layout: PagedLayout, fixed: Fixed | None) -> AttentionPlan:
    starts, counts = layout.query_starts[:-1], np.diff(layout.query_starts)
    table_starts = np.arange(len(starts)) * layout.block_tables.shape[1]

    def tiles(owners: np.ndarray, rows: np.ndarray, *rest: np.ndarray | int) -> np.ndarray:
        table = np.empty((len(rows), TILE_FIELDS), np.int32)
        table[:, 0], table[:, 2], table[:, 3] = rows, layout.positions[rows], table_starts[owners]
        table[:, 1], table[:, 4], table[:, 5] = rest
        return table

    owners, index = _enumerate(np.where(counts > 1, -(-counts // PREFILL_TILE_ROWS), 0))
    skipped = index * PREFILL_TILE_ROWS
    sizes = np.minimum(counts[owners] - skipped, PREFILL_TILE_ROWS)
    prefills = tiles(owners, starts[owners] + skipped, sizes, 0, 1)
    prefills = prefills[np.argsort(-prefills[:, 2])]  # The longest start first.

    # Pieces are of about one length, so a long context among short ones is no straggler.
    contexts = np.where(counts == 1, layout.positions[starts] + 1, 0)
    piece_tokens = max(_MIN_PIECE_TOKENS, -(-int(contexts.sum()) // _spare_tiles(gpu)))
    pieces = np.where(counts == 1, (contexts // piece_tokens).clip(1, MAX_PIECES), 0)
    owners, index = _enumerate(pieces)
    decodes = tiles(owners, starts[owners], 1, index, pieces[owners])
    merges = np.stack([starts, np.cumsum(pieces) - pieces, pieces], axis=1)[pieces > 1]

    slots = layout.slots
    if fixed:
        assert not len(prefills)
        num_decodes, num_merges = _most_decodes_and_merges(gpu, fixed.rows)
        slots = padded(slots, fixed.rows, -1)
        decodes, merges = padded(decodes, num_decodes), padded(merges, num_merges)
    on_device = send_tables(gpu, [slots, prefills, decodes, merges, layout.block_tables], fixed)
    return AttentionPlan._make([*on_device, len(prefills), len(decodes), len(merges)])


def _enumerate(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (s, i) with i below counts[s], as two arrays."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _spare_tiles(gpu: Gpu) -> int:
    """Pieces to share among a step's contexts. Each is a program for every key/value head."""
    return max(gpu.num_processors // 2, 2)


def _most_decodes_and_merges(gpu: Gpu, rows: int) -> tuple[int, int]:
    spare = _spare_tiles(gpu)
    return rows - 1 + spare, min(rows, spare // 2)
