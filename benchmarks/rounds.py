"""Interleaved rounds of timing, and the accuracy check that goes with them."""

import sys

from benchmarks.contenders import Remote
from benchmarks.workloads import Job, tokens_per_second

TOLERANCE = 0.05


def speeds_by_round(
    workload: str, contenders: dict[str, Remote], jobs: list[Job]
) -> dict[str, list[float]]:
    """Output tokens per second, prefill included. The first job is a warm-up."""
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for job in jobs:
        for name, contender in contenders.items():
            speeds[name].append(tokens_per_second(job, *contender.call("generate", job)))
            print(f"{workload}, {name}: {speeds[name][-1]:.1f} tokens/s", file=sys.stderr)
    return {name: rounds[1:] for name, rounds in speeds.items()}


def largest_error(ours: Remote, reference: Remote, job: Job) -> float:
    """Over every output token: how far our log-probability is from PEFT's for that token, and
    unless it is a beam's, from PEFT's for its own greedy choice."""
    samples, _ = ours.call("generate_with_logprobs", job)
    errors = []
    for prompt, adapter, (tokens, logprobs) in zip(job.prompts, job.adapters, samples, strict=True):
        same, likeliest = reference.call("score", prompt, tokens, adapter)[0]
        for expected in [same] if job.beam_width > 1 else [same, likeliest]:
            errors += [abs(a - b) for a, b in zip(logprobs, expected, strict=True)]
    return max(errors)
