"""Row-wise kernels: residual add with norm, activation with its gate, and RoPE with the KV write.
Each reads and writes once, and computes in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_lora_kernels.cuda.common import options
from vllm_lora_kernels.ops import KVCache, Nonlinearity

_TILE_VALUES = 2048


def norm(
    x: Tensor,
    update: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """Layer norm or, with no `bias`, RMS norm."""
    (num_rows, width), out = x.shape, torch.empty_like(x, dtype=dtype)
    grid, rows, columns = _tile(num_rows, width)
    warps = 4 if columns <= _TILE_VALUES else 16
    _norm[(grid,)](
        out, x, update, weight, bias, eps, num_rows, width, rows, columns, **options(warps)
    )
    return out


def activate(x: Tensor, function: Nonlinearity, is_gated: bool) -> Tensor:
    num_rows, width = len(x), x.shape[1] // 2 if is_gated else x.shape[1]
    out = x.new_empty(num_rows, width)
    grid, rows, columns = _tile(num_rows, min(width, _TILE_VALUES))
    _activate[(grid, -(-width // columns))](
        out, x, num_rows, width, rows, columns, FUNCTION=function, IS_GATED=is_gated, **options(8)
    )
    return out


def write_kv(qkv: Tensor, cos_sin: Tensor | None, cache: KVCache, slots: Tensor) -> None:
    _, kv_heads, block_size, head_size = cache.keys.shape
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    grid, rows, dims = _tile(len(qkv), head_size)
    first_head = heads if cos_sin is None else 0  # Queries that do not turn need no work.
    _write_kv[(grid, heads + kv_heads - first_head)](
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
        FIRST_HEAD=first_head,
        HALF=0 if cos_sin is None else cos_sin.shape[1] // 2,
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
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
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
    total = tl.load(x + places, mask, other=0.0).to(tl.float32)
    if update is not None:
        total += tl.load(update + places, mask, other=0.0).to(tl.float32)
    centred = total
    if bias is not None:
        centred = tl.where(mask, total - (tl.sum(total, 1) / WIDTH)[:, None], 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + eps)
    normed = centred * inverse[:, None] * gains
    if bias is not None:
        normed += tl.load(bias + columns, columns < WIDTH)
    tl.store(out + places, normed, mask)
    if update is not None:
        tl.debug_barrier()  # No thread may overwrite what another has yet to read.
        tl.store(x + places, total, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FUNCTION: tl.constexpr,
    IS_GATED: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    inputs = x + rows * (2 * WIDTH if IS_GATED else WIDTH) + columns
    value = tl.load(inputs, mask).to(tl.float32)
    if FUNCTION == "silu":
        value = value / (1 + tl.exp(-value))
    elif FUNCTION == "gelu":
        value = value * 0.5 * (1 + tl.erf(value * 0.7071067811865476))
    else:  # (1 + tanh u) / 2 is the sigmoid of 2 u, and the first factor is √(8 / π).
        twice = 1.5957691216057308 * (value + 0.044715 * value * value * value)
        value = value / (1 + tl.exp(-twice))
    if IS_GATED:
        value *= tl.load(inputs + WIDTH, mask).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, value, mask)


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
    FIRST_HEAD: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Apply RoPE to one head of some rows: a query in place, or a key into the cache."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    head = FIRST_HEAD + tl.program_id(1)
    dims = tl.arange(0, DIMS)[None, :]
    slot = tl.load(slots + rows, rows < num_rows, other=-1)
    mask = (slot >= 0) & (dims < HEAD_SIZE)
    source = qkv + (rows * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE
    turned = tl.load(source + dims, mask, other=0.0).to(tl.float32)
    if cos_sin is not None:
        turns = (slot >= 0) & (dims < 2 * HALF)
        partner = tl.load(source + (dims + HALF) % (2 * HALF), turns, other=0.0).to(tl.float32)
        angles = cos_sin + rows * (2 * HALF) + dims % HALF
        cos = tl.load(angles, turns, other=1.0)
        sin = tl.load(angles + HALF, turns, other=0.0)
        turned = turned * cos + tl.where(dims < HALF, -partner, partner) * sin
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
