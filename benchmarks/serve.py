"""The HTTP server beside the offline engine, and its latency under Poisson arrivals."""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.contenders import Engine, Peft, Remote, load_pretrained
from benchmarks.http_client import Reply, Served
from benchmarks.report import print_table, processor
from benchmarks.rounds import TOLERANCE, largest_error, speeds_by_round
from benchmarks.workloads import MODEL, OUTPUT_TOKENS, SETTINGS, Job, repeated_job, write_adapters

# Arrival rates, as shares of the rate at which the offline engine finishes requests.
OVERLOAD, LOADS = 4, (0.25, 0.75)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    from transformers import AutoConfig  # Each contender's process imports this module again.

    config = AutoConfig.from_pretrained(MODEL)
    make_job = partial(_job, config.vocab_size, random.Random(0))
    with tempfile.TemporaryDirectory() as scratch:
        folders = write_adapters(config, Path(scratch))
        offline = Remote(Engine, folders, SETTINGS)
        server = Remote(Served, folders, SETTINGS, Path(scratch) / "log")
        try:
            versions = ", ".join(f"{n} {version(n)}" for n in ("torch", "fastapi", "uvicorn"))
            print(f"{processor()}, {os.cpu_count()} cores; {versions}\n")
            header = ["Arrivals", "Offline", "Server", "Of offline", "Lowest and highest"]
            compare = partial(_compare, {"offline": offline, "server": server})
            at_once, speed = compare("32 at once", [make_job(1) for _ in range(rounds + 1)])
            capacity = speed / OUTPUT_TOKENS
            jobs = [make_job(2, OVERLOAD * capacity) for _ in range(rounds + 1)]
            print_table(header, [at_once, compare(f"64 at {OVERLOAD * capacity:.0f}/s", jobs)[0]])

            header = ["Requests/s", "Tokens/s", "First token, ms", "p99", "Between, ms", "p99"]
            rates = [load * capacity for load in LOADS]
            print_table(header, (_latencies(server, make_job(4, rate), rate) for rate in rates))
            reference = Remote(Peft, folders, partial(load_pretrained, "float32"))
            error = largest_error(server, reference, make_job(1))
        finally:
            server.call("close")
    print(f"Largest error of the server's log-probabilities: {error:.4f}, of {TOLERANCE} allowed.")
    return int(error > TOLERANCE)


def _job(vocab_size: int, rng: random.Random, repeats: int, rate: float | None = None) -> Job:
    """The distinct workload, so many times over, at so many requests a second."""
    job = repeated_job(vocab_size, rng, repeats)
    if rate is None:
        return job
    gaps = (rng.expovariate(rate) for _ in job.prompts[1:])
    return job._replace(arrivals=tuple(itertools.accumulate(gaps, initial=0)))


def _compare(contenders: dict[str, Remote], name: str, jobs: list[Job]) -> tuple[list[str], float]:
    """A row, and the offline speed. The offline engine has all of a job's requests at once."""
    offline, served = speeds_by_round(name, contenders, jobs).values()
    ratios = [ours / theirs for ours, theirs in zip(served, offline, strict=True)]
    medians = [f"{statistics.median(speeds):.0f}" for speeds in (offline, served)]
    spread = f"{min(ratios):.0%}, {max(ratios):.0%}"
    return [name, *medians, f"{statistics.median(ratios):.0%}", spread], statistics.median(offline)


def _latencies(server: Remote, job: Job, rate: float) -> list[str]:
    replies: list[Reply]
    replies, seconds = server.call("replies", job)
    first = [reply.times[0] - reply.sent for reply in replies]
    between = [b - a for reply in replies for a, b in itertools.pairwise(reply.times)]
    cuts = [statistics.quantiles(times, n=100, method="inclusive") for times in (first, between)]
    speed = sum(len(reply.times) for reply in replies) / seconds
    return [f"{rate:.1f}", f"{speed:.0f}", *(f"{1000 * c[p]:.0f}" for c in cuts for p in (49, 98))]


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    sys.exit(main())
