"""Cut a step's sequences into the tiles that the attention kernels read from device memory."""

from itertools import chain
from typing import NamedTuple

from torch import Tensor

from vllm_lora_kernels.cuda.gpu import Gpu
from vllm_lora_kernels.cuda.tables import Fixed, buffer_size, send_tables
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


def fixed_buffer_size(gpu: Gpu, rows: int, max_blocks: int) -> int:
    return buffer_size(*_fixed_sizes(gpu, rows), rows * max_blocks)


def plan(gpu: Gpu, layout: PagedLayout, fixed: Fixed | None) -> AttentionPlan:
    # Plain Python: the GPU idles meanwhile, and at these sizes NumPy's calls cost more.
    starts, width = layout.query_starts.tolist(), layout.block_tables.shape[1]
    positions = layout.positions[layout.query_starts[:-1]].tolist()
    prefills, decoding = [], []
    for sequence, position in enumerate(positions):
        start, stop, table = starts[sequence], starts[sequence + 1], sequence * width
        if stop - start == 1:
            decoding.append((start, position, table))
            continue
        for row in range(start, stop, PREFILL_TILE_ROWS):
            count = min(stop - row, PREFILL_TILE_ROWS)
            prefills.append((row, count, position + row - start, table, 0, 1))
    prefills.sort(key=lambda tile: -tile[2])  # The longest start first.

    # Pieces are of about one length, so a long context among short ones is no straggler.
    total = sum(position + 1 for _, position, _ in decoding)
    piece_tokens = max(_MIN_PIECE_TOKENS, -(-total // _spare_tiles(gpu)))
    decodes: list[int] = []
    merges: list[int] = []
    for row, position, table in decoding:
        pieces = min((position + 1) // piece_tokens, MAX_PIECES) or 1
        if pieces > 1:
            merges += row, len(decodes) // TILE_FIELDS, pieces
        for piece in range(pieces):
            decodes += row, 1, position, table, piece, pieces

    slots = layout.slots.tolist() + [-1] * (fixed.rows - len(layout.slots) if fixed else 0)
    tables = [slots, list(chain(*prefills)), decodes, merges]
    sizes = _fixed_sizes(gpu, fixed.rows) if fixed else [len(table) for table in tables]
    on_device = send_tables(gpu, [*tables, layout.block_tables.ravel()], sizes, fixed)
    return AttentionPlan._make([*on_device, len(prefills), sizes[2] // TILE_FIELDS, sizes[3] // 3])


def _spare_tiles(gpu: Gpu) -> int:
    """How many pieces a step's contexts are cut into. Each is a program for every KV head."""
    return max(gpu.num_processors // 2, 2)


def _fixed_sizes(gpu: Gpu, rows: int) -> list[int]:
    """The largest sizes of `slots`, `prefills`, `decodes` and `merges` in a decode step."""
    spare = _spare_tiles(gpu)
    return [rows, 0, TILE_FIELDS * (rows - 1 + spare), 3 * min(rows, spare // 2)]
