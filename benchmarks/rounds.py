"""Interleaved rounds of timing, and the accuracy check that goes with them."""

import sys
from collections.abc import Callable, Collection, Mapping

from benchmarks.contenders import Contender, Remote
from benchmarks.results import OURS
from benchmarks.workloads import Job, tokens_per_second, warm_up_job

TOLERANCE = 0.02
BEATEN_BELOW = 0.75

Speeds = dict[str, list[float]]  # Each contender's output tokens per second, by round.


def speeds_by_round(workload: str, contenders: Mapping[str, Contender], jobs: list[Job]) -> Speeds:
    """Output tokens per second, prefill included. The first job is a warm-up."""
    speeds: Speeds = {name: [] for name in contenders}
    for job in jobs:
        for name, contender in contenders.items():
            speeds[name].append(_speed(workload, name, contender, job))
    return {name: rounds[1:] for name, rounds in speeds.items()}


def speeds_by_workload(
    jobs: Mapping[str, list[Job]],
    contenders: Mapping[str, Contender],
    sitting_out: Callable[[str, dict[str, float]], Collection[str]],
    only_ours: Collection[str] = (),
) -> dict[str, Speeds]:
    """Time the contenders. In a round each runs all the workloads in a row, so that these too can
    be compared. `sitting_out` sees a workload's first speeds, and names who runs it no more."""
    speeds: dict[str, Speeds] = {
        workload: {name: [] for name in contenders if name == OURS or workload not in only_ours}
        for workload in jobs
    }
    for workload, (first, *_) in jobs.items():
        for name in speeds[workload]:
            contenders[name].call("generate", warm_up_job(first))
    for index, in_round in enumerate(zip(*jobs.values(), strict=True)):
        for name, contender in contenders.items():
            for (workload, found), job in zip(speeds.items(), in_round, strict=True):
                out = sitting_out(workload, {n: found[n][0] for n in found}) if index else ()
                if name in found and name not in out:
                    found[name].append(_speed(workload, name, contender, job))
    return speeds


def clearly_beaten(speeds: Mapping[str, float]) -> set[str]:
    return {name for name in speeds if speeds[name] < BEATEN_BELOW * max(speeds.values())}


def largest_error(ours: Contender, reference: Remote, job: Job, greedy: bool = True) -> float:
    """The largest gap between our log-probability of an output token and PEFT's for that token or,
    if `greedy` and it is not a beam's, PEFT's for its own greedy choice."""
    samples, _ = ours.call("generate_with_logprobs", job)
    errors = []
    for prompt, adapter, (tokens, logprobs) in zip(job.prompts, job.adapters, samples, strict=True):
        same, likeliest = reference.call("score", prompt, tokens, adapter)[0]
        for expected in [same, likeliest] if greedy and job.beam_width == 1 else [same]:
            errors += [abs(a - b) for a, b in zip(logprobs, expected, strict=True)]
    return max(errors)


def _speed(workload: str, name: str, contender: Contender, job: Job) -> float:
    speed = tokens_per_second(job, *contender.call("generate", job))
    print(f"{workload}, {name}: {speed:.1f} tokens/s", file=sys.stderr)
    return speed
