"""Time each workload with the contenders interleaved, check accuracy, and print a table."""

import argparse
import os
import random
import statistics
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.contenders import Engine, Peft, Remote, load_pretrained
from benchmarks.report import print_table, processor
from benchmarks.rounds import TOLERANCE, largest_error, speeds_by_round
from benchmarks.workloads import (
    MODEL,
    SETTINGS,
    WORKLOADS,
    fresh_job,
    write_adapters,
)

OURS, REFERENCE = "vllm-lora", "PEFT float32"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--no-bfloat16-peer",
        action="store_true",
        help="Skip PEFT in bfloat16, which is very slow on processors without its instructions.",
    )
    args = parser.parse_args()

    # Imported here because each contender's process imports this module again.
    import torch
    from transformers import AutoConfig

    from benchmarks.limit import limit_tokens_per_second, measure_machine

    config, rng = AutoConfig.from_pretrained(MODEL), random.Random(0)
    machine, rows, worst_error = measure_machine(), [], 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folders = write_adapters(config, Path(scratch))
        contenders = {OURS: Remote(Engine, folders, SETTINGS)}
        for dtype in ["float32"] if args.no_bfloat16_peer else ["float32", "bfloat16"]:
            contenders[f"PEFT {dtype}"] = Remote(Peft, folders, partial(load_pretrained, dtype))
        for workload in args.workloads:
            jobs = [fresh_job(workload, config.vocab_size, rng) for _ in range(args.rounds + 2)]
            rounds = speeds_by_round(workload, contenders, jobs[1:])
            speeds = {name: statistics.median(each) for name, each in rounds.items()}
            error = largest_error(contenders[OURS], contenders[REFERENCE], jobs[0])
            worst_error = max(worst_error, error)
            limit = limit_tokens_per_second(machine, config, jobs[0])
            ours, *peers = speeds.values()
            ratios = f"{ours / max(peers):.1f}x", f"{limit:.0f}", f"{ours / limit:.0%}"
            rows.append([workload, *(f"{s:.0f}" for s in speeds.values()), *ratios, f"{error:.4f}"])

    versions = ", ".join(f"{n} {version(n)}" for n in ("torch", "numba", "transformers", "peft"))
    print(f"{processor()}, {torch.get_num_threads()} threads; {versions}")
    print(f"F = {machine.flops / 1e9:.0f} GFLOP/s, B = {machine.bandwidth / 1e9:.0f} GB/s\n")
    header = ["Workload", *contenders, "Over best PEFT", "Limit", "Of limit", "Largest error"]
    print_table(header, rows)
    print(f"Peak resident memory of {OURS}: {contenders[OURS].peak_resident_bytes / 1e9:.2f} GB")
    if worst_error > TOLERANCE:
        print(f"FAILED: log-probabilities differ from PEFT's by more than {TOLERANCE}.")
    return int(worst_error > TOLERANCE)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    sys.exit(main())
