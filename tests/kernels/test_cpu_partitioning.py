"""However the CPU kernels partition and order their work, a row gets the same bits."""

import random

import pytest
import torch

from tests.kernels.backends import Backend, lora_problem
from vllm_lora_kernels.cpu import CpuOps
from vllm_lora_kernels.ops import Slices


@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_cpu_lora_for_any_segments_and_threads(seed, may_round):
    rng, backend = random.Random(seed), Backend(CpuOps(1, may_round))
    torch.manual_seed(seed)
    cases, row = [], 0
    for _ in range(rng.choice([1, 3, 20])):
        start = row + rng.choice([0, 0, 2])
        row = start + rng.choice([1, 1, 1, 2, 8, 9, 17, 60])
        cases.append((start, row, rng.choices([0, 1, 16, 70], k=4), torch.bfloat16, 0.5))
    x = backend.randn(row, rng.choice([40, 800, 1700]))
    if may_round:
        x[::3, rng.randrange(x.shape[1])] *= 1000
    segments, bounds, update = lora_problem(backend, x, [8, 200, 33, 64], cases)
    weight = (torch.randn(bounds[-1], x.shape[1]) / x.shape[1] ** 0.5).bfloat16()
    packed = backend.ops.pack(weight)

    def project(ops, rows, chosen):
        return ops.project(rows, packed, None, Slices(1, bounds), ops.plan_lora(chosen))

    y = project(backend.ops, x, segments)
    # `test_integers.py` bounds the rounding.
    base = project(backend.ops, x, []).double() if may_round else x.double() @ weight.double().T
    if may_round:
        assert (y - base - update).norm() <= 1e-5 * y.norm()
    else:
        backend.check(y, base + update)
    for threads in 2, 3, 7:
        assert torch.equal(project(CpuOps(threads), x, segments), y)
    for segment in segments:
        alone = project(backend.ops, x[segment.start][None], [segment._replace(start=0, stop=1)])
        assert torch.equal(alone[0], y[segment.start])
