"""Speed from one thread to all, under a narrower instruction set, and beside a busy process."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

import torch

from benchmarks.arena import Arena
from benchmarks.report import print_table
from benchmarks.rounds import TOLERANCE, Speeds, largest_error, speeds_by_workload
from vllm_lora_kernels.cpu.target import TARGET

# torch and its libraries are narrowed too, as they would be on such a processor.
_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def run(arena: Arena) -> bool:
    max_threads = torch.get_num_threads()
    counts = sorted({max_threads, *(2**power for power in range(max_threads.bit_length()))})
    environments = {f"{TARGET.name}, {count}": _threads(count) for count in counts}
    if TARGET.name.startswith("AVX-512"):
        environments[f"AVX2, {max_threads}"] = _threads(max_threads) | _AVX2
    jobs = {w: [arena.fresh_job(w) for _ in range(arena.rounds)] for w in ("distinct", "single")}

    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(arena.start_engine(environment=environment))
            for name, environment in environments.items()
        }
        found = speeds_by_workload(jobs, engines, lambda *_: ())
        pair = {
            name: engines[name] for name in (f"{TARGET.name}, 1", f"{TARGET.name}, {max_threads}")
        }
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                jobs = {w: [arena.fresh_job(w) for _ in range(arena.rounds)] for w in jobs}
                beside = speeds_by_workload(jobs, pair, lambda *_: ())
            finally:
                busy.kill()
        checked = arena.small_job([None, 0, 1, 2])
        errors = {name: largest_error(engines[name], arena.reference, checked) for name in engines}

    def cells(name: str, speeds: dict[str, Speeds]) -> Iterator[str]:
        for workload in jobs:
            speed, alone = (
                median(speeds[workload][name]),
                median(found[workload][f"{TARGET.name}, 1"]),
            )
            yield from (f"{speed:.0f}", f"{speed / alone:.2f}x")

    print(f"{arena.describe()}\n")
    columns = [column for workload in jobs for column in (workload, "Over one thread")]
    print_table(
        ["Instructions, threads", *columns, "Largest error"],
        [
            *([name, *cells(name, found), f"{errors[name]:.4f}"] for name in engines),
            *([f"{name}, one core busy", *cells(name, beside), ""] for name in pair),
        ],
    )
    return max(errors.values()) <= TOLERANCE


def _threads(count: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(count), "MKL_NUM_THREADS": str(count)}
