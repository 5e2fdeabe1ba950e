"""Compile every launch configuration for one architecture, and print what the compiler made.

    TRITON_INTERPRET=0 python -m tests.cuda.compile_all 90

The launches come from the real engine and `CudaOps` on a simulated GPU, so each kernel is
specialised exactly as it is when served.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.cuda.large_model import H100, large_adapter, large_llm
from tests.cuda.simulator import SimulatedCuda
from tests.support import greedy
from vllm_lora_kernels.cuda.gpu import Gpu
from vllm_lora_kernels.cuda.ops import CudaOps
from vllm_lora_kernels.cuda.pool import AdapterPool, PooledAdapter, PoolShape
from vllm_lora_kernels.ops import Nonlinearity, NormWeights, PagedLayout, Segment, Slices

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
# Activations, then the cache and adapters. Every other mixed pair takes the last one's path.
TYPES = [(BF16, BF16), (FP16, FP16), (FP32, FP32), (BF16, FP32)]
# Query heads, key/value heads, their size, how much of it turns, and a soft cap: each tile size,
# padded and not.
HEADS = [
    (9, 3, 64, 64, None),
    (9, 3, 64, 0, None),  # As in GPT-2.
    (32, 32, 80, 32, None),  # Phi-2
    (32, 32, 96, 96, None),  # Phi-3
    (32, 8, 128, 128, None),
    (32, 8, 128, 96, None),  # As in Phi-4-mini.
    (32, 8, 128, 128, 50.0),  # As in Gemma 2 27B.
    (16, 8, 256, 256, None),
    (16, 8, 256, 256, 50.0),  # Gemma 2 9B
]


class Compiler:
    def __init__(self, architecture):
        target = GPUTarget("cuda", architecture, 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target,
                get_current_device=lambda: 0,
                get_current_stream=lambda device: 0,
            )
        )
        self.reports, self.case = {}, ""

    def __call__(self, kernel, *arguments, warmup, **options):
        compiled = kernel.run(*arguments, warmup=True, **options)
        if id(compiled) not in self.reports:
            ptx = compiled.asm["ptx"]
            self.reports[id(compiled)] = {
                "kernel": compiled.name,
                "case": self.case,
                "architecture": compiled.metadata.target.arch,
                "options": {key: value for key, value in options.items() if key != "grid"},
                "shared_bytes": compiled.metadata.shared,
                "tensor_cores": "mma" in ptx,
                "tf32": "tf32" in ptx,
                "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
                "narrow_accesses": len(re.findall(r"(ld|st)\.global\.b16", ptx)),
                **_resources(compiled.asm["cubin"]),
            }


def _resources(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled_bytes": int(stack)}


def serve(compiler, folder):
    compiler.case = "start-up"
    llm = large_llm(folder, max_num_seqs=40)
    compiler.case = "serving"
    adapters = [None, *(large_adapter(folder / str(rank), rank) for rank in (1, 16, 48, 512))]
    for lengths in [1], [16], [3000, 7, 33], [700] * 17:
        for chosen in *adapters, [adapters[index % 5] for index in range(len(lengths))]:
            llm.reset_prefix_cache()
            llm.generate([[5] * n for n in lengths], greedy(2), lora_request=chosen, use_tqdm=False)


def launch_everything(compiler, gpu, dtype, stored):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=gpu.device)

    compiler.case = f"{dtype} with {stored}"
    shape = PoolShape.within(2**34, stored, [(4096, 4096), (4096, 1024)], 8)
    ops = CudaOps(gpu, dtype, AdapterPool(shape, gpu))
    for rows, rank in (1, 16), (500, 16), (500, 512):
        plan = ops.plan_lora([Segment(0, rows, PooledAdapter(0, rank, -1), 1.0)])
        ops.project(
            empty(rows, 4096), empty(4096, 4096), None, Slices(0, np.array([0, 4096])), plan
        )
    for width in 576, 4096, 8192:
        stream, vector = empty(3, width, dtype=FP32), empty(width, dtype=FP32)
        for x, update in (stream, None), (stream, empty(3, width)), (empty(3, width), None):
            for bias in None, vector:
                ops.norm(x, update, NormWeights(vector, bias, 1e-5), ())
        ops.activate(empty(3, 2 * width), "silu", True)
    ops.norm(empty(3, 128), None, NormWeights(empty(128, dtype=FP32), None, 1e-5), ())  # Of heads.
    ops.norm(empty(3, 80), None, NormWeights(*[empty(80, dtype=FP32)] * 2, 1e-5), ())
    for function in get_args(Nonlinearity):
        for is_gated in False, True:
            ops.activate(empty(3, 4096 * (1 + is_gated)), function, is_gated)
    positions, tables = np.array([0, 1, 999]), np.zeros((2, 63), np.int64)
    plan = ops.plan_attention(PagedLayout(np.array([0, 2, 3]), positions, positions, tables))
    for heads, kv_heads, size, turning, soft_cap in HEADS:
        qkv = empty(3, (heads + 2 * kv_heads) * size)
        cache = ops.allocate_kv(64, 16, kv_heads, size, stored)
        ops.write_kv(qkv, empty(3, turning, dtype=FP32) if turning else None, cache, plan)
        ops.attention(qkv, cache, plan, 0.1, None, soft_cap)


def main():
    compiler = Compiler(int(sys.argv[1]))
    with pytest.MonkeyPatch.context() as monkeypatch, tempfile.TemporaryDirectory() as folder:
        cuda = SimulatedCuda(monkeypatch, "meta", **H100)
        cuda.run_kernel = compiler
        serve(compiler, Path(folder))
        for types in TYPES:
            launch_everything(compiler, Gpu(cuda.device), *types)
    for report in compiler.reports.values():
        print(json.dumps(report))


if __name__ == "__main__":
    main()
