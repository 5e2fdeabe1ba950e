"""What the Triton kernels promise beyond the conformance suite."""

import random

import numpy as np
import pytest
import torch

from tests.cuda.interpreter import BFLOAT16, CUDA
from tests.kernels.backends import (
    CudaBackend,
    attention_formula,
    layout_of,
    lora_problem,
    rows_of,
)
from vllm_lora_kernels.cuda import attention_plan, lora_plan
from vllm_lora_kernels.cuda.tables import Fixed
from vllm_lora_kernels.ops import Slices

pytestmark = CUDA


@pytest.fixture(params=[torch.float16, BFLOAT16], ids=str)
def backend(request):
    torch.manual_seed(0)
    backend = CudaBackend(request.param)
    with backend.gpu.selected():
        yield backend


def update_of(backend, x, bounds, plan):
    """With a base weight of zero, the product is the adapters' update alone."""
    weight = backend.ops.pack(torch.zeros(bounds[-1], x.shape[1]))
    return backend.ops.project(backend.put(x), weight, None, Slices(1, bounds), plan)


def stale_buffer(backend, rows, size):
    """As an earlier, larger step might have left it."""
    return Fixed(rows, torch.ones(size, dtype=torch.int32, device=backend.device))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "ranks", "tile"),
    [
        ([1, 1, 17, 1], [1, 512, 15, 17], (16, 16)),
        ([150, 1, 65], [32, 7, 1], (64, 16)),
        ([70, 64], [512, 33], (64, 64)),
    ],
    ids=["few rows", "many rows", "high ranks"],
)
def test_each_lora_tile_and_exact_repeats(backend, lengths, ranks, tile):
    stops = np.cumsum(lengths).tolist()
    cases = [
        (stop - length, stop, [2, rank, 0, 3, 1], None, 0.7)
        for stop, length, rank in zip(stops, lengths, ranks, strict=True)
    ]
    x = backend.randn(stops[-1], 272)
    segments, bounds, update = lora_problem(backend, x, [16, 272, 16, 48, 16], cases)
    backend.gpu.num_processors = 132
    plan = backend.ops.plan_lora(segments)
    assert (plan.tiles.rows, plan.tiles.ranks) == tile
    assert plan.max_splits > 1
    y = update_of(backend, x, bounds, plan)
    backend.check(y, update)
    assert torch.equal(y, update_of(backend, x, bounds, plan))


def test_lora_work_follows_the_ranks_present(backend):
    cases = [(0, 1, [1, 512], None, 1), (40, 41, [1, 16], None, 1), (41, 74, [1, 17], None, 1)]
    segments, _, _ = lora_problem(backend, torch.zeros(74, 16), [16, 16], cases)
    num_chunks, num_parts = backend.ops.plan_lora(segments).counts[:2].tolist()
    assert (num_chunks, num_parts) == (1 + 1 + 3, 32 + 1 + 3 * 2)


@pytest.mark.parametrize("pool_type", [torch.float32, torch.bfloat16], ids=str)
def test_adapters_of_another_type_are_not_rounded(pool_type):
    backend = CudaBackend(torch.float16 if pool_type == torch.float32 else torch.float32, pool_type)
    x = backend.randn(20, 70)
    segments, bounds, update = lora_problem(backend, x, [5, 130], [(1, 19, [1, 20], None, 1)])
    y = update_of(backend, x, bounds, backend.ops.plan_lora(segments))
    only_the_result = max(torch.finfo(y.dtype).eps / 2, 1e-5)
    torch.testing.assert_close(y.cpu().double(), update, rtol=only_the_result, atol=2e-6)


def test_adapters_past_the_first_2_to_the_31_values_of_a_pool(backend):
    x, cases = backend.randn(3, 64), [(0, 3, [1, 40], None, 1)]
    holding = {"pool_bytes": 2**32 + 2**27, "usable_pages": slice(-2, None)}
    segments, bounds, update = lora_problem(backend, x, [64, 64], cases, **holding)
    assert backend.pool.pages[:-2].numel() > 2**31
    backend.check(update_of(backend, x, bounds, backend.ops.plan_lora(segments)), update)


def test_blocks_past_the_first_2_to_the_31_values_of_a_cache(backend):
    num_blocks = 2**31 // (16 * 64) + 2
    ops, qkv = backend.ops, backend.randn(20, 3 * 64)
    cache = ops.allocate_kv(num_blocks, 16, 1, 64, backend.dtype)
    plan = ops.plan_attention(layout_of(num_blocks - np.array([[1, 2]]), 16, [(0, 20)]))
    ops.write_kv(backend.put(qkv), None, cache, plan)
    assert torch.equal(cache.values[-1, 0].cpu(), qkv[:16, 128:])
    out = ops.attention(backend.put(qkv), cache, plan, 0.1)
    backend.check(out, attention_formula(qkv, 1, 1, backend.dtype, 0.1))


@pytest.mark.parametrize(
    "cases", [[], [(1, 2, [1, 40], None, 1), (2, 5, [1, 3], None, 2)]], ids=len
)
def test_lora_writes_nothing_in_a_buckets_padding(backend, cases):
    x = backend.randn(8, 300)
    segments, bounds, update = lora_problem(backend, x, [4, 20], cases)
    fixed = stale_buffer(backend, 8, lora_plan.fixed_buffer_size(8))
    y = update_of(backend, x, bounds, backend.ops.plan_lora(segments, fixed))
    backend.check(y, update)
    assert not y[0].any()
    assert not y[5:].any()


def test_attention_writes_nothing_for_a_buckets_padding(backend, monkeypatch):
    sequences, ops = [backend.randn(length, 4 * 16) for length in (600, 3)], backend.ops
    tables, cache = np.arange(76).reshape(2, 38), ops.allocate_kv(76, 16, 1, 16, backend.dtype)
    for part in cache:
        part.fill_(7)
    past, last = [(0, 599), (0, 2)], [(599, 600), (2, 3)]
    plan = ops.plan_attention(layout_of(tables, 16, past))
    ops.write_kv(backend.put(rows_of(sequences, past)), None, cache, plan)
    before = [part.clone() for part in cache]

    fixed = stale_buffer(backend, 8, attention_plan.fixed_buffer_size(backend.gpu, 8, 38))
    plan = ops.plan_attention(layout_of(tables, 16, last), fixed)
    qkv = backend.put(torch.cat([rows_of(sequences, last), backend.randn(6, 64)]))
    no_turn = torch.tensor([1.0, 0.0]).repeat(8, 1)
    ops.write_kv(qkv, backend.put(no_turn), cache, plan)
    for old, new in zip(before, cache, strict=True):
        assert (old != new).any(dim=-1).nonzero().tolist() == [[37, 0, 7], [38, 0, 2]]
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda t, *s, **o: t.new_full(s, 7, **o))
    out = ops.attention(qkv, cache, plan, 0.25)
    expected = [attention_formula(rows, 2, 1, backend.dtype, 0.25) for rows in sequences]
    backend.check(out[:2], rows_of(expected, last))
    assert plan.merges[2] > 1
    assert (out[2:] == 7).all()


@pytest.mark.parametrize("seed", range(30))
def test_any_decode_fits_its_fixed_plan_and_is_covered_once(seed):
    rng, backend = random.Random(seed), CudaBackend(torch.float16)
    backend.gpu.num_processors, rows = rng.choice([1, 9, 108, 132]), rng.choice([1, 2, 24, 256])
    ends = [int(2 ** rng.uniform(0, rng.choice([8, 15]))) for _ in range(rng.randint(1, rows))]
    layout = layout_of(np.zeros((len(ends), 32), np.int64), 1024, [(n - 1, n) for n in ends])
    fixed = stale_buffer(backend, rows, attention_plan.fixed_buffer_size(backend.gpu, rows, 32))
    plan = backend.ops.plan_attention(layout, fixed)
    tiles = plan.decodes[: 6 * plan.num_decodes].view(-1, 6).tolist()
    merges = plan.merges[: 3 * plan.num_merges].view(-1, 3).tolist()
    expected_merges = []
    for row, end in enumerate(ends):
        own = [index for index, tile in enumerate(tiles) if tile[:2] == [row, 1]]
        assert 1 <= len(own) <= attention_plan.MAX_PIECES
        pieces = [[end - 1, 32 * row, piece, len(own)] for piece in range(len(own))]
        assert [tile[2:] for tile in tiles[own[0] : own[-1] + 1]] == pieces
        expected_merges += [[row, own[0], len(own)]] * (len(own) > 1)
    assert [merge for merge in merges if merge[2]] == expected_merges
