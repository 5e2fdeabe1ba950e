"""Segmented LoRA in two launches: shrink computes x Aᵀ, and expand adds its product with Bᵀ to y.

Each program loops over tasks whose number it reads from the plan, so a launch does not depend on
the adapters present. Each value is written by one task, with no atomics: results repeat exactly.
"""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_lora_kernels.cuda.common import add_product, options
from vllm_lora_kernels.cuda.lora_plan import LoraPlan
from vllm_lora_kernels.cuda.pool import AdapterPool
from vllm_lora_kernels.ops import Slices

# A task is a short chain of dependent loads, so a processor must hold several programs to keep
# memory busy. Four of four warps fit if a thread has this many registers.
_PROGRAMS_PER_PROCESSOR, _MAX_REGISTERS = 4, 128
# Fewer slices are padded to this many, so that one compiled kernel serves every projection.
_USUAL_SLICES = 3
# Triton would compile again whenever one of these became 1 or a multiple of 16.
_VARYING = ["slot_size", "page_bits", "first_module", "max_splits", "num_slices", "num_rows"]


def allocate_partials(x: Tensor, slices: Slices, plan: LoraPlan) -> Tensor:
    """Allocate the shrink's partial sums, [split, slice, row, rank]."""
    max_splits = min(plan.max_splits, -(-x.shape[1] // plan.tiles.depth))
    shape = max_splits, len(slices.bounds) - 1, len(x), plan.max_rank
    return torch.empty(shape, dtype=torch.float32, device=x.device)


def shrink(
    partials: Tensor, x: Tensor, slices: Slices, plan: LoraPlan, pool: AdapterPool, processors: int
) -> None:
    max_tasks = plan.max_parts * partials.shape[0] * partials.shape[1]
    _shrink[(min(max_tasks, _PROGRAMS_PER_PROCESSOR * processors),)](
        partials,
        x,
        plan.counts,
        plan.parts,
        *_pool_arguments(pool),
        slices.first_module,
        *partials.shape,
        x.shape[1],
        ROWS=plan.tiles.rows,
        RANKS=plan.tiles.ranks,
        DEPTH=plan.tiles.depth,
        ALIGN=pool.shape.align,
        **options(4, 3),
    )


def expand(
    y: Tensor,
    partials: Tensor,
    in_features: int,
    slices: Slices,
    plan: LoraPlan,
    pool: AdapterPool,
    processors: int,
) -> None:
    widths = [right - left for left, right in pairwise(slices.bounds.tolist())]
    num_tiles = sum(-(-width // plan.tiles.columns) for width in widths)
    _expand[(min(plan.max_chunks * num_tiles, _PROGRAMS_PER_PROCESSOR * processors),)](
        y,
        partials,
        plan.counts,
        plan.chunks,
        *_pool_arguments(pool),
        slices.first_module,
        *partials.shape,
        in_features,
        y.shape[1],
        (*widths, *[0] * (_USUAL_SLICES - len(widths))),
        num_tiles,
        ROWS=plan.tiles.rows,
        RANKS=plan.tiles.ranks,
        COLUMNS=plan.tiles.columns,
        MAX_SPLITS=plan.tiles.max_splits,
        ALIGN=pool.shape.align,
        maxnreg=_MAX_REGISTERS,
        **options(plan.tiles.expand_warps),
    )


def _pool_arguments(pool: AdapterPool) -> tuple[Tensor, Tensor, int, int, int]:
    page_bits = pool.shape.page_size.bit_length() - 1
    return pool.pages, pool.slots, pool.shape.slot_size, page_bits, pool.shape.page_stride


@triton.jit
def _aligned(value: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Mark `value` as a multiple of ALIGN, so that the compiler uses wide loads. Unlike a hint, a
    false claim changes results under the interpreter too."""
    return value // ALIGN * ALIGN


@triton.jit
def _locate(
    slot: tl.tensor,
    module: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    page_bits: tl.tensor,
    page_stride: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Where rows that start `offsets` values into a module lie in the pool, in 64 bits."""
    offsets += tl.load(module + 1)
    index = offsets >> page_bits
    page = tl.load(slot + tl.load(module) + index, mask, other=0)
    return _aligned(page.to(tl.int64) * page_stride + offsets - (index << page_bits), ALIGN)


@triton.jit(do_not_specialize=_VARYING)
def _shrink(
    partials: tl.tensor,
    x: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    slot_size: tl.tensor,
    page_bits: tl.tensor,
    page_stride: tl.tensor,
    first_module: tl.tensor,
    max_splits: tl.tensor,
    num_slices: tl.tensor,
    num_rows: tl.tensor,
    max_rank: tl.tensor,
    in_features: tl.tensor,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Compute x Aᵀ for all adapters and fused slices. A task is one tile of ranks, for one chunk,
    one slice and one split of the inputs, and writes its own fp32 partial sum."""
    splits = tl.minimum(tl.load(counts + 2), max_splits)
    num_tasks = tl.load(counts + 1) * num_slices * splits
    span = (in_features + splits * DEPTH - 1) // (splits * DEPTH) * DEPTH
    for task in range(tl.program_id(0), num_tasks, tl.num_programs(0)):
        split = task % splits
        index = task // splits % num_slices
        part = parts + task // (splits * num_slices) * 4
        slot = slots + tl.load(part + 2).to(tl.int64) * slot_size
        module = slot + (first_module + index) * 4
        first_rank = _aligned(tl.load(part + 3), RANKS)
        rank = tl.load(module + 2)
        if first_rank < rank:
            rows = (tl.load(part) + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            has_row = (tl.arange(0, ROWS) < tl.load(part + 1))[:, None]
            ranks = first_rank + tl.arange(0, RANKS)
            has_rank = ranks < rank
            offsets = ranks.to(tl.int64) * in_features
            a_rows = pages + _locate(slot, module, offsets, has_rank, page_bits, page_stride, ALIGN)
            x_rows = x + rows * in_features
            total = tl.zeros((ROWS, RANKS), tl.float32)
            for start in range(split * span, tl.minimum(split * span + span, in_features), DEPTH):
                inputs = start + tl.arange(0, DEPTH)
                has_input = inputs < in_features
                x_tile = tl.load(x_rows + inputs[None, :], has_row & has_input[None, :], other=0.0)
                a_mask = has_input[:, None] & has_rank[None, :]
                a_tile = tl.load(a_rows[None, :] + inputs[:, None], a_mask, other=0.0)
                total = add_product(total, x_tile, a_tile)
            lines = (split * num_slices + index) * num_rows + rows
            tl.store(partials + lines * max_rank + ranks[None, :], total, has_row)


@triton.jit(do_not_specialize=[*_VARYING, "num_tiles"])
def _expand(
    y: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
    chunks: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    slot_size: tl.tensor,
    page_bits: tl.tensor,
    page_stride: tl.tensor,
    first_module: tl.tensor,
    max_splits: tl.tensor,
    num_slices: tl.tensor,
    num_rows: tl.tensor,
    max_rank: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    widths: tl.tuple,
    num_tiles: tl.tensor,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Add scale (x Aᵀ) Bᵀ to y. A task is one tile of a slice's columns, for one chunk. It adds the
    splits in a fixed order, and loops to the module's own rank."""
    splits = tl.minimum(tl.load(counts + 2), max_splits)
    split_size = num_slices.to(tl.int64) * num_rows * max_rank
    for task in range(tl.program_id(0), tl.load(counts) * num_tiles, tl.num_programs(0)):
        chunk = chunks + task // num_tiles * 4
        index, left, width, tile = _find_slice(task % num_tiles, widths, COLUMNS)
        slot = slots + tl.load(chunk + 2).to(tl.int64) * slot_size
        module = slot + (first_module + index) * 4
        rank = tl.load(module + 2)
        if rank > 0:
            rows = (tl.load(chunk) + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            count = tl.load(chunk + 1)
            has_row = (tl.arange(0, ROWS) < count)[:, None]
            columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
            has_column = columns < _aligned(width, ALIGN)
            outputs = y + _aligned(rows * out_features + left, ALIGN) + columns
            base = tl.load(outputs, has_row & has_column)  # Early, to overlap the other loads.
            lines = partials + (index * num_rows + rows) * max_rank
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first_rank in range(0, rank, RANKS):
                ranks = first_rank + tl.arange(0, RANKS)
                has_rank = ranks < rank
                offsets = rank.to(tl.int64) * in_features + ranks.to(tl.int64) * width
                b_rows = _locate(slot, module, offsets, has_rank, page_bits, page_stride, ALIGN)
                b_mask = has_rank[:, None] & has_column
                b_tile = tl.load(pages + b_rows[:, None] + columns, b_mask, other=0.0)
                firsts = lines + ranks[None, :]
                shrunk = tl.load(firsts, has_row, other=0.0)
                for split in tl.static_range(1, MAX_SPLITS):
                    is_there = (tl.arange(0, ROWS) < tl.where(split < splits, count, 0))[:, None]
                    shrunk += tl.load(firsts + split * split_size, is_there, other=0.0)
                if b_tile.dtype == base.dtype:
                    total = add_product(total, shrunk.to(b_tile.dtype), b_tile)
                else:
                    total = add_product(total, shrunk, b_tile)
            scale = tl.load(chunk + 3).to(tl.float32, bitcast=True)
            scale *= tl.load(module + 3).to(tl.float32, bitcast=True)
            tl.store(outputs, base.to(tl.float32) + scale * total, has_row & has_column)


@triton.jit
def _find_slice(tile: tl.tensor, widths: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    """The index, first column and width of the slice that holds `tile`, and its place there."""
    index = tile * 0
    left = tile * 0
    width = left + widths[0]
    for following in tl.static_range(1, len(widths)):
        num_tiles = (width + COLUMNS - 1) // COLUMNS
        is_past = tile >= num_tiles
        index = tl.where(is_past, following, index)
        tile = tl.where(is_past, tile - num_tiles, tile)
        left = tl.where(is_past, left + width, left)
        width = tl.where(is_past, widths[following], width)
    return index, left, width, tile
