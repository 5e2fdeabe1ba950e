"""Throughput beside a peer, and accuracy against PEFT."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.contenders import Engine, Peft
from benchmarks.report import print_table
from benchmarks.workloads import WORKLOADS, Job, fresh_job, tokens_per_second

# A workload gets no further round once it has taken this long. One of PEFT's can take a minute.
_WORKLOAD_SECONDS = 30
MAX_ERROR_OVER_PEFT = 1.25

Generate = Callable[[Job], list[list[int]]]


def compare_throughput(ours: Generate, peer: Generate, name: str, config: Any, rounds: int) -> None:
    rng = random.Random(name)

    def rows() -> Iterator[list[str]]:
        for workload in sorted(WORKLOADS, key=lambda workload: len(set(WORKLOADS[workload]))):
            warm_up = fresh_job(workload, config.vocab_size, rng)._replace(output_tokens=2)
            ours(warm_up), peer(warm_up)
            speeds, deadline = [], time.perf_counter() + _WORKLOAD_SECONDS
            while len(speeds) < rounds and time.perf_counter() < deadline:
                job = fresh_job(workload, config.vocab_size, rng)
                speeds.append([_speed(generate, job) for generate in (ours, peer)])
            own, theirs = map(statistics.median, zip(*speeds, strict=True))
            yield [
                workload,
                f"{own:.0f}",
                f"{theirs:.0f}",
                f"{own / theirs:.1f}x",
                str(len(speeds)),
            ]

    print_table(["Output tokens/s", "vllm-lora", name, "Ratio", "Rounds"], rows())


def check_accuracy(ours: Engine, peft: Peft, config: Any) -> bool:
    """Check that our log-probabilities are as close to PEFT in float32 as PEFT in 16 bits is, since
    that rounding moves every engine's. This is `peft`'s last use."""
    job = fresh_job("distinct", config.vocab_size, random.Random("accuracy"))
    job.adapters[-1:] = [None]
    outputs, found = zip(*ours.generate_with_logprobs(job), strict=True)

    def pefts() -> torch.Tensor:
        requests = zip(job.prompts, outputs, job.adapters, strict=True)
        return torch.tensor([peft.score(*request)[0] for request in requests])

    rounded = pefts()
    peft.widen()
    exact = pefts()
    errors = {"vllm-lora": torch.tensor(found) - exact, "PEFT": rounded - exact}
    typical = {name: error.square().mean().sqrt() for name, error in errors.items()}
    print_table(
        ["Log-probability error", "Root mean square", "Largest"],
        [[name, f"{typical[name]:.4f}", f"{errors[name].abs().max():.4f}"] for name in errors],
    )
    return bool(typical["vllm-lora"] <= MAX_ERROR_OVER_PEFT * typical["PEFT"])


def _speed(generate: Generate, job: Job) -> float:
    start = time.perf_counter()
    outputs = generate(job)
    return tokens_per_second(job, outputs, time.perf_counter() - start)
