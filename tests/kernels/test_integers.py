"""Products of 16-bit integers against float64."""

import random

import pytest
import torch

from vllm_lora_kernels.cpu import CpuOps
from vllm_lora_kernels.cpu.target import TARGET

pytestmark = pytest.mark.skipif(not TARGET.integer_product, reason="float32 is as fast here")
# Rounding the activations to float16 would give 2e-4 of a typical output, and bfloat16 1.7e-3.
MAX_ERROR = 2e-4


def product(x, weight):
    ops = CpuOps(2, may_round=True)
    packed = ops.pack(weight)
    assert packed.gains is not None
    return ops.linear(x, packed, None)


def check(x, weight, columns=slice(None), max_error=MAX_ERROR):
    """Each row's error, against its own outputs."""
    expected = (x.double() @ weight.double().T)[:, columns]
    error = product(x, weight)[:, columns] - expected
    assert (error.norm(dim=1) <= max_error * expected.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(20))
def test_cpu_integers_of_any_shape_and_size(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows = rng.choice([1, 2, 7, 13, 100])
    inputs = rng.choice([1, 15, 17, 127, 129, 576, 1537, 3200])
    x = torch.randn(rows, inputs) * 10 ** torch.empty(rows, 1).uniform_(-12, 12)
    check(x, (torch.randn(rng.choice([33, 64, 200]), inputs) * rng.choice([1e-2, 1, 99])).to(dtype))


@pytest.mark.parametrize("pattern", ["equal", "alternating", "one", "two", "four"])
def test_cpu_integers_cannot_overflow(pattern):
    """A sum is largest when both blocks point the same way. Each weight row's norm differs, so that
    some nearly fill their power of two."""
    places = torch.arange(256)
    rows = {"equal": places >= 0, "alternating": places % 2 * 2 - 1}
    rows |= {name: places % 128 < count for name, count in (("one", 1), ("two", 2), ("four", 4))}
    row = rows[pattern].float() + (rows[pattern] == 0) / 16  # With zeros, the rest were outliers.
    weight = torch.cat([row * size for size in torch.linspace(1, 2, 129)]).view(129, 256)
    check(torch.stack([row, -row, row * 1.999]), weight.bfloat16())


@pytest.mark.parametrize("inputs", [40, 576, 2000])
@pytest.mark.parametrize("loudness", [300, 10_000, 1e30])
def test_cpu_integers_keep_quiet_values_beside_outliers(inputs, loudness):
    """An outlier in every block, which only some of the outputs read."""
    torch.manual_seed(0)
    x, weight = torch.randn(9, inputs), torch.randn(128, inputs)
    x[:, 3::100] = loudness
    weight[:64, 3::100] = 0
    check(x, weight.bfloat16(), slice(64))


def test_cpu_integers_bound_the_error_beside_a_value_that_is_not_quite_an_outlier():
    torch.manual_seed(0)
    x, weight = torch.randn(40, 576), torch.randn(128, 576)
    x[:, 3::100] = torch.logspace(1, 3, 40)[:, None]
    weight[:64, 3::100] = 0
    check(x, weight.bfloat16(), slice(64), max_error=7e-4)


@pytest.mark.parametrize("rest", [0, 0.01])
def test_cpu_integers_keep_the_neighbours_of_a_lone_weight_in_a_dead_column(rest):
    torch.manual_seed(0)
    x, weight = torch.randn(50, 128), torch.randn(49152, 128) * 0.02
    weight[:, 5] *= rest
    weight[7, 5] = 0.05
    expected = x.double() @ weight[7].bfloat16().double()
    assert (product(x, weight.bfloat16())[:, 7] - expected).norm() < 5e-4 * expected.norm()


def test_cpu_integers_keep_small_weights_of_large_inputs():
    torch.manual_seed(0)
    sizes = 2.0 ** torch.randint(-14, 15, (576,))
    check(torch.randn(9, 576) * sizes, (torch.randn(70, 576) / sizes).bfloat16())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_cpu_integers_keep_an_overflow_in_its_row(value):
    x, weight = torch.randn(5, 300), torch.randn(70, 300).bfloat16()
    x[0], x[2, 299] = 0, value
    y = product(x, weight)
    assert not y[0].any() and not y[2].isfinite().any() and y[[1, 3, 4]].isfinite().all()


def test_cpu_integers_report_squares_that_overflow():
    y = product(torch.randn(2, 300) * 1e30, torch.randn(70, 300).bfloat16())
    assert not y.isfinite().any()


@pytest.mark.parametrize("num_nonzero", [1, 9, 70, 72, 80])
def test_cpu_integers_have_room_for_the_outliers_of_a_sparse_row(num_nonzero):
    torch.manual_seed(0)
    x = torch.zeros(7, 576)
    x[:, torch.randperm(576)[:num_nonzero]] = 1 + torch.rand(num_nonzero) / 10
    check(x, torch.randn(70, 576).bfloat16())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_cpu_integers_do_not_hide_a_broken_weight(value):
    weight = torch.randn(70, 300).bfloat16()
    weight[5, 7] = value
    assert not product(torch.randn(2, 300), weight)[:, 5].isfinite().any()


@pytest.mark.parametrize("width", [19, 128, 577])
def test_cpu_integers_give_embeddings_back(width):
    torch.manual_seed(0)
    ops, ids = CpuOps(2, may_round=True), torch.randperm(203)
    table = torch.randn(203, width).bfloat16()
    rows = ops.embed(ids, ops.pack(table))
    assert rows.is_contiguous() and rows.dtype == torch.float32
    torch.testing.assert_close(rows, table[ids].float(), rtol=0, atol=2**-11)
    assert (rows == table[ids]).float().mean() > 0.9
