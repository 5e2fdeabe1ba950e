"""The HTTP server: its latency under Poisson arrivals and during a load, and its throughput."""

import argparse
import itertools
import math
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.contenders import Engine, Peft, Remote, load_pretrained
from benchmarks.http_client import Load, Reply, Served, Window
from benchmarks.report import print_table, processor
from benchmarks.results import OURS
from benchmarks.rounds import TOLERANCE, largest_error, speeds_by_round
from benchmarks.workloads import (
    NUM_ADAPTERS,
    OUTPUT_TOKENS,
    RANK,
    SETTINGS,
    Job,
    repeated_job,
    tokens_per_second,
    warm_up_job,
    write_adapters,
)

if TYPE_CHECKING:  # Each contender's process imports this module again.
    from benchmarks.arena import Arena
    from benchmarks.peers.lineup import Peer

# Arrival rates, as shares of the rate at which requests finish when 32 come at once. A lighter load
# takes longer, so it repeats the distinct workload fewer times.
OVERLOAD, REPEATS_BY_LOAD = 4, {0.25: 2, 0.75: 4}
NUM_STREAMS, STREAM_TOKENS, NUM_COLD, NUM_CHECKED = 8, 1024, 4, 8


class Bench(NamedTuple):
    server: Remote
    warm: list[str]  # The folders of the adapters that it holds from the start.
    cold: list[str]
    make_job: Callable[..., Job]
    rounds: int
    peers: Sequence["Peer"]


def arrivals(bench: Bench) -> None:
    """Report latency under Poisson arrivals. Peers get the same ones, at the lighter load only."""
    from benchmarks.peers.servers import SERVERS

    job = bench.make_job(1)
    capacity = tokens_per_second(job, *bench.server.call("generate", job)) / OUTPUT_TOKENS
    rates = {load * capacity: repeats for load, repeats in REPEATS_BY_LOAD.items()}
    jobs = {rate: bench.make_job(repeats, rate) for rate, repeats in rates.items()}
    rows = [_row(OURS, rate, bench.server.call("replies", jobs[rate])[0]) for rate in rates]
    for peer in (peer for peer in bench.peers if peer.engine in SERVERS):
        with SERVERS[peer.engine](bench.warm, peer.dtype) as client:
            client.replies(warm_up_job(job))
            rows.append(_row(peer.name, min(rates), client.replies(jobs[min(rates)])))
    header = ["Server", "Requests/s", "Tokens/s", "First token, ms", "p99", "Between, ms", "p99"]
    print_table(header, rows)


def cold_loads(bench: Bench) -> None:
    """Report inter-token latency while adapters load, beside an equally long time after each load.
    Neither has a prefill."""
    idle: list[Load] = bench.server.call("load_while_idle", bench.cold)[0]
    replies, loads = [], []
    for _ in range(bench.rounds):
        job = _first(NUM_STREAMS, bench.make_job(1))._replace(output_tokens=STREAM_TOKENS)
        own_replies, own_loads = bench.server.call("load_while_streaming", bench.cold, job)[0]
        replies += own_replies
        loads += own_loads
    quiet = _percentiles(_gaps(replies, [load.quiet for load in loads]))
    during = _percentiles(_gaps(replies, [load.busy for load in loads]))
    times = _median_seconds(idle), _median_seconds(loads), *quiet, *during
    row = [str(len(loads)), *(f"{1000 * seconds:.1f}" for seconds in times)]
    header = ["Loads", "Load when idle, ms", "Under traffic", "Between tokens, ms", "p99"]
    header += ["During a load", "p99", "Rise of p99"]
    print_table(header, [[*row, f"{during[1] / quiet[1] - 1:+.0%}"]])


def beside_offline(bench: Bench) -> None:
    header = ["Arrivals", "Offline", "Server", "Of offline", "Lowest and highest"]
    with closing(Remote(Engine, bench.warm, SETTINGS)) as offline:
        compare = partial(_compare, {"offline": offline, "server": bench.server})
        at_once, speed = compare("32 at once", [bench.make_job(1) for _ in range(bench.rounds + 1)])
        rate = OVERLOAD * speed / OUTPUT_TOKENS
        jobs = [bench.make_job(2, rate) for _ in range(bench.rounds + 1)]
        print_table(header, [at_once, compare(f"64 at {rate:.0f}/s", jobs)[0]])


PARTS = {"arrivals": arrivals, "loads": cold_loads, "offline": beside_offline}
USUAL_PARTS = "arrivals", "loads"


def run(arena: "Arena", parts: Sequence[str] = USUAL_PARTS) -> bool:
    """Run these parts of the server benchmark. Returns whether the accuracy check passed."""
    config = arena.config
    make_job = partial(_job, config.vocab_size, random.Random(0))
    versions = ", ".join(f"{n} {version(n)}" for n in ("torch", "fastapi", "uvicorn"))
    print(f"{processor()}, {os.cpu_count()} cores; {versions}\n")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        # No cold adapter has the shapes of another, or of those that the server holds.
        ranks = [RANK] * NUM_ADAPTERS + [RANK + 1 + index for index in range(NUM_COLD)]
        folders = write_adapters(config, Path(scratch), ranks=ranks)
        warm, cold = folders[:NUM_ADAPTERS], folders[NUM_ADAPTERS:]
        server = stack.enter_context(closing(Remote(Served, warm, SETTINGS, Path(scratch) / "log")))
        stack.callback(server.call, "close")
        server.call("generate", _first(NUM_STREAMS, make_job(1))._replace(output_tokens=8))
        for part in parts:
            PARTS[part](Bench(server, warm, cold, make_job, arena.rounds, arena.peers))
        peft = Remote(Peft, warm[:NUM_CHECKED], partial(load_pretrained, "float32"))
        stack.callback(peft.close)
        error = largest_error(server, peft, _first(NUM_CHECKED, make_job(1)))
    print(f"Largest error of the log-probabilities: {error:.4f}, of {TOLERANCE} allowed.\n")
    return error <= TOLERANCE


def _job(vocab_size: int, rng: random.Random, repeats: int, rate: float | None = None) -> Job:
    """The distinct workload `repeats` times over, at `rate` requests a second."""
    job = repeated_job(vocab_size, rng, repeats)
    if rate is None:
        return job
    gaps = (rng.expovariate(rate) for _ in job.prompts[1:])
    return job._replace(arrivals=tuple(itertools.accumulate(gaps, initial=0)))


def _first(count: int, job: Job) -> Job:
    return job._replace(prompts=job.prompts[:count], adapters=job.adapters[:count])


def _compare(contenders: dict[str, Remote], name: str, jobs: list[Job]) -> tuple[list[str], float]:
    """A table row, and the speed of the offline engine, which has all requests at once."""
    offline, served = speeds_by_round(name, contenders, jobs).values()
    ratios = [ours / theirs for ours, theirs in zip(served, offline, strict=True)]
    medians = [f"{statistics.median(speeds):.0f}" for speeds in (offline, served)]
    spread = f"{min(ratios):.0%}, {max(ratios):.0%}"
    return [name, *medians, f"{statistics.median(ratios):.0%}", spread], statistics.median(offline)


def _row(server: str, rate: float, replies: list[Reply]) -> list[str]:
    first = _percentiles(reply.times[0] - reply.sent for reply in replies)
    between = _percentiles(_gaps(replies, [(-math.inf, math.inf)]))
    seconds = max(reply.times[-1] for reply in replies) - replies[0].sent
    speed = len(replies) * OUTPUT_TOKENS / seconds  # llama.cpp streams no half of a character.
    times = [f"{1000 * time:.0f}" for time in (*first, *between)]
    return [server, f"{rate:.1f}", f"{speed:.0f}", *times]


def _gaps(replies: list[Reply], windows: list[Window]) -> Iterator[float]:
    """The times between two tokens that overlap one of the windows."""
    for reply in replies:
        for before, after in itertools.pairwise(reply.times):
            if any(before < end and start < after for start, end in windows):
                yield after - before


def _percentiles(times: Iterable[float]) -> tuple[float, float]:
    """The median and p99."""
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    return cuts[49], cuts[98]


def _median_seconds(loads: list[Load]) -> float:
    return statistics.median(load.busy[1] - load.busy[0] for load in loads)


if __name__ == "__main__":
    from benchmarks.arena import Arena

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=USUAL_PARTS)
    args = parser.parse_args()
    sys.exit(not run(Arena(args.rounds), args.parts))
