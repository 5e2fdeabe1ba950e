"""Paged attention. Keys are [block, G, D, block_size] and values [block, G, block_size, D], so that
both products run along contiguous memory. Block sizes that 16 does not divide are slower.

In an int16 cache, each token's key and value have a bf16 scale for each head. These follow the keys
as two more of their D rows. The error is a quarter of float16's, and no value is out of range.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from vllm_lora_kernels.cpu.jit import kernel, routine
from vllm_lora_kernels.cpu.primitives import (
    CACHE_LINE_BYTES,
    address_of,
    as_bfloat16,
    exp,
    largest,
    pointer,
    split,
    store,
    take_next,
    widen,
)
from vllm_lora_kernels.cpu.target import PANEL_WIDTH, TILE_ROWS
from vllm_lora_kernels.cpu.threads import Partition
from vllm_lora_kernels.cpu.tiles import STRIP, multiply_keys, multiply_values
from vllm_lora_kernels.ops import PagedLayout

# Consecutive tokens that attend together and so read the cache once.
_CHUNK_TOKENS = 8
# Rows of scores are padded to this many, so that their loops have no scalar remainder.
_SCORE_ALIGN = 16
_RUN_BLOCKS = 4  # Blocks that one product takes together, to fill its tile. See `_ahead`.
_LOWEST_SCORE = -60  # Its weight is as good as 0, but times a scale it is not subnormal, and slow.


class AttentionPlan(NamedTuple):
    chunks: np.ndarray  # [chunk, 4]: sequence, first row, number of rows, first position
    slots: np.ndarray
    block_tables: np.ndarray


def plan(layout: PagedLayout) -> AttentionPlan:
    starts = layout.query_starts.tolist()
    chunks = [
        (sequence, row, min(_CHUNK_TOKENS, stop - row), layout.positions[row])
        for sequence, (start, stop) in enumerate(pairwise(starts))
        for row in range(start, stop, _CHUNK_TOKENS)
    ]
    return AttentionPlan(np.array(chunks, dtype=np.int64), layout.slots, layout.block_tables)


@kernel
def write_kv(
    part: Partition,
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    limit: float,
) -> None:
    _, num_heads, block_size, head_size = values.shape
    width, is_scaled = num_heads * head_size, keys.shape[2] > head_size
    limit_bits = np.float32(limit).view(np.int32)
    for row in range(*split(len(qkv), part)):
        block, offset = divmod(slots[row], block_size)
        for head in range(num_heads):
            start = (row + 1) * qkv.shape[1] - 2 * width + head * head_size
            key, value = pointer(qkv, start), pointer(qkv, start + width)
            key_peak, value_peak = _peak_bits(key, head_size), _peak_bits(value, head_size)
            fits, page = max(key_peak, value_peak) <= limit_bits, block * num_heads + head
            column = page * keys.shape[2] * block_size + offset
            key_factor = value_factor = np.float32(1)
            if is_scaled:
                scales = as_bfloat16(pointer(keys, column + head_size * block_size))
                scales[0] = _scale_bits(key_peak) if fits else 0x7FC0  # NaN
                scales[block_size] = _scale_bits(value_peak) if fits else 0
                key_factor /= widen(scales[0])
                value_factor /= widen(scales[block_size])
            for d in range(head_size):
                own = key[d] * key_factor if fits else np.float32(np.nan)
                store(pointer(keys, column + d * block_size), own)
            first = (page * block_size + offset) * head_size
            for d in range(head_size):
                store(
                    pointer(values, first + d), value[d] * value_factor if fits else np.float32(0)
                )


@routine
def _peak_bits(values: Any, count: int) -> np.int32:
    """The largest magnitude as its bits, in whose order NaN is above infinity."""
    peak = np.int32(0)
    for index in range(count):
        peak = max(peak, np.int32(np.float32(values[index]).view(np.int32) & 0x7FFFFFFF))
    return peak


@routine
def _scale_bits(peak_bits: np.int32) -> np.int32:
    """The bits of a bf16 scale that brings a peak within 16 bits, and whose inverse is finite."""
    scale = np.int32(peak_bits).view(np.float32) * np.float32(1 / 32767) + np.float32(1e-37)
    return (np.float32(scale).view(np.int32) >> 16) + 1


@kernel
def attend(
    part: Partition,
    out: np.ndarray,
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    chunks: np.ndarray,
    block_tables: np.ndarray,
    scale: float,
    window: int,
    soft_cap: float,
) -> None:
    """out[T, H * D] = softmax(scale * q kᵀ) v, with fp32 scores. One task is one chunk of tokens
    against one key/value head, with all the query heads that share it. A `soft_cap` of 0 is
    none."""
    _, num_kv_heads, block_size, head_size = values.shape
    group_width = out.shape[1] // num_kv_heads
    group = group_width // head_size
    page, key_page = block_size * head_size, block_size * keys.shape[2]  # One head of one block.
    run = _RUN_BLOCKS if block_size % STRIP == 0 else 1
    stride = block_tables.shape[1] * block_size + _SCORE_ALIGN
    queries = np.empty(_CHUNK_TOKENS * group_width, np.float32)
    mixed = np.empty(_CHUNK_TOKENS * group_width, np.float32)
    scores = np.empty(_CHUNK_TOKENS * group * stride, np.float32)
    scales = np.ones((2, stride), np.float32)  # Of each position's key, and of its value.
    totals = np.empty(_CHUNK_TOKENS * group, np.float32)

    while True:
        task = take_next(part)
        if task >= len(chunks) * num_kv_heads:
            return
        head, chunk = divmod(task, len(chunks))
        sequence, first_row = chunks[chunk, 0], chunks[chunk, 1]
        num_tokens, position = chunks[chunk, 2], chunks[chunk, 3]
        rows, context = num_tokens * group, position + num_tokens
        first_block = max(position + 1 - window, 0) // block_size
        num_blocks = (context + block_size - 1) // block_size

        for token in range(num_tokens):
            source = pointer(qkv, (first_row + token) * qkv.shape[1] + head * group_width)
            target = pointer(queries, token * group_width)
            for index in range(group_width):
                target[index] = source[index] * np.float32(scale)
        table = block_tables[sequence]
        # Runs start at fixed places, so that sums do not depend on how a prompt is chunked.
        starts = range(first_block - first_block % run, num_blocks, run)
        passes = -(-rows // TILE_ROWS)
        for start in starts:
            block, stop = max(start, first_block), min(start + run, num_blocks)
            cache, following = (keys, stop) if stop < num_blocks else (values, first_block)
            pages = pointer(table, block), num_kv_heads * key_page
            multiply_keys(
                (pointer(scores, block * block_size), stride),
                (pointer(queries, 0), head_size),
                (pointer(keys, head * key_page), block_size, *pages),
                (rows, (stop - block) * block_size, head_size),
                False,
                _ahead(cache, head, table, following, passes * (stop - block)),
            )
        for block in range(first_block, num_blocks if key_page > page else 0):
            own = as_bfloat16(pointer(keys, (table[block] * num_kv_heads + head) * key_page + page))
            for kind in range(2):
                target = pointer(scales, kind * stride + block * block_size)
                for index in range(block_size):
                    target[index] = widen(own[kind * block_size + index])
        for row in range(rows):
            stop = position + row // group + 1
            visible, computed = (max(stop - window, 0), stop), (first_block * block_size, context)
            totals[row] = _exponentiate(scores, row * stride, scales, visible, computed, soft_cap)
        for start in starts:
            block, stop = max(start, first_block), min(start + run, num_blocks)
            ahead = _ahead(values, head, table, stop, passes * (stop - block))
            if stop == num_blocks:  # The keys of the task that this thread is likely to get next.
                next_head, next_chunk = divmod(task + part[1], len(chunks))
                next_table = block_tables[chunks[next_chunk, 0]]
                ahead = _ahead(keys, next_head, next_table, 0, passes * (stop - block))
            tall_pages = pointer(table, block), num_kv_heads * page, block_size
            multiply_values(
                (pointer(mixed, 0), head_size),
                (pointer(scores, block * block_size), stride),
                (pointer(values, head * page), head_size, *tall_pages),
                (rows, head_size, min(stop * block_size, context) - block * block_size),
                block > first_block,
                ahead,
            )
        for row in range(rows):
            token, member = divmod(row, group)
            source = pointer(mixed, row * head_size)
            start = (first_row + token) * out.shape[1] + head * group_width + member * head_size
            target, inverse = pointer(out, start), np.float32(1) / totals[row]
            for d in range(head_size):
                target[d] = source[d] * inverse


@routine
def _ahead(
    cache: np.ndarray, head: int, table: np.ndarray, first: int, blocks_passed: int
) -> tuple[int, ...]:
    """The prefetch streams for one head of the four blocks from `first` on, paced for
    `blocks_passed` passes of a tile over a block."""
    origin, last = address_of(pointer(cache, 0)) + head * cache.strides[1], len(table) - 1
    pace = min(cache.itemsize * PANEL_WIDTH // blocks_passed + 1, CACHE_LINE_BYTES)
    a = origin + table[min(first, last)] * cache.strides[0]
    b = origin + table[min(first + 1, last)] * cache.strides[0]
    c = origin + table[min(first + 2, last)] * cache.strides[0]
    d = origin + table[min(first + 3, last)] * cache.strides[0]
    return a, pace, b, pace, c, pace, d, pace


@routine
def _exponentiate(
    rows: np.ndarray,
    offset: int,
    scales: np.ndarray,
    visible: tuple[int, int],
    computed: tuple[int, int],
    soft_cap: float,
) -> np.float32:
    """Turn the `visible` range of the row at `offset` into softmax numerators times the values'
    scales, and the rest of its `computed` range into zeros. Returns the denominator."""
    start, count = visible[0], visible[1] - visible[0]
    for index in range(computed[0], start):
        rows[offset + index] = 0
    scores = pointer(rows, offset + start)
    padded = -(-count // _SCORE_ALIGN) * _SCORE_ALIGN
    key_scales, value_scales = pointer(scales, start), pointer(scales, scales.shape[1] + start)
    for index in range(padded):
        scores[index] *= key_scales[index]
    for index in range(count, padded):
        scores[index] = scores[0]
    if soft_cap:
        cap, rate = np.float32(soft_cap), np.float32(2 / soft_cap)
        for index in range(padded):
            power = exp(scores[index] * rate)  # tanh u = 1 - 2 / (1 + e²ᵘ)
            scores[index] = cap - (cap + cap) / (np.float32(1) + power)
    highest = largest(scores, padded)
    for index in range(padded):
        gap = scores[index] - highest
        scores[index] = exp(np.float32(_LOWEST_SCORE) if gap < _LOWEST_SCORE else gap)
    for index in range(count, max(padded, computed[1] - start)):
        scores[index] = 0
    total = np.float32(0)
    for index in range(padded):
        total += scores[index]
        scores[index] *= value_scales[index]
    return total
