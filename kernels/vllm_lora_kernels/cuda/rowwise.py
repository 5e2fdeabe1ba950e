"""Kernels that treat each row alone. Each reads and writes once, and computes in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_lora_kernels.cuda.common import options
from vllm_lora_kernels.ops import KVCache

_TILE_VALUES = 2048


def rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    (num_rows, width), out = x.shape, torch.empty_like(x, dtype=dtype)
    grid, rows, columns = _tile(num_rows, width)
    warps = 4 if columns <= _TILE_VALUES else 16
    _rms_norm[(grid,)](
        out, x, update, weight, eps, num_rows, width, rows, columns, **options(warps)
    )
    return out


def silu_and_mul(x: Tensor) -> Tensor:
    num_rows, width = len(x), x.shape[1] // 2
    out = x.new_empty(num_rows, width)
    grid, rows, columns = _tile(num_rows, min(width, _TILE_VALUES))
    _silu_and_mul[(grid, -(-width // columns))](
        out, x, num_rows, width, rows, columns, **options(8)
    )
    return out


def write_kv(qkv: Tensor, cos_sin: Tensor, cache: KVCache, slots: Tensor) -> None:
    _, kv_heads, block_size, head_size = cache.keys.shape
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    grid, rows, dims = _tile(len(qkv), head_size)
    _write_kv[(grid, heads + kv_heads)](
        qkv,
        cos_sin,
        *cache,
        slots,
        len(qkv),
        torch.finfo(cache.keys.dtype).max,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=block_size,
        HALF=cos_sin.shape[1] // 2,
        ROWS=rows,
        DIMS=dims,
        **options(8),
    )


def _tile(num_rows: int, width: int) -> tuple[int, int, int]:
    """How many tiles cover the rows, and the rows and columns of one."""
    columns = 1 << (width - 1).bit_length()
    rows = max(1, _TILE_VALUES // columns)
    return -(-num_rows // rows), rows, columns


@triton.jit(do_not_specialize=["num_rows"])
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places = rows * WIDTH + columns
    mask = (rows < num_rows) & (columns < WIDTH)
    gains = tl.load(weight + columns, columns < WIDTH)
    total = tl.load(x + places, mask, other=0.0)
    if update is not None:
        total += tl.load(update + places, mask, other=0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(total * total, 1) / WIDTH + eps)
    tl.store(out + places, total * inverse[:, None] * gains, mask)
    if update is not None:
        tl.debug_barrier()  # No thread may overwrite what another has yet to read.
        tl.store(x + places, total, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _silu_and_mul(
    out: tl.tensor,
    x: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    gates = x + rows * (2 * WIDTH) + columns
    gate = tl.load(gates, mask).to(tl.float32)
    up = tl.load(gates + WIDTH, mask).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, gate / (1 + tl.exp(-gate)) * up, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _write_kv(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    num_rows: tl.tensor,
    limit: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """A program rotates one head of some rows: a query in place, or a key into the cache."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    head = tl.program_id(1)
    dims = tl.arange(0, DIMS)[None, :]
    slot = tl.load(slots + rows, rows < num_rows, other=-1)
    mask = (slot >= 0) & (dims < HEAD_SIZE)
    turns = (slot >= 0) & (dims < 2 * HALF)
    source = qkv + (rows * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE
    own = tl.load(source + dims, mask, other=0.0).to(tl.float32)
    partner = tl.load(source + (dims + HALF) % (2 * HALF), turns, other=0.0).to(tl.float32)
    angles = cos_sin + rows * (2 * HALF) + dims % HALF
    cos = tl.load(angles, turns, other=1.0)
    sin = tl.load(angles + HALF, turns, other=0.0)
    turned = own * cos + tl.where(dims < HALF, -partner, partner) * sin
    if head < HEADS:
        tl.debug_barrier()  # No thread may overwrite what another has yet to read.
        tl.store(source + dims, turned, mask)
    else:
        value = tl.load(source + KV_HEADS * HEAD_SIZE + dims, mask, other=0.0).to(tl.float32)
        is_in_range = (tl.abs(turned) <= limit) & (tl.abs(value) <= limit)
        fits = (tl.min(is_in_range.to(tl.int32), 1) == 1)[:, None]
        block = (slot // BLOCK_SIZE).to(tl.int64)
        line = (block * KV_HEADS + head - HEADS) * BLOCK_SIZE + slot % BLOCK_SIZE
        tl.store(keys + line * HEAD_SIZE + dims, tl.where(fits, turned, float("nan")), mask)
        tl.store(values + line * HEAD_SIZE + dims, tl.where(fits, value, 0.0), mask)
