"""Time each workload with the contenders interleaved, check accuracy, and print a table."""

import argparse
import os
import platform
import random
import statistics
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.contenders import Ours, Peft, Remote
from benchmarks.workloads import MODEL, OUTPUT_TOKENS, WORKLOADS, Job, fresh_job, write_adapters

TOLERANCE = 0.05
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
        contenders = {OURS: Remote(Ours, folders), REFERENCE: Remote(Peft, folders, "float32")}
        if not args.no_bfloat16_peer:
            contenders["PEFT bfloat16"] = Remote(Peft, folders, "bfloat16")
        for workload in args.workloads:
            jobs = [fresh_job(workload, config.vocab_size, rng) for _ in range(args.rounds + 2)]
            speeds = _median_speeds(workload, contenders, jobs[1:])
            error = _largest_error(contenders[OURS], contenders[REFERENCE], jobs[0])
            worst_error = max(worst_error, error)
            limit = limit_tokens_per_second(machine, config, WORKLOADS[workload])
            ours, *peers = speeds.values()
            ratios = f"{ours / max(peers):.1f}x", f"{limit:.0f}", f"{ours / limit:.0%}"
            rows.append([workload, *(f"{s:.0f}" for s in speeds.values()), *ratios, f"{error:.4f}"])

    versions = ", ".join(f"{n} {version(n)}" for n in ("torch", "numba", "transformers", "peft"))
    print(f"{_processor()}, {torch.get_num_threads()} threads; {versions}")
    print(f"F = {machine.flops / 1e9:.0f} GFLOP/s, B = {machine.bandwidth / 1e9:.0f} GB/s\n")
    header = ["Workload", *contenders, "Over best PEFT", "Limit", "Of limit", "Largest error"]
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(f"\nPeak resident memory of {OURS}: {contenders[OURS].peak_resident_bytes / 1e9:.2f} GB")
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
            outputs, seconds = contender.call("generate", job)
            if [len(output) for output in outputs] != [OUTPUT_TOKENS] * len(job.prompts):
                raise RuntimeError(f"{name} did not produce {OUTPUT_TOKENS} tokens per request.")
            speeds[name].append(len(outputs) * OUTPUT_TOKENS / seconds)
            print(f"{workload}, {name}: {speeds[name][-1]:.1f} tokens/s", file=sys.stderr)
    return {name: statistics.median(rounds[1:]) for name, rounds in speeds.items()}


def _largest_error(ours: Remote, reference: Remote, job: Job) -> float:
    """Over every output token: how far our log-probability is from PEFT's for that token, and
    from PEFT's for its own greedy choice."""
    samples, _ = ours.call("generate_with_logprobs", job)
    errors = []
    for prompt, adapter, (tokens, logprobs) in zip(job.prompts, job.adapters, samples, strict=True):
        for expected in reference.call("score", prompt, tokens, adapter)[0]:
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
