"""A model of 1.7 billion weights, with 8 requests at once."""

from contextlib import closing
from statistics import median

from benchmarks.arena import Arena
from benchmarks.contenders import Contender
from benchmarks.limit import decode_bytes
from benchmarks.report import print_table
from benchmarks.results import OURS, figure
from benchmarks.rounds import TOLERANCE, largest_error, speeds_by_workload
from benchmarks.workloads import OUTPUT_TOKENS, PROMPT_TOKENS, Job

MID_SIZE_MODEL, NUM_REQUESTS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 8
_WORKLOADS = "base", "distinct", "single"


def run(small: Arena) -> bool:
    """Memory holds one peer at a time, so each is timed in turn with rounds of our own."""
    with (
        Arena(small.rounds, small.peers, MID_SIZE_MODEL, NUM_REQUESTS) as arena,
        arena.start_engine(kv_cache_memory_bytes=2**30) as ours,
    ):
        print(f"{arena.describe()}\n")
        rows = []
        for peer in (peer for peer in arena.peers if peer.engine != "PEFT"):
            with peer.start(arena, PROMPT_TOKENS + OUTPUT_TOKENS) as other:
                rows.append([peer.name, *_compare(arena, ours, other)])
        print_table(
            ["Output tokens/s: ours, and", *_WORKLOADS], rows or [["", *_compare(arena, ours)]]
        )
        share = median(_share_of_bandwidth(arena, ours) for _ in range(arena.rounds))
        print(f"The decode steps of `single` read at {share:.0%} of the memory bandwidth.")
        with closing(arena.reference) as reference:
            error = largest_error(
                ours, reference, arena.small_job([None, *range(NUM_REQUESTS)][:NUM_REQUESTS])
            )
    print(f"Largest error of the log-probabilities: {error:.4f}, of {TOLERANCE} allowed.\n")
    return error <= TOLERANCE


def _compare(arena: Arena, ours: Contender, other: Contender | None = None) -> list[str]:
    jobs = {w: [_job(arena, w) for _ in range(arena.rounds)] for w in _WORKLOADS}
    contenders = {OURS: ours} | ({"peer": other} if other else {})
    cells = []
    for speeds in speeds_by_workload(jobs, contenders, lambda *_: ()).values():
        own, *theirs = map(median, speeds.values())
        cells.append(figure(own) + "".join(f", {figure(s)} ({own / s:.2f}x)" for s in theirs))
    return cells


def _job(arena: Arena, workload: str) -> Job:
    job = arena.fresh_job(workload)
    return job._replace(prompts=job.prompts[:NUM_REQUESTS], adapters=job.adapters[:NUM_REQUESTS])


def _share_of_bandwidth(arena: Arena, ours: Contender) -> float:
    """The steps' time is that of a request, less that of one with a single output token."""
    whole = ours.call("generate", _job(arena, "single"))[1]
    prompt = ours.call("generate", _job(arena, "single")._replace(output_tokens=1))[1]
    num_bytes = decode_bytes(arena.config, [0], PROMPT_TOKENS + OUTPUT_TOKENS / 2)
    return num_bytes * (OUTPUT_TOKENS - 1) / (whole - prompt) / arena.machine.bandwidth
