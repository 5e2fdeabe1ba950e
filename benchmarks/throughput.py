"""Our engine and its peers on the same jobs."""

from collections.abc import Mapping
from contextlib import ExitStack
from statistics import median

from benchmarks.arena import Arena
from benchmarks.contenders import Contender
from benchmarks.limit import limit_tokens_per_second
from benchmarks.results import LLAMA_CPP, OURS, Result
from benchmarks.rounds import clearly_beaten, largest_error, speeds_by_workload
from benchmarks.workloads import LONG_REQUESTS, NUM_ADAPTERS, Job, long_job

# The workloads of a group share their contenders and their rounds.
GROUPS = ("base", "identical", "distinct", "single"), ("long",), ("beams",)
_ALWAYS_BESIDE_LLAMA_CPP = "base", "identical", "single"
_LONG_CACHE_BYTES = 2**30


def compare(arena: Arena, workloads: list[str]) -> dict[str, Result]:
    """Time our engine and its peers on `workloads`, which are from one of `GROUPS`."""
    jobs = {w: [_job(arena, w) for _ in range(arena.rounds)] for w in workloads}
    sample = jobs[workloads[0]][0]
    context = len(sample.prompts[0]) + sample.output_tokens
    chosen = [peer for peer in arena.peers if sample.beam_width == 1 or peer.searches_beams]
    setting = "; ".join([arena.describe(), *dict.fromkeys(peer.version() for peer in chosen)])
    settings = {"kv_cache_memory_bytes": _LONG_CACHE_BYTES} if "long" in workloads else {}

    with ExitStack() as stack:
        ours = stack.enter_context(arena.start_engine(**settings))
        others = {peer.name: stack.enter_context(peer.start(arena, context)) for peer in chosen}
        speeds = speeds_by_workload(jobs, {OURS: ours} | others, sitting_out)
        results = {}
        for workload in workloads:
            checked = _job(arena, workload, long_requests=1)
            errors = {OURS: largest_error(ours, arena.reference, checked)}
            if workload in ("base", "identical", "distinct"):
                errors |= _peer_errors(arena, others, checked)
            limit = limit_tokens_per_second(arena.machine, arena.config, jobs[workload][0])
            share = None
            if "base" in speeds and workload in ("identical", "distinct"):
                share = median(speeds[workload][OURS]) / median(speeds["base"][OURS])
            results[workload] = Result(speeds[workload], errors, limit, share, setting)
    return results


def sitting_out(workload: str, first_speeds: Mapping[str, float]) -> set[str]:
    """Peers that more rounds could not make the best. Our own speed has no say in it."""
    beaten = clearly_beaten({name: speed for name, speed in first_speeds.items() if name != OURS})
    return beaten - {LLAMA_CPP} if workload in _ALWAYS_BESIDE_LLAMA_CPP else beaten


def _job(arena: Arena, workload: str, long_requests: int = LONG_REQUESTS) -> Job:
    if workload == "long":
        return long_job(arena.config.vocab_size, arena.rng, long_requests)
    return arena.fresh_job(workload)


def _peer_errors(arena: Arena, peers: Mapping[str, Contender], job: Job) -> dict[str, float]:
    """Each peer's largest error. No tolerance applies, but a wrong or missing adapter shows."""
    small = arena.small_job(job.adapters[:: NUM_ADAPTERS // 4])
    return {
        name: largest_error(peer, arena.reference, small, greedy=False)
        for name, peer in peers.items()
        if peer is not arena.reference
    }
