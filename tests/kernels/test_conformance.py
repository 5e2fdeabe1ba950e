"""Every `Ops` implementation against float64 formulas."""

import numpy as np
import pytest
import torch

from tests.cuda.interpreter import CUDA, HAS_GPU, needs_gpu
from tests.kernels.backends import (
    Backend,
    CudaBackend,
    attention_formula,
    layout_of,
    lora_problem,
    rows_of,
)
from vllm_lora_kernels.ops import NormWeights, Slices
from vllm_lora_kernels.reference import ReferenceOps

FP32, BF16, FP16 = DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(
    params=[
        "reference",
        "cpu-1-thread",
        "cpu-3-threads",
        pytest.param("cuda-float32", marks=CUDA),
        pytest.param("cuda-float16", marks=[*CUDA, pytest.mark.slow]),
        pytest.param("cuda-bfloat16", marks=[*CUDA, needs_gpu]),
        pytest.param("reference-cuda", marks=[*CUDA, needs_gpu]),
    ]
)
def backend(request, monkeypatch):
    torch.manual_seed(0)
    kind, _, detail = request.param.partition("-")
    if kind == "cuda":
        backend = CudaBackend(getattr(torch, detail))
        with backend.gpu.selected():
            yield backend
    elif kind == "cpu":
        from vllm_lora_kernels import cpu

        monkeypatch.setattr(cpu, "PARALLEL_VALUES", 0)
        yield Backend(cpu.CpuOps(int(detail[0])))
    else:
        yield Backend(ReferenceOps(detail or "cpu"), detail or "cpu")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear(backend, dtype):
    ops, put, dtype = backend.ops, backend.put, backend.weight_type(dtype)
    shapes = [(1, 1, 1), (5, 33, 7), (7, 64, 128), (32, 576, 192), (203, 1601, 130)]
    for rows, in_features, out_features in shapes + [(n, 24, 70) for n in range(1, 14)]:
        x, bias = backend.randn(rows, in_features), backend.randn(out_features)
        weight = (torch.randn(out_features, in_features) / in_features**0.5).to(dtype)
        expected = x.double() @ weight.double().T
        backend.check(ops.linear(put(x), ops.pack(weight), None), expected, FP32)
        backend.check(ops.linear(put(x), ops.pack(weight), put(bias)), expected + bias, FP32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_multiply(backend, dtype):
    """The matrix keeps its own type, whatever the activations'."""
    for rows, depth, outputs in (1, 1, 1), (5, 3, 70), (13, 33, 7), (7, 64, 128), (38, 577, 131):
        x, matrix = backend.randn(rows, depth), (torch.randn(outputs, depth) / depth**0.5).to(dtype)
        product = backend.ops.multiply(backend.put(x), backend.put(matrix))
        backend.check(product, x.double() @ matrix.double().T, FP32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embed(backend, dtype):
    table, token_ids = torch.randn(203, 19).to(backend.weight_type(dtype)), torch.randperm(203)
    rows = backend.ops.embed(backend.put(token_ids), backend.ops.pack(table))
    assert rows.dtype == FP32
    assert torch.equal(rows.cpu(), table[token_ids].float())


@pytest.mark.parametrize(
    ("in_features", "widths"),
    [(3, [9, 150, 23, 64]), (83, [9, 150, 23, 64]), (144, [16, 272, 32, 64])],
    ids=str,
)
def test_lora_with_mixed_ranks_types_and_base_rows(backend, in_features, widths):
    cases = [
        (2, 3, [4, 3, 0, 1], BF16, 1.0),
        (3, 3, [4, 8, 8, 8], BF16, 1.0),
        (3, 60, [0, 16, 40, 5], FP32, 0.5),
        (62, 69, [2, 0, 0, 0], FP16, 1.0),
        (69, 80, [1, 130, 2, 7], FP16, -1.0),
        (80, 99, [1, 16, 16, 16], BF16, 2.0),
    ]
    x = backend.randn(100, in_features)
    segments, bounds, update = lora_problem(backend, x, widths, cases)
    weight = backend.randn(bounds[-1], in_features) / in_features**0.5
    ops, bias = backend.ops, backend.randn(bounds[-1])
    arguments = backend.put(x), ops.pack(weight), backend.put(bias), Slices(1, bounds)
    y, base = (ops.project(*arguments, ops.plan_lora(chosen)) for chosen in (segments, []))
    backend.check(base, x.double() @ weight.double().T + bias)
    backend.check(y, x.double() @ weight.double().T + bias + update)
    base_rows = [0, 1, 60, 61, 65, 99]
    assert torch.equal(y[base_rows], base[base_rows])


@pytest.mark.parametrize("kind", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("width", [1, 37, 576, 4100])
def test_norm(backend, kind, width):
    """Of an activation, of the residual stream, and of the stream with an update."""
    weight, bias = torch.randn(2, width)
    weights = NormWeights(
        backend.put(weight), backend.put(bias) if kind == "layer_norm" else None, 1e-2
    )
    stream, other = backend.put(torch.randn(5, width) + 3), backend.randn(5, width)
    for x, update in (backend.put(other), None), (stream, None), (stream, other):
        total = x.cpu().double() + (0 if update is None else update)
        centred = total - total.mean(-1, keepdim=True) if kind == "layer_norm" else total
        expected = centred / (centred.square().mean(-1, keepdim=True) + 1e-2).sqrt() * weight
        normed = backend.ops.norm(x, backend.put(update), weights, backend.ops.plan_vectors([]))
        backend.check(normed, expected + bias if kind == "layer_norm" else expected)
        backend.check(x, total, x.dtype)


@pytest.mark.parametrize("has_bias", [False, True])
def test_heads_are_normalised_in_place(backend, has_bias):
    qkv, (weight, bias) = backend.randn(7, 6 * 20), torch.randn(2, 20)
    expected = qkv.double().view(7, 6, 20)
    heads = expected[:, 3:5]
    centred = heads - heads.mean(-1, keepdim=True) * has_bias
    heads.copy_(
        centred / (centred.square().mean(-1, keepdim=True) + 1e-2).sqrt() * weight + bias * has_bias
    )
    weights = NormWeights(backend.put(weight), backend.put(bias) if has_bias else None, 1e-2)
    backend.ops.norm_heads(
        qkv := backend.put(qkv), range(60, 100), weights, backend.ops.plan_vectors([])
    )
    backend.check(qkv, expected.flatten(1))


FORMULAS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (1 + (x / 2**0.5).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + ((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
}


@pytest.mark.parametrize("is_gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("function", FORMULAS)
def test_activate(backend, function, is_gated):
    for width in 101, 2100:
        gate, up = backend.randn(2, 7, width) * 4
        gate[0, :4], up[0, :4] = torch.tensor([-1e4, -90, 90, 1e4]), 1.5
        x = torch.cat([gate, up], dim=1) if is_gated else gate
        expected = FORMULAS[function](gate.double()) * (up if is_gated else 1)
        backend.check(backend.ops.activate(backend.put(x), function, is_gated), expected)


def attend(backend, cache, layout, qkv, scale, window=None, soft_cap=None, cos_sin=None):
    ops, qkv = backend.ops, backend.put(qkv)
    plan = ops.plan_attention(layout)
    ops.write_kv(qkv, backend.put(cos_sin), cache, plan)
    return ops.attention(qkv, cache, plan, scale, window, soft_cap)


@pytest.mark.parametrize(
    ("head_size", "rotated"), [(64, 64), (10, 10), (80, 32), (96, 96), (128, 96), (256, 256)]
)
def test_queries_and_keys_are_rotated(backend, head_size, rotated):
    qkv, angles = backend.randn(20, 8 * head_size), torch.randn(20, rotated // 2)
    turned = qkv.double().view(20, 8, head_size)
    halves = turned[:, :6, :rotated]
    pairs = torch.complex(*halves.chunk(2, dim=-1)) * torch.exp(1j * angles.double())[:, None]
    halves.copy_(torch.cat([pairs.real, pairs.imag], dim=-1))
    cache = backend.ops.allocate_kv(2, 16, 2, head_size, backend.dtype)
    layout, scale = layout_of(np.array([[1, 0]]), 16, [(0, 20)]), head_size**-0.5
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)
    out = attend(backend, cache, layout, qkv, scale, cos_sin=cos_sin)
    backend.check(out, attention_formula(turned.flatten(1), 4, 2, torch.float64, scale))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size", "window"),
    [
        (9, 3, 64, 16, None),
        (2, 2, 80, 32, None),
        (7, 1, 6, 1, 40),
        (2, 1, 96, 16, 1),
        (4, 2, 128, 5, 70),
    ],
)
def test_attention_over_scattered_blocks(
    backend, dtype, heads, kv_heads, head_size, block_size, window
):
    """Three steps: prompts, then chunks over a cached prefix beside decodes, then decodes."""
    if isinstance(backend, CudaBackend) and dtype != backend.dtype and head_size != 80:
        pytest.skip("one shape covers a cache of another type")
    if isinstance(backend, CudaBackend) and dtype == BF16 and not HAS_GPU:
        pytest.skip("needs a GPU")
    cuts = [(0, 1, 2, 3), (0, 16, 17, 18), (0, 133, 150, 151), (0, 1, 33, 34)]
    per_sequence = -(-151 // block_size)
    tables = np.random.default_rng(0).permutation(4 * per_sequence).reshape(4, per_sequence)
    cache = backend.ops.allocate_kv(tables.size, block_size, kv_heads, head_size, dtype)
    for stale in cache:
        stale.fill_(torch.nan)
    sequences = [backend.randn(cut[-1], (heads + 2 * kv_heads) * head_size) for cut in cuts]
    scale = 2 / head_size**0.5
    expected = [attention_formula(s, heads, kv_heads, dtype, scale, window) for s in sequences]
    for step in range(3):
        spans = [cut[step : step + 2] for cut in cuts]
        layout = layout_of(tables, block_size, spans)
        out = attend(backend, cache, layout, rows_of(sequences, spans), scale, window)
        backend.check(out, rows_of(expected, spans))


@pytest.mark.parametrize(("head_size", "soft_cap", "window"), [(20, 2, 9), (256, 50.0, None)])
def test_soft_capped_attention(backend, head_size, soft_cap, window):
    """A prompt and then a decode. One query's scores lie far beyond the cap, on both sides."""
    rows, scale = backend.randn(38, 4 * head_size), 2 / head_size**0.5
    rows[30, :head_size] *= 4096
    expected = attention_formula(rows, 2, 1, backend.dtype, scale, window, soft_cap)
    cache = backend.ops.allocate_kv(3, 16, 1, head_size, backend.dtype)
    for span in (0, 37), (37, 38):
        layout = layout_of(np.array([[2, 0, 1]]), 16, [span])
        out = attend(backend, cache, layout, rows[slice(*span)], scale, window, soft_cap)
        backend.check(out, expected[slice(*span)])


@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (20, None), (300, None), (None, 2)])
def test_decoding_a_long_context_beside_a_short_one(backend, window, soft_cap):
    """18 query heads share the key/value head, and scores reach past what float16 can hold."""
    sequences = [backend.randn(length, 20 * 16) for length in (700, 5)]
    expected = [
        attention_formula(s, 18, 1, backend.dtype, 0.25, window, soft_cap) for s in sequences
    ]
    for rows in sequences:
        rows[:, : 19 * 16] *= 128
    tables = np.random.default_rng(0).permutation(88).reshape(2, 44)
    ops, cache = backend.ops, backend.ops.allocate_kv(88, 16, 1, 16, backend.dtype)
    past, last = [(0, 699), (0, 4)], [(699, 700), (4, 5)]
    plan = ops.plan_attention(layout_of(tables, 16, past))
    ops.write_kv(backend.put(rows_of(sequences, past)), None, cache, plan)
    layout = layout_of(tables, 16, last)
    out = attend(backend, cache, layout, rows_of(sequences, last), 0.25 / 128**2, window, soft_cap)
    backend.check(out, rows_of(expected, last))


@pytest.mark.parametrize("column", [16, 32], ids=["key", "value"])
@pytest.mark.parametrize("value", [1e5, -1e5, torch.nan])
def test_cache_overflow_becomes_nan_only_for_rows_that_attend_to_it(backend, column, value):
    qkv = torch.rand(40, 48)
    qkv[3, column] = value
    cache = backend.ops.allocate_kv(4, 16, 1, 16, FP16)
    layout = layout_of(np.arange(4).reshape(2, 2), 16, [(0, 20)] * 2)
    out = attend(backend, cache, layout, qkv.to(backend.dtype), 1.0)
    assert out[3:20].isnan().any(dim=1).all()
    assert out[:3].isfinite().all()
    assert out[20:].isfinite().all()
