"""Paged attention with an online softmax in fp32. Keys and values are [block, G, block_size, D].

One kernel serves prefill and decode, with heads padded in registers to a power of two. The rows of
its products are (token, query head) pairs that share a key/value head, so grouped heads read the
cache once. A decoding row's context may be cut into pieces, which a second kernel merges.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_lora_kernels.cuda.attention_plan import (
    MAX_PIECES,
    PREFILL_TILE_ROWS,
    TILE_FIELDS,
    AttentionPlan,
)
from vllm_lora_kernels.cuda.common import add_product, options, uses_tensor_cores
from vllm_lora_kernels.ops import KVCache


def attend(
    qkv: Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    scale: float,
    window: int,
    soft_cap: float | None,
) -> Tensor:
    _, kv_heads, block_size, head_size = cache.keys.shape
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    dims = max(16, 1 << (head_size - 1).bit_length())
    out = qkv.new_empty(len(qkv), heads * head_size)
    # For each piece and head: the weighted sum of values; the highest score and the total weight.
    sums = qkv.new_empty(plan.num_decodes or 1, heads, dims, dtype=torch.float32)
    stats = qkv.new_empty(plan.num_decodes or 1, heads, 2, dtype=torch.float32)
    kinds = (plan.prefills, plan.num_prefills, False), (plan.decodes, plan.num_decodes, True)
    for tiles, count, is_decode in kinds:
        if count:
            has_tensor_cores = uses_tensor_cores(qkv.dtype, cache.keys.dtype)
            pairs, keys, warps, stages = _launch_shape(is_decode, dims, has_tensor_cores)
            parts = -(-(1 if is_decode else PREFILL_TILE_ROWS) * (heads // kv_heads) // pairs)
            _attend[(count * parts * kv_heads,)](
                out,
                sums,
                stats,
                qkv,
                *cache,
                tiles,
                plan.block_tables,
                scale * math.log2(math.e),
                window,
                soft_cap * math.log2(math.e) if soft_cap else None,
                HEADS=heads,
                KV_HEADS=kv_heads,
                HEAD_SIZE=head_size,
                BLOCK_SIZE=block_size,
                FIELDS=TILE_FIELDS,
                PARTS=parts,
                PAIRS=pairs,
                KEYS=keys,
                DIMS=dims,
                IN_PIECES=is_decode,
                **options(warps, stages),
            )
    if plan.num_merges:
        _merge[(plan.num_merges, heads)](
            out, sums, stats, plan.merges, heads, head_size, dims, MAX_PIECES, **options(8)
        )
    return out


def _launch_shape(is_decode: bool, dims: int, has_tensor_cores: bool) -> tuple[int, int, int, int]:
    """Choose the pairs and keys in a product, warps and pipeline stages. The block table's look-up
    takes half the stages, so keys and values need five to load while the last are multiplied."""
    if not has_tensor_cores:
        return 16, 32 if dims <= 128 else 16, 8, 1
    if is_decode:
        return 16, 64 if dims <= 128 else 32, 4, 5
    return (128, 64, 8, 5) if dims <= 128 else (64, 32, 8, 3)  # Five overfill a consumer card.


@triton.jit(do_not_specialize=["window"])
def _attend(
    out: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    scale_log2: tl.tensor,
    window: tl.tensor,
    cap_log2: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    FIELDS: tl.constexpr,
    PARTS: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    IN_PIECES: tl.constexpr,
) -> None:
    """Attend for one of the PARTS runs of pairs in a tile, and one key/value head."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    program = tl.program_id(0)
    tile_index = program // (KV_HEADS * PARTS)
    tile = tiles + tile_index * FIELDS
    first_pair = program // KV_HEADS % PARTS * PAIRS
    num_pairs = tl.load(tile + 1) * GROUP
    if first_pair >= num_pairs:
        return
    kv_head = program % KV_HEADS
    pairs = first_pair + tl.arange(0, PAIRS)
    has_pair = pairs < num_pairs
    rows = (tl.load(tile) + pairs // GROUP).to(tl.int64)
    heads = kv_head * GROUP + pairs % GROUP
    dims = tl.arange(0, DIMS)[None, :]
    has_dim = dims < HEAD_SIZE
    query_starts = (rows * (HEADS + 2 * KV_HEADS) + heads) * HEAD_SIZE
    queries = tl.load(qkv + query_starts[:, None] + dims, has_pair[:, None] & has_dim, other=0.0)

    position = tl.load(tile + 2)
    positions = (position + pairs // GROUP)[:, None]
    start = tl.maximum(position + first_pair // GROUP + 1 - window, 0)
    stop = position + (tl.minimum(first_pair + PAIRS, num_pairs) - 1) // GROUP + 1
    num_pieces = tl.load(tile + 5)
    if IN_PIECES:
        span = (stop - start + num_pieces * KEYS - 1) // (num_pieces * KEYS) * KEYS
        start += tl.load(tile + 4) * span
        stop = tl.minimum(stop, start + span)

    table = block_tables + tl.load(tile + 3)
    highest = tl.full((PAIRS,), -3e38, tl.float32)  # Finite: a row may see nothing at first.
    weight = tl.zeros((PAIRS,), tl.float32)
    total = tl.zeros((PAIRS, DIMS), tl.float32)
    for first in range(start, stop, KEYS):
        context = first + tl.arange(0, KEYS)
        is_written = context < stop
        blocks = tl.load(table + context // BLOCK_SIZE, is_written, other=0).to(tl.int64)
        lines = (blocks * KV_HEADS + kv_head) * BLOCK_SIZE + context % BLOCK_SIZE
        places = (lines * HEAD_SIZE)[:, None] + dims
        mask = is_written[:, None] & has_dim
        key_tile = tl.load(keys + places, mask, other=0.0)
        value_tile = tl.load(values + places, mask, other=0.0)
        scores = add_product(tl.zeros((PAIRS, KEYS), tl.float32), queries, tl.trans(key_tile))
        scores *= scale_log2
        if cap_log2 is not None:  # tanh u = 1 - 2 / (1 + e²ᵘ)
            scores = cap_log2 - 2 * cap_log2 / (1 + tl.exp(scores * (2 / cap_log2)))
        age = positions - context[None, :]
        scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        decay = tl.exp2(highest - new_highest)
        probs = tl.exp2(scores - new_highest[:, None])
        highest = new_highest
        weight = weight * decay + tl.sum(probs, 1)
        if queries.dtype == value_tile.dtype:
            total = add_product(total * decay[:, None], probs.to(value_tile.dtype), value_tile)
        else:
            total = add_product(total * decay[:, None], probs, value_tile)

    if IN_PIECES and num_pieces > 1:
        entries = tile_index.to(tl.int64) * HEADS + heads
        tl.store(sums + entries[:, None] * DIMS + dims, total, has_pair[:, None])
        tl.store(stats + entries * 2, highest, has_pair)
        tl.store(stats + entries * 2 + 1, weight, has_pair)
    else:
        outputs = out + ((rows * HEADS + heads) * HEAD_SIZE)[:, None] + dims
        tl.store(outputs, total / weight[:, None], has_pair[:, None] & has_dim)


@triton.jit
def _merge(
    out: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    merge = merges + tl.program_id(0) * 3
    num_pieces = tl.load(merge + 2)
    if num_pieces == 0:
        return
    head = tl.program_id(1)
    has_piece = tl.arange(0, PIECES) < num_pieces
    entries = (tl.load(merge + 1) + tl.arange(0, PIECES)).to(tl.int64) * HEADS + head
    dims = tl.arange(0, DIMS)
    totals = tl.load(sums + entries[:, None] * DIMS + dims[None, :], has_piece[:, None], other=0.0)
    highests = tl.load(stats + entries * 2, has_piece, other=-float("inf"))
    decays = tl.exp2(highests - tl.max(highests, 0))
    weight = tl.sum(decays * tl.load(stats + entries * 2 + 1, has_piece, other=0.0), 0)
    outputs = out + (tl.load(merge).to(tl.int64) * HEADS + head) * HEAD_SIZE + dims
    tl.store(outputs, tl.sum(totals * decays[:, None], 0) / weight, dims < HEAD_SIZE)
