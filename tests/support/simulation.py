"""A simulated worker for the scheduler, which knows what each cache slot really holds."""

import itertools
import random
from types import SimpleNamespace

import pytest

from vllm_lora.core.residency import Residency
from vllm_lora.core.scheduler import Scheduler
from vllm_lora.core.sequence import Sequence
from vllm_lora.request import Adapter
from vllm_lora.step import Capacity

STEP_SECONDS = 0.1
A, B, C, D = ADAPTERS = [
    Adapter(name, size, "") for name, size in zip("abcd", (1, 2, 3, 4), strict=True)
]


class Simulation:
    def __init__(self, seed=0, prefix_caching=True, **limits):
        sizes = {"block_size": 4, "num_blocks": 99, "max_num_seqs": 8, "max_num_batched_tokens": 64}
        self.capacity = Capacity(**sizes | limits)
        self.now, residency = 0.0, Residency(self.capacity, self)
        self.scheduler = Scheduler(self.capacity, residency, prefix_caching, lambda: self.now)
        self.rng, self.ids = random.Random(seed), itertools.count()
        self.live, self.finished, self.blocks = {}, [], {}
        self.resident, self.loading, self.scored = {}, set(), set()

    def seconds_of(self, step):
        return 0.01 + 0.001 * sum(s.stop - s.start for s in step.sequences)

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

    def add(self, prompt, max_tokens, adapter=None, n=1, beams=0, **fields):
        defaults = {"lora_scale": 1.0, "cache_salt": None, "rules": None, "seed": 0}
        defaults |= {"priority": 0, "tenant": None, "global_priority": False, "is_streamed": False}
        request = SimpleNamespace(
            prompt_token_ids=prompt, max_tokens=max_tokens, adapter=adapter, **defaults | fields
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
        self.now += STEP_SECONDS
        step = self.scheduler.schedule()
        self._check_limits(step)
        self.scheduler.prompt_chunks.record(step, self.seconds_of(step))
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
