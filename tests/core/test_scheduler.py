"""The scheduler driving a simulated worker, which knows what each cache slot really holds."""

import itertools
import random
from types import SimpleNamespace

import pytest

from vllm_lora.core.residency import Residency
from vllm_lora.core.scheduler import Scheduler
from vllm_lora.core.sequence import Sequence
from vllm_lora.prompt_lookup import PromptLookup
from vllm_lora.request import Adapter
from vllm_lora.step import Capacity

A, B, C, D = ADAPTERS = [
    Adapter(name, size, "") for name, size in zip("abcd", (1, 2, 3, 4), strict=True)
]


class Simulation:
    def __init__(self, seed=0, prefix_caching=True, **limits):
        sizes = {"block_size": 4, "num_blocks": 99, "max_num_seqs": 8, "max_num_batched_tokens": 64}
        self.capacity = Capacity(**sizes | limits)
        self.scheduler = Scheduler(self.capacity, Residency(self.capacity, self), prefix_caching)
        self.rng, self.ids = random.Random(seed), itertools.count()
        self.live, self.finished, self.blocks = {}, [], {}
        self.resident, self.loading, self.scored = {}, set(), set()

    def prepare(self, adapter):
        assert adapter.digest not in self.resident
        self.resident[adapter.digest] = adapter.num_bytes
        assert len(self.resident) <= (self.capacity.max_adapters or 99)
        assert sum(self.resident.values()) <= (self.capacity.adapter_bytes or 99)
        if self.rng.random() < 0.5:
            self.loading.add(adapter.digest)
        return adapter.digest not in self.loading

    def evict(self, digest):
        assert all(sequence.digest != digest for sequence in self.scheduler.running)
        del self.resident[digest]

    def add(self, prompt, max_tokens, adapter=None, n=1, scale=1.0, salt=None, priority=0, beams=0):
        request = SimpleNamespace(
            prompt_token_ids=prompt,
            max_tokens=max_tokens,
            adapter=adapter,
            lora_scale=scale,
            cache_salt=salt,
            priority=priority,
            rules=None,
            seed=0,
        )
        sequences = [Sequence(next(self.ids), request, index, list(prompt)) for index in range(n)]
        if beams:
            sequences += [Sequence(next(self.ids), request, index, []) for index in range(1, beams)]
            for sequence in sequences:
                sequence.beams = tuple(sequences)
        self.live |= {sequence.sequence_id: sequence for sequence in sequences}
        self.scheduler.add(sequences)
        return sequences[0]

    def end(self, sequence):
        self.scheduler.remove(self.live.pop(sequence.sequence_id))

    def step(self):
        step = self.scheduler.schedule()
        self._check_limits(step)
        stops = {item.sequence_id: item.stop for item in step.sequences}
        for sequence in self.scheduler.running:  # No block outlasts a rejected draft.
            longest = max(len(sequence.token_ids), stops.get(sequence.sequence_id, 0))
            assert len(sequence.block_table) <= -(-longest // self.capacity.block_size)
        self.blocks |= {target: dict(self.blocks[source]) for source, target in step.copies}
        written = [
            self._write(item, p) for item in step.sequences for p in range(item.start, item.stop)
        ]
        assert len(written) == len(set(written))
        for item in step.sequences:
            for position in range(item.stop):
                block, offset = self._slot(item, position)
                assert self.blocks[block][offset] == self._content(item, position)
        searches = {}
        for item in [item for item in step.sequences if item.samples]:
            sequence = self.live[item.sequence_id]
            if sequence.beams:
                self.scored.add(sequence)
                searches[sequence.beams] = None
                continue
            for drafted in [*item.token_ids[item.stop - item.num_guessed :], None]:
                sequence.token_ids.append(self.rng.randrange(2))
                if sequence.token_ids[-1] != drafted:
                    break
            assert sequence.num_generated <= sequence.request.max_tokens
            if sequence.num_generated == sequence.request.max_tokens:
                self.finished.append(sequence)
                self.end(sequence)
        for beams in searches:
            self._choose_beams(beams)
        for digest in sorted(self.loading):
            if self.rng.random() < 0.5:
                self.loading.remove(digest)
                self.scheduler.adapters.mark_ready(digest)
        self.scheduler.audit(set(self.live.values()))
        return step

    def run_until(self, condition, max_steps, each_step=lambda: None):
        for _ in range(max_steps):
            if condition():
                return
            each_step()
            self.step()
        pytest.fail(f"no end after {max_steps} steps")

    def _choose_beams(self, beams):
        in_use = [beam for beam in beams if beam.token_ids]
        if not self.scored.issuperset(in_use):
            return
        self.scored -= set(beams)
        if beams[0].num_generated + 1 == beams[0].request.max_tokens:
            self.finished.append(beams[0])
            for beam in beams:
                self.end(beam)
            return
        candidates = list(itertools.product(range(len(in_use)), range(3)))
        count = min(self.rng.choice([1, len(beams), len(beams), len(beams)]), len(candidates))
        choices = self.rng.sample(candidates, count)
        expected = [[*beams[parent].token_ids, token] for parent, token in choices]
        self.scheduler.kv.branch(beams, choices)
        assert [beam.token_ids for beam in beams if beam.token_ids] == expected

    def _check_limits(self, step):
        capacity = self.capacity
        assert len(step.sequences) <= capacity.max_num_seqs
        assert sum(s.stop - s.start for s in step.sequences) <= capacity.max_num_batched_tokens
        for item in step.sequences:
            assert item.start < item.stop
            assert item.adapter in {None, *self.resident} - self.loading
            assert item.samples or capacity.chunks_prefill
        if not capacity.shares_blocks:
            blocks = [block for s in self.scheduler.running for block in s.block_table]
            assert len(blocks) == len(set(blocks))
        if not capacity.mixes_prefill_and_decode and any(s.start for s in step.sequences):
            in_use = [sequence for sequence in self.scheduler.running if sequence.token_ids]
            assert [s.stop - s.start for s in step.sequences] == [1] * len(in_use)
        assert len(step.copies) == len({target for _, target in step.copies})
        assert all(self.scheduler.kv.pool.num_holders(target) for _, target in step.copies)
        assert step.sequences or not step.copies

    def _slot(self, item, position):
        index, offset = divmod(position, self.capacity.block_size)
        return item.block_table[index], offset

    def _content(self, item, position):
        salt = self.live[item.sequence_id].request.cache_salt
        return item.adapter, item.lora_scale, salt, item.token_ids[: position + 1]

    def _write(self, item, position):
        block, offset = self._slot(item, position)
        self.blocks.setdefault(block, {})[offset] = self._content(item, position)
        return block, offset


def random_traffic(simulation, rng):
    """Two token values make shared prefixes common. No sequence passes 24 tokens."""
    capacity = simulation.capacity
    widest = min(capacity.max_num_seqs, capacity.num_blocks // -(-23 // capacity.block_size), 5)
    for _ in range(120):
        if rng.random() < 0.4:
            simulation.add(
                rng.choice([[0] * 8, []]) + rng.choices([0, 1], k=rng.randint(1, 6)),
                max_tokens=rng.randint(1, 10),
                adapter=rng.choice([None, *ADAPTERS]),
                scale=rng.choice([1.0, 1.0, 0.5]),
                salt=rng.choice([None, None, "salt"]),
                priority=rng.choice([0, 0, -1]),
                **rng.choice(
                    [{}, {}, {"n": 2}, {"n": 5}, {"beams": widest}, {"beams": min(widest, 2)}]
                ),
            )
        if simulation.live and rng.random() < 0.05:
            request = rng.choice(list(simulation.live.values())).request
            for sequence in [s for s in simulation.live.values() if s.request is request]:
                simulation.end(sequence)
        simulation.step()
    simulation.run_until(lambda: not simulation.live, 5000)
    assert simulation.finished
    assert not simulation.scheduler.running + simulation.scheduler.waiting
    assert simulation.scheduler.kv.pool.num_free == simulation.capacity.num_blocks


@pytest.mark.parametrize("seed", range(100))
def test_random_traffic_ends_with_no_leak_and_no_foreign_block(seed):
    rng = random.Random(seed)
    block_size = rng.choice([1, 2, 4, 7])
    simulation = Simulation(
        seed,
        prefix_caching=rng.random() < 0.8,
        block_size=block_size,
        num_blocks=-(-23 // block_size) * rng.choice([1, 2, 3, 4, 10]),
        max_num_seqs=rng.choice([1, 3, 16]),
        max_num_batched_tokens=rng.choice([1, 5, 64]),
        max_adapters=rng.choice([None, 1, 2]),
        adapter_bytes=rng.choice([None, 4, 6]),
        prompt_lookup=rng.choice([None, PromptLookup(4, 1, 3)]),
    )
    random_traffic(simulation, rng)


@pytest.mark.parametrize("seed", range(10))
def test_a_worker_with_one_block_per_sequence_and_whole_steps(seed):
    simulation = Simulation(
        seed,
        block_size=24,
        num_blocks=3,
        max_num_seqs=3,
        max_num_batched_tokens=24,
        chunks_prefill=False,
        mixes_prefill_and_decode=False,
        shares_blocks=False,
    )
    random_traffic(simulation, random.Random(seed))
    assert simulation.scheduler.num_preemptions == 0


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "lacking",
    [
        ["shares_blocks"],
        ["chunks_prefill"],
        # With no prefix cache, so that the simulation can tell a prefill by its start.
        ["chunks_prefill", "mixes_prefill_and_decode", "prefix_caching"],
    ],
)
def test_a_paged_worker_that_lacks_features(seed, lacking):
    limits = {"num_blocks": 19, "max_num_seqs": 64} | dict.fromkeys(lacking, False)
    random_traffic(Simulation(seed, **limits), random.Random(seed))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    ("limits", "prompt_length"),
    [({"max_adapters": 2}, 3), ({"adapter_bytes": 4}, 3), ({"num_blocks": 10}, 35)],
    ids=["adapter count", "adapter bytes", "blocks"],
)
def test_an_endless_stream_does_not_starve_a_waiting_request(seed, limits, prompt_length):
    rng, simulation = random.Random(seed), Simulation(seed, **limits)

    def arrive():
        for _ in range(2):
            simulation.add([rng.randrange(99)] * 3, rng.randint(4, 8), rng.choice([None, A, B]))

    for _ in range(3):
        arrive()
        simulation.step()
    waiter = simulation.add([1] * prompt_length, 2, D)
    simulation.run_until(lambda: waiter in simulation.finished, 60, arrive)


def test_an_endless_stream_does_not_starve_a_search_that_needs_the_whole_batch():
    simulation = Simulation(max_num_seqs=4)
    simulation.add([1], 6)
    simulation.step()
    first = simulation.add([1, 2], 5, beams=4)
    simulation.run_until(lambda: first in simulation.finished, 12, lambda: simulation.add([0], 3))


def test_beams_keep_their_room_in_the_batch_while_their_prompt_is_chunked():
    simulation = Simulation(max_num_seqs=4, max_num_batched_tokens=8)
    first, later = simulation.add([1] * 9, 5, beams=4), simulation.add([0], 2)
    simulation.run_until(lambda: first in simulation.finished, 7)
    assert later.num_generated == 0


def test_preempted_beams_wait_until_all_of_them_fit():
    simulation = Simulation(num_blocks=9, prefix_caching=False)
    older = simulation.add([1] * 24, 9)
    simulation.add([0] * 3, 9, beams=3)
    simulation.run_until(lambda: older in simulation.finished, 9 + 1)
    assert simulation.scheduler.num_preemptions == 1


def test_a_resumed_beam_never_writes_in_a_cached_block_of_a_dropped_sibling():
    simulation = Simulation()
    first = simulation.add([1], 9, beams=2)
    first.token_ids, first.beams[1].token_ids = [1, 0, 0, 0, 0], [1, 0, 1, 1, 1]
    simulation.step()
    simulation.scheduler.kv.branch(first.beams, [(1, 0)])  # On a score from before.
    simulation.step()
    simulation.add([1, 0, 0, 0, 0], 1)
    assert simulation.step().sequences[-1].start == 4


def test_base_rows_and_companions_pass_a_request_that_waits_for_room():
    simulation = Simulation(seed=2, max_adapters=1)
    first, _, base, companion = (simulation.add([1, 2], 5, adapter) for adapter in (A, B, None, A))
    assert [s.sequence_id for s in simulation.step().sequences] == [
        sequence.sequence_id for sequence in (first, base, companion)
    ]
    late = simulation.add([1, 2], 5, A)
    simulation.run_until(lambda: not simulation.live, 50)
    assert simulation.finished[-1] is late


def test_the_newest_request_is_preempted():
    simulation = Simulation(num_blocks=3)
    sequences = [simulation.add([index] * 4, 4) for index in range(3)]
    simulation.step()
    simulation.step()
    assert simulation.scheduler.running == sequences[:1]
    simulation.run_until(lambda: not simulation.live, 50)
    assert simulation.finished == sequences


def test_the_least_recently_used_adapter_is_evicted():
    simulation = Simulation(max_adapters=2)
    for adapter in (A, B, A, C):
        simulation.add([1], 1, adapter)
        simulation.run_until(lambda: not simulation.live, 50)
    assert set(simulation.resident) == {"a", "c"}
