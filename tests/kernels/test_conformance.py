"""Every `Ops` implementation against float64 formulas."""

import itertools

import numpy as np
import pytest
import torch

from vllm_lora_kernels import cpu
from vllm_lora_kernels.ops import LoraWeights, PagedLayout, Segment, Slices
from vllm_lora_kernels.reference import ReferenceOps

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["reference", "cpu-1-thread", "cpu-3-threads"])
def ops(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "reference":
        return ReferenceOps()
    monkeypatch.setattr(cpu, "_PARALLEL_VALUES", 0)
    return cpu.CpuOps(int(request.param.split("-")[1]))


def assert_matches(actual, expected):
    assert actual.dtype == torch.float32
    assert actual.is_contiguous()
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear(ops, dtype):
    shapes = [(1, 1, 1), (5, 33, 7), (7, 64, 128), (32, 576, 192), (203, 1601, 130)]
    for rows, in_features, out_features in shapes + [(n, 24, 70) for n in range(1, 14)]:
        x, bias = torch.randn(rows, in_features), torch.randn(out_features)
        weight = (torch.randn(out_features, in_features) / in_features**0.5).to(dtype)
        expected = x.double() @ weight.double().T
        assert_matches(ops.linear(x, ops.pack(weight), None), expected)
        assert_matches(ops.linear(x, ops.pack(weight), bias), expected + bias)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embed(ops, dtype):
    table, token_ids = torch.randn(203, 19).to(dtype), torch.randperm(203)
    assert torch.equal(ops.embed(token_ids, ops.pack(table)), table[token_ids].float())


def random_adapter(ranks, in_features, widths, dtype):
    factors = [
        ((torch.randn(rank, in_features) / 8).to(dtype), (torch.randn(width, rank) / 8).to(dtype))
        for rank, width in zip(ranks, widths, strict=True)
    ]
    sizes = [a.numel() + b.numel() for a, b in factors]
    weights = LoraWeights(
        data=torch.cat([part.flatten() for a, b in factors for part in (a, b.T)]),
        offsets=np.cumsum([0, *sizes[:-1]]),
        ranks=np.array(ranks),
        scales=np.linspace(0.5, 2, len(ranks), dtype=np.float32),
    )
    return weights, factors


@pytest.mark.parametrize("in_features", [3, 64, 83])
def test_lora_with_mixed_ranks_types_and_base_rows(ops, in_features):
    widths = [9, 150, 23, 64]  # The first module belongs to another layer.
    bounds = np.cumsum([0, *widths[1:]])
    x, y = torch.randn(100, in_features), torch.randn(100, bounds[-1])
    expected, segments = y.double(), []
    cases = [
        (2, 3, [4, 3, 0, 1], torch.bfloat16, 1.0),
        (3, 3, [4, 8, 8, 8], torch.bfloat16, 1.0),
        (3, 60, [0, 16, 40, 5], torch.float32, 0.5),
        (62, 69, [2, 0, 0, 0], torch.float16, 1.0),
        (69, 80, [1, 130, 2, 7], torch.float16, -1.0),
        (80, 99, [1, 16, 16, 16], torch.bfloat16, 2.0),
    ]
    for start, stop, ranks, dtype, scale in cases:
        weights, factors = random_adapter(ranks, in_features, widths, dtype)
        segments.append(Segment(start, stop, weights, scale))
        for module, (left, right) in enumerate(itertools.pairwise(bounds), start=1):
            a, b = factors[module]
            delta = x[start:stop].double() @ a.double().T @ b.double().T
            expected[start:stop, left:right] += scale * float(weights.scales[module]) * delta
    base_rows = [0, 1, 60, 61, 99]
    before = y[base_rows]
    ops.add_lora(y, x, Slices(1, bounds), ops.plan_lora(segments))
    assert_matches(y, expected)
    assert torch.equal(y[base_rows], before)


@pytest.mark.parametrize("width", [1, 37, 576])
def test_rms_norm(ops, width):
    x, update, weight = torch.randn(5, width), torch.randn(5, width), torch.randn(width)
    for addend in (None, update):
        total = x.double() + (0 if addend is None else addend)
        expected = total / (total.square().mean(-1, keepdim=True) + 1e-2).sqrt() * weight
        assert_matches(ops.rms_norm(x, addend, weight, 1e-2), expected)
        assert_matches(x, total)


def test_silu_and_mul(ops):
    x = torch.randn(7, 2 * 101) * 4
    x[0, :4] = torch.tensor([-1e4, -90, 90, 1e4])
    gate, up = x.double().chunk(2, dim=-1)
    assert_matches(ops.silu_and_mul(x), gate * torch.sigmoid(gate) * up)


@pytest.mark.parametrize(("head_size", "rotated"), [(64, 64), (10, 10), (80, 32)])
def test_rotate(ops, head_size, rotated):
    qkv, angles = torch.randn(5, 7 * head_size), torch.randn(5, rotated // 2)
    expected = qkv.double().view(5, 7, head_size)
    halves = expected[:, :5, :rotated]
    turned = torch.complex(*halves.chunk(2, dim=-1)) * torch.exp(1j * angles.double())[:, None]
    halves.copy_(torch.cat([turned.real, turned.imag], dim=-1))
    ops.rotate(qkv, torch.cat([angles.cos(), angles.sin()], dim=-1), 5, head_size)
    assert_matches(qkv, expected.flatten(1))


def attend(ops, cache, tables, block_size, sequences, spans, scale):
    """Run rows `spans[s]` of each sequence as one step."""
    positions = [np.arange(*span) for span in spans]
    slots = [
        t[p // block_size] * block_size + p % block_size
        for t, p in zip(tables, positions, strict=True)
    ]
    starts = np.cumsum([0, *map(len, positions)])
    plan = ops.plan_attention(
        PagedLayout(starts, np.concatenate(positions), np.concatenate(slots), tables)
    )
    qkv = torch.cat([rows[slice(*span)] for rows, span in zip(sequences, spans, strict=True)])
    ops.write_kv(qkv, cache, plan)
    return ops.attention(qkv, cache, plan, scale)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size"),
    [(9, 3, 64, 16), (2, 2, 80, 32), (7, 1, 6, 1), (4, 2, 128, 5)],
)
def test_attention_over_scattered_blocks(ops, dtype, heads, kv_heads, head_size, block_size):
    lengths, splits = [2, 17, 150, 33], [1, 16, 70, 1]
    per_sequence = -(-max(lengths) // block_size)
    tables = np.random.default_rng(0).permutation(4 * per_sequence).reshape(4, per_sequence)
    cache = ops.allocate_kv(tables.size, block_size, kv_heads, head_size, dtype)
    for stale in cache:
        stale.fill_(torch.nan)
    sequences = [torch.randn(n, (heads + 2 * kv_heads) * head_size) for n in lengths]
    scale, expected = 2 / head_size**0.5, []
    for rows in sequences:
        q, k, v = rows.view(len(rows), -1, head_size).split([heads, kv_heads, kv_heads], dim=1)
        k, v = (part.to(dtype).double().repeat_interleave(heads // kv_heads, 1) for part in (k, v))
        weights = (torch.einsum("thd,chd->htc", q.double(), k) * scale).exp().tril()
        mixed = torch.einsum("htc,chd->thd", weights / weights.sum(-1, keepdim=True), v)
        expected.append(mixed.flatten(1))
    for spans in [(0, split) for split in splits], list(zip(splits, lengths, strict=True)):
        wanted = torch.cat([rows[slice(*span)] for rows, span in zip(expected, spans, strict=True)])
        assert_matches(attend(ops, cache, tables, block_size, sequences, spans, scale), wanted)


@pytest.mark.parametrize("column", [16, 32], ids=["key", "value"])
@pytest.mark.parametrize("value", [1e5, -1e5, torch.nan])
def test_cache_overflow_becomes_nan_only_for_rows_that_attend_to_it(ops, column, value):
    sequences = [torch.rand(20, 48), torch.rand(20, 48)]
    sequences[0][3, column] = value
    cache, tables = ops.allocate_kv(4, 16, 1, 16, torch.float16), np.arange(4).reshape(2, 2)
    out = attend(ops, cache, tables, 16, sequences, [(0, 20)] * 2, 1.0)
    assert out[3:20].isnan().any(dim=1).all()
    assert out[:3].isfinite().all()
    assert out[20:].isfinite().all()
