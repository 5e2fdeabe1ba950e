"""Time each workload with the contenders interleaved, check accuracy, and print a table."""

import argparse
import os
import platform
import random
import statistics
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.contenders import Engine, Peft, Remote, load_pretrained
from benchmarks.report import print_table
from benchmarks.workloads import MODEL, WORKLOADS, Job, fresh_job, tokens_per_second, write_adapters

TOLERANCE = 0.05
# vllm-lora runs at its defaults, but for the size of the KV cache.
SETTINGS = {"model": MODEL, "device": "cpu", "kv_cache_memory_bytes": 256 * 2**20}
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
            speeds = _median_speeds(workload, contenders, jobs[1:])
            error = _largest_error(contenders[OURS], contenders[REFERENCE], jobs[0])
            worst_error = max(worst_error, error)
            limit = limit_tokens_per_second(machine, config, jobs[0])
            ours, *peers = speeds.values()
            ratios = f"{ours / max(peers):.1f}x", f"{limit:.0f}", f"{ours / limit:.0%}"
            rows.append([workload, *(f"{s:.0f}" for s in speeds.values()), *ratios, f"{error:.4f}"])

    versions = ", ".join(f"{n} {version(n)}" for n in ("torch", "numba", "transformers", "peft"))
    print(f"{_processor()}, {torch.get_num_threads()} threads; {versions}")
    print(f"F = {machine.flops / 1e9:.0f} GFLOP/s, B = {machine.bandwidth / 1e9:.0f} GB/s\n")
    header = ["Workload", *contenders, "Over best PEFT", "Limit", "Of limit", "Largest error"]
    print_table(header, rows)
    print(f"Peak resident memory of {OURS}: {contenders[OURS].peak_resident_bytes / 1e9:.2f} GB")
    if worst_error > TOLERANCE:
        print(f"FAILED: log-probabilities differ from PEFT's by more than {TOLERANCE}.")
    return int(worst_error > TOLERANCE)


def _median_speeds(
    workload: str, contenders: dict[str, Remote], jobs: list[Job]
) -> dict[str, float]:
    """Output tokens per second, prefill included. The first job is a warm-up."""
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for job in jobs:
        for name, contender in contenders.items():
            speeds[name].append(tokens_per_second(job, *contender.call("generate", job)))
            print(f"{workload}, {name}: {speeds[name][-1]:.1f} tokens/s", file=sys.stderr)
    return {name: statistics.median(rounds[1:]) for name, rounds in speeds.items()}


def _largest_error(ours: Remote, reference: Remote, job: Job) -> float:
    """Over every output token: how far our log-probability is from PEFT's for that token, and
    unless it is a beam's, from PEFT's for its own greedy choice."""
    samples, _ = ours.call("generate_with_logprobs", job)
    errors = []
    for prompt, adapter, (tokens, logprobs) in zip(job.prompts, job.adapters, samples, strict=True):
        same, likeliest = reference.call("score", prompt, tokens, adapter)[0]
        for expected in [same] if job.beam_width > 1 else [same, likeliest]:
            errors += [abs(a - b) for a, b in zip(logprobs, expected, strict=True)]
    return max(errors)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} (family {fields['cpu family']})" if "cpu family" in fields else name


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    sys.exit(main())
