"""Paged attention. Keys are [block, G, D, block_size] and values [block, G, block_size, D],
so that both products run along contiguous memory."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vllm_lora_kernels.cpu.jit import kernel, routine
from vllm_lora_kernels.cpu.primitives import (
    address_of,
    exp,
    largest,
    narrow,
    pointer,
    prefetch,
    share,
    take_next,
)
from vllm_lora_kernels.cpu.threads import Part
from vllm_lora_kernels.cpu.tiles import multiply
from vllm_lora_kernels.ops import PagedLayout

# Consecutive tokens that attend together and so read the cache once.
_CHUNK_TOKENS = 8
# Rows of scores are padded to this many, so that their loops have no scalar remainder.
_SCORE_ALIGN = 16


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
    part: Part,
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    limit: float,
) -> None:
    _, num_heads, block_size, head_size = values.shape
    width = num_heads * head_size
    for row in range(*share(len(qkv), part)):
        block, offset = divmod(slots[row], block_size)
        for head in range(num_heads):
            start = (row + 1) * qkv.shape[1] - 2 * width + head * head_size
            key, value, fits = pointer(qkv, start), pointer(qkv, start + width), True
            for d in range(head_size):
                fits &= (abs(key[d]) <= np.float32(limit)) & (abs(value[d]) <= np.float32(limit))
            for d in range(head_size):
                keys[block, head, d, offset] = narrow(key[d] if fits else np.float32(np.nan), keys)
            for d in range(head_size):
                values[block, head, offset, d] = narrow(value[d] if fits else np.float32(0), values)


@kernel
def attend(
    part: Part,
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
    page = block_size * head_size  # One head of one block.
    stride = block_tables.shape[1] * block_size + _SCORE_ALIGN
    queries = np.empty(_CHUNK_TOKENS * group_width, np.float32)
    mixed = np.empty(_CHUNK_TOKENS * group_width, np.float32)
    scores = np.empty(_CHUNK_TOKENS * group * stride, np.float32)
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
        for block in range(first_block, num_blocks):
            start = (block_tables[sequence, block] * num_kv_heads + head) * page
            following = block_tables[sequence, min(block + 1, num_blocks - 1)] * num_kv_heads + head
            prefetch(address_of(pointer(keys, following * page)), page * keys.itemsize)
            multiply(
                (pointer(scores, block * block_size), stride),
                (pointer(queries, 0), head_size),
                (pointer(keys, start), block_size),
                (rows, block_size, head_size),
                False,
                (address_of(pointer(values, start)), block_size * values.itemsize),
            )
        for row in range(rows):
            stop = position + row // group + 1
            visible, computed = (max(stop - window, 0), stop), (first_block * block_size, context)
            totals[row] = _exponentiate(scores, row * stride, visible, computed, soft_cap)
        for block in range(first_block, num_blocks):
            start = (block_tables[sequence, block] * num_kv_heads + head) * page
            multiply(
                (pointer(mixed, 0), head_size),
                (pointer(scores, block * block_size), stride),
                (pointer(values, start), head_size),
                (rows, head_size, min(block_size, context - block * block_size)),
                block > first_block,
                (address_of(pointer(values, start)), 0),
            )
        for row in range(rows):
            token, member = divmod(row, group)
            source = pointer(mixed, row * head_size)
            start = (first_row + token) * out.shape[1] + head * group_width + member * head_size
            target, inverse = pointer(out, start), np.float32(1) / totals[row]
            for d in range(head_size):
                target[d] = source[d] * inverse


@routine
def _exponentiate(
    rows: np.ndarray,
    offset: int,
    visible: tuple[int, int],
    computed: tuple[int, int],
    soft_cap: float,
) -> np.float32:
    """Turn the `visible` range of the row at `offset` into softmax numerators, and the rest of
    its `computed` range into zeros. Returns the denominator."""
    start, count = visible[0], visible[1] - visible[0]
    for index in range(computed[0], start):
        rows[offset + index] = 0
    scores = pointer(rows, offset + start)
    padded = -(-count // _SCORE_ALIGN) * _SCORE_ALIGN
    for index in range(count, padded):
        scores[index] = scores[0]
    if soft_cap:
        cap, rate = np.float32(soft_cap), np.float32(2 / soft_cap)
        for index in range(padded):
            power = exp(scores[index] * rate)  # tanh u = 1 - 2 / (1 + e²ᵘ)
            scores[index] = cap - (cap + cap) / (np.float32(1) + power)
    highest = largest(scores, padded)
    for index in range(padded):
        scores[index] = exp(scores[index] - highest)
    for index in range(count, max(padded, computed[1] - start)):
        scores[index] = 0
    total = np.float32(0)
    for index in range(padded):
        total += scores[index]
    return total
