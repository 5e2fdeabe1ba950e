"""Time the scheduler alone, with no model, sampler or outputs."""

import gc
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.arena import Arena
from benchmarks.report import print_table
from vllm_lora.core.residency import Residency
from vllm_lora.core.scheduler import Scheduler
from vllm_lora.core.sequence import Sequence
from vllm_lora.request import Adapter, BadWords, Request, SamplingRules
from vllm_lora.sampling_params import SamplingParams
from vllm_lora.step import Capacity

_RUNNING, _QUEUE_LENGTHS = 256, (0, 1_000, 10_000, 100_000)
_STEPS_IN_A_ROUND = 96


class _Traffic(NamedTuple):
    prompt_lengths: range = range(64, 193)
    replaced: int = 0  # In every step, so many requests end and as many arrive.
    max_num_seqs: int = _RUNNING


_TRAFFIC = {
    "all decode": _Traffic(),
    "all decode, and fill a block in the same step": _Traffic(prompt_lengths=range(128, 129)),
    "4 end and 4 start in every step": _Traffic(replaced=4),
    "sequences could start, but there is no room for adapters": _Traffic(max_num_seqs=2 * _RUNNING),
}


def run(arena: Arena) -> bool:
    """Print the times. Returns whether every step held all the running requests, and no others."""
    are_full: list[bool] = []

    def rows() -> Iterator[list[str]]:
        for name, traffic in _TRAFFIC.items():
            loads = [_Load(traffic, length) for length in _QUEUE_LENGTHS]
            for load in loads * (arena.rounds + 1):
                load.run_round()
            are_full.extend(load.batch_sizes == {_RUNNING} for load in loads)
            cuts = [statistics.quantiles(load.seconds[_STEPS_IN_A_ROUND:], n=100) for load in loads]
            yield [name, *(f"{1000 * cut[49]:.2f}, {1000 * cut[98]:.2f}" for cut in cuts)]

    print(f"Scheduler, ms a step (median, p99), with {_RUNNING} running on as many adapters:\n")
    print_table(["Traffic", *(f"{length:,} waiting" for length in _QUEUE_LENGTHS)], rows())
    if not all(are_full):
        print(f"FAILED: a step did not hold {_RUNNING} requests.")
    return all(are_full)


class _Load:
    """A scheduler, with a stand-in for the engine and the worker. Each request has an adapter of
    its own, which loads at once."""

    def __init__(self, traffic: _Traffic, queue_length: int) -> None:
        capacity = Capacity(
            block_size=16,
            num_blocks=2**20,
            max_num_seqs=traffic.max_num_seqs,
            max_num_batched_tokens=2**16,
            max_adapters=_RUNNING,
        )
        self._traffic, self._ids, self._rng = traffic, itertools.count(), random.Random(0)
        self._rules = SamplingRules(SamplingParams(), 0, (), BadWords())
        self._scheduler = Scheduler(capacity, Residency(capacity, self), prefix_caching=True)
        gc.disable()  # Only to fill the queue sooner: steps are timed with the collector on.
        for _ in range(_RUNNING + queue_length):
            self._scheduler.add([self._new_sequence()])
        gc.enable()
        self._step = self._scheduler.schedule()
        self.seconds: list[float] = []
        self.batch_sizes: set[int] = set()

    def prepare(self, adapter: Adapter) -> bool:
        return True

    def evict(self, digest: str) -> None:
        pass

    def run_round(self) -> None:
        scheduler, replaced = self._scheduler, self._traffic.replaced
        for _ in range(_STEPS_IN_A_ROUND):
            for scheduled in self._step.sequences:
                scheduled.token_ids.append(0)
            arrivals = [self._new_sequence() for _ in range(replaced)]
            start = time.perf_counter()
            for ended, arrived in zip(scheduler.running[:replaced], arrivals, strict=True):
                scheduler.remove(ended)
                scheduler.add([arrived])
            self._step = scheduler.schedule()
            self.seconds.append(time.perf_counter() - start)
            self.batch_sizes.add(len(self._step.sequences))

    def _new_sequence(self) -> Sequence:
        number = next(self._ids)
        # Its adapter keeps a prompt from sharing the blocks of an equal one.
        prompt = [0] * self._rng.choice(self._traffic.prompt_lengths)
        request = Request(
            request_id=str(number),
            prompt=None,
            prompt_token_ids=prompt,
            rules=self._rules,
            seed=number,
            max_tokens=2**20,
            eos_token_id=None,
            stop_token_ids=frozenset(),
            tokenizer=None,
            lora_request=None,
            adapter=Adapter(f"{number:064x}", 1, ""),
            lora_scale=1.0,
            cache_salt=None,
            priority=0,
            arrival_time=0.0,
        )
        return Sequence(number, request, 0, list(prompt))
