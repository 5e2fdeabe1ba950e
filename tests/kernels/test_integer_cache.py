"""The CPU's int16 KV cache against float64."""

import numpy as np
import pytest
import torch

from tests.kernels.backends import attention_formula
from vllm_lora_kernels.cpu import CpuOps
from vllm_lora_kernels.ops import PagedLayout


def attend(rows, cuts, kv_heads, head_size, block_size=16, dtype=torch.int16, **options):
    """One sequence in several steps, over scattered blocks that hold garbage."""
    ops, table = CpuOps(2), np.random.default_rng(0).permutation(-(-len(rows) // block_size))
    cache, outputs = ops.allocate_kv(len(table), block_size, kv_heads, head_size, dtype), []
    for stale in cache:
        stale.view(torch.int16).fill_(-1)  # As a scale, or a float16, this is NaN.
    for start, stop in zip((0, *cuts), (*cuts, len(rows)), strict=True):
        positions = np.arange(start, stop)
        slots = table[positions // block_size] * block_size + positions % block_size
        layout = PagedLayout(np.array([0, stop - start]), positions, slots, table[None])
        plan, qkv = ops.plan_attention(layout), rows[start:stop].clone()
        ops.write_kv(qkv, None, cache, plan)
        outputs.append(ops.attention(qkv, cache, plan, head_size**-0.5, **options))
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size", "options"),
    [
        (9, 3, 64, 16, {}),
        (2, 2, 80, 32, {"soft_cap": 2}),
        (7, 1, 6, 1, {"window": 40}),
        (4, 2, 128, 5, {"window": 70}),
    ],
)
def test_cpu_int16_cache_is_thrice_as_exact_as_float16(
    heads, kv_heads, head_size, block_size, options
):
    torch.manual_seed(0)
    rows, shape = torch.randn(151, (heads + 2 * kv_heads) * head_size), (kv_heads, head_size)
    expected = attention_formula(rows, heads, kv_heads, torch.float64, head_size**-0.5, **options)
    out = attend(rows, [133, 150], *shape, block_size, **options)
    rough = attend(rows, [133, 150], *shape, block_size, torch.float16, **options)
    assert 3 * (out - expected).norm() < (rough - expected).norm() < 1e-3 * expected.norm()
    assert torch.equal(attend(rows, [1, 17, 18, 99], *shape, block_size, **options), out)


@pytest.mark.parametrize("size", [0, 1e-20, 1e6, 1e20])
def test_cpu_int16_cache_holds_values_of_any_size(size):
    torch.manual_seed(0)
    rows = torch.randn(40, 3, 16) * torch.tensor([1 / (size or 1), size, size])[:, None]
    expected = attention_formula(rows.flatten(1), 1, 1, torch.float64, 0.25)
    assert (attend(rows.flatten(1), [39], 1, 16) - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("column", [16, 32], ids=["key", "value"])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_cpu_int16_cache_gives_nan_only_to_rows_that_attend_to_it(column, value):
    rows = torch.rand(20, 48)
    rows[3, column] = value
    out = attend(rows, [], 1, 16, window=10)
    assert out[3:13].isnan().any(dim=1).all()
    assert out[:3].isfinite().all() and out[13:].isfinite().all()
