"""A whole decode step, scheduler and sampler included, against the memory-bandwidth limit."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import Engine
from benchmarks.limit import decode_bytes
from benchmarks.report import print_table
from benchmarks.workloads import WORKLOADS, Job, fresh_job
from vllm_lora.sampling_params import RequestOutputKind

MIN_SHARE_OF_LIMIT = 0.7
MAX_OVER_BASE = {"identical": 1.15, "distinct": 1.35}


def time_decode_steps(ours: Engine, config: Any, bandwidth: float, rounds: int) -> None:
    rng, limits = random.Random(0), {}
    medians: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds + 1):  # The first brings the adapters in.
        for name, job, sampling in _cases(config.vocab_size, rng):
            medians[name].append(_median_step(ours, job, sampling))
            context = len(job.prompts[0]) + job.output_tokens / 2
            limits[name] = decode_bytes(config, job.adapters, context) / bandwidth
    steps, rows = {name: statistics.median(found[1:]) for name, found in medians.items()}, []
    for name, step in steps.items():
        share, ratio = limits[name] / step, step / steps["base"]
        is_met = share >= MIN_SHARE_OF_LIMIT and ratio <= MAX_OVER_BASE.get(name, ratio)
        figures = f"{step * 1e3:.2f}", f"{limits[name] * 1e3:.2f}", f"{share:.0%}", f"{ratio:.2f}"
        rows.append([name, *figures, "met" if is_met else "MISSED"])
    print_table(["Decode step", "ms", "Limit, ms", "Of limit", "Over base", "Targets"], rows)


def _cases(vocab_size: int, rng: random.Random) -> Iterator[tuple[str, Job, dict[str, float]]]:
    for name in WORKLOADS:
        yield name, fresh_job(name, vocab_size, rng), {}
    # Half of the requests on one adapter, a quarter on none, and the rest on their own.
    job = fresh_job("distinct", vocab_size, rng)
    skewed = [(0, None, 0, own)[index % 4] for index, own in enumerate(job.adapters)]
    yield "skewed", job._replace(adapters=skewed), {}
    yield (
        "distinct, top-p",
        fresh_job("distinct", vocab_size, rng),
        {"temperature": 1, "top_p": 0.9},
    )


def _median_step(ours: Engine, job: Job, sampling: dict[str, float]) -> float:
    """The median seconds of a job's steps, which passes over the one step of prefill."""
    engine, timings = ours.llm.llm_engine, []
    params = ours.params(job, output_kind=RequestOutputKind.FINAL_ONLY, **sampling)
    for index, (prompt, adapter) in enumerate(zip(*ours.requests(job), strict=True)):
        engine.add_request(f"decode-{index}", prompt, params, lora_request=adapter)
    while engine.has_unfinished_requests():
        start = time.perf_counter()
        engine.step()
        timings.append(time.perf_counter() - start)
    return statistics.median(timings)
