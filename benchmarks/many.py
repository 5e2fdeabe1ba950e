"""Throughput and memory when requests draw on far more adapters than the pool holds."""

import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from benchmarks.contenders import Contender, Engine, Peft, Remote, load_pretrained
from benchmarks.report import print_table, processor
from benchmarks.results import OURS
from benchmarks.rounds import TOLERANCE, largest_error, speeds_by_round
from benchmarks.workloads import (
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    SETTINGS,
    Job,
    tokens_per_second,
    write_adapters,
)

if TYPE_CHECKING:  # Each contender's process imports this module again.
    from benchmarks.arena import Arena

POOL, ON_DISK, RANK, MODULES = 64, 2000, 8, ("self_attn.q_proj", "self_attn.v_proj")
NUM_REQUESTS, AT_A_TIME, NUM_CHECKED = 256, 32, 8
LIMITS = {"max_cpu_loras": POOL, "max_num_seqs": AT_A_TIME}


class TakingTurns(Engine):
    """Runs a job in parts, because a machine's speed drifts within the time of a whole one."""

    def enqueue(self, job: Job) -> None:
        prompts, adapters = self.requests(job)
        self.llm.enqueue(prompts, self.params(job), adapters)

    def finish(self, count: int) -> list[list[int]]:
        """Step until at least so many more requests have ended, or all have."""
        engine, ended = self.llm.llm_engine, []
        while len(ended) < count and engine.has_unfinished_requests():
            ended += [output.outputs[0].token_ids for output in engine.step()]
        return ended

    def resident_bytes(self) -> int:
        return psutil.Process().memory_info().rss


def run(arena: "Arena") -> bool:
    """Print speed and memory with few adapters and with many. Returns whether it was accurate."""
    config, rng, make_job = arena.config, arena.rng, partial(_job, arena)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folders = write_adapters(config, Path(scratch), ranks=[RANK] * ON_DISK, modules=MODULES)
        settings = SETTINGS | LIMITS
        engines = {
            count: stack.enter_context(closing(Remote(TakingTurns, folders[:count], settings)))
            for count in (POOL, ON_DISK)
        }
        for engine in engines.values():  # Fills the pool.
            engine.call("generate", make_job(list(range(POOL)), 2))
        figures = [
            _round({e: make_job(rng.choices(range(n), k=NUM_REQUESTS)) for n, e in engines.items()})
            for _ in range(arena.rounds)
        ]
        peft = Remote(Peft, folders[:NUM_CHECKED], partial(load_pretrained, "float32"))
        stack.callback(peft.close)
        error = largest_error(engines[ON_DISK], peft, make_job(list(range(NUM_CHECKED))))
        _beside_vllm(arena, folders, peft)

    print(f"{processor()}, {os.cpu_count()} cores\n")
    header = ["Round", f"Tokens/s, {POOL} adapters", f"{ON_DISK:,} adapters", "Ratio"]
    header += [f"Resident MB, {POOL} adapters", f"{ON_DISK:,} adapters"]
    rows = {str(index): own for index, own in enumerate(figures, 1)}
    rows["Median"] = [statistics.median(column) for column in zip(*figures, strict=True)]
    formats = ".0f", ".0f", ".1%", ".0f", ".0f"
    print_table(header, ([name, *map(format, own, formats)] for name, own in rows.items()))
    print(f"Largest error of the log-probabilities: {error:.4f}, of {TOLERANCE} allowed.\n")
    return error <= TOLERANCE


def _round(jobs: dict[Remote, Job]) -> list[float]:
    """Time one round: both speeds, their ratio and both resident sizes. All requests come at once,
    so an engine with more adapters than its pool holds must read most of them twice."""
    seconds = {engine: engine.call("enqueue", job)[1] for engine, job in jobs.items()}
    outputs: dict[Remote, list[list[int]]] = {engine: [] for engine in jobs}
    for _ in range(NUM_REQUESTS // AT_A_TIME):
        for engine in jobs:
            ended, took = engine.call("finish", AT_A_TIME)
            outputs[engine] += ended
            seconds[engine] += took
    few, many = (tokens_per_second(job, outputs[e], seconds[e]) for e, job in jobs.items())
    print(f"many: {few:.1f} and {many:.1f} tokens/s", file=sys.stderr)
    return [few, many, many / few, *(engine.call("resident_bytes")[0] / 1e6 for engine in jobs)]


def _beside_vllm(arena: "Arena", folders: list[str], reference: Remote) -> None:
    """Compare new engines with vLLM, on all the adapters. Other peers hold every one in memory."""
    from benchmarks.peers.vllm_cpu import Vllm

    if not (peers := [peer for peer in arena.peers if peer.engine == "vLLM"]):
        return
    make_job = partial(_job, arena)
    jobs = [
        make_job(arena.rng.choices(range(ON_DISK), k=NUM_REQUESTS)) for _ in range(arena.rounds)
    ]
    with ExitStack() as stack:
        contenders: dict[str, Contender] = {
            OURS: stack.enter_context(arena.start_engine(folders, **LIMITS))
        }
        for peer in peers:
            started = Vllm(folders, peer.dtype, **LIMITS)
            contenders[peer.name] = stack.enter_context(closing(started))
        speeds = speeds_by_round("many", contenders, [make_job(range(POOL), 2), *jobs])
        checked, rows = make_job(range(NUM_CHECKED), 16), []
        for name, contender in contenders.items():
            error = largest_error(contender, reference, checked, greedy=False)
            rows.append([name, f"{statistics.median(speeds[name]):.0f}", f"{error:.4f}"])
    print_table([f"{ON_DISK:,} adapters", "Tokens/s", "Largest error"], rows)


def _job(arena: "Arena", adapters: Sequence[int], output_tokens: int = OUTPUT_TOKENS) -> Job:
    tokens = range(100, arena.config.vocab_size)
    prompts = [arena.rng.choices(tokens, k=PROMPT_TOKENS) for _ in adapters]
    return Job(prompts, list(adapters), output_tokens)
