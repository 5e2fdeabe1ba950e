"""Continuous batching: which tokens of which sequences run in the next step."""

from bisect import bisect_left, insort
from collections import Counter
from operator import attrgetter

from vllm_lora.core.drafts import DraftProposer
from vllm_lora.core.kv_manager import KVManager
from vllm_lora.core.residency import AdapterState, Residency
from vllm_lora.core.sequence import Sequence
from vllm_lora.step import Capacity, SequenceStep, Step

# How many requests that wait for an adapter one step will look past.
_LOOKAHEAD = 256
_ORDER = attrgetter("order")


class Scheduler:
    """A first-come, first-served scheduler. Both queues are kept sorted by `Sequence.order`.

    A request's beams start together, are preempted together, and each hold a sequence slot
    throughout. `schedule` counts its step as done. If the step fails, build a new scheduler and add
    the live sequences again.
    """

    def __init__(self, capacity: Capacity, adapters: Residency, prefix_caching: bool) -> None:
        self._capacity = capacity
        self.kv = KVManager(capacity, prefix_caching)
        self._drafts = DraftProposer(capacity.prompt_lookup, self.kv)
        self.adapters = adapters
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.num_preemptions = 0

    def add(self, sequences: list[Sequence]) -> None:
        """Queue one request. Each sample, or all the beams together, must fit an empty pool."""
        for sequence in sequences:
            sequence.block_table, sequence.num_computed, sequence.pending_forks = [], 0, []
        is_new = not any(sequence.num_generated for sequence in sequences)
        if sequences[0].beams or (is_new and self._capacity.shares_blocks):
            sequences[0].pending_forks, sequences = sequences[1:], sequences[:1]
        for sequence in sequences:
            insort(self.waiting, sequence, key=_ORDER)

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence that has ended, wherever it is. Its pending forks go with it."""
        if _discard(self.running, sequence):
            self.kv.release(sequence)
            if sequence.digest:
                self.adapters.touch(sequence.digest)
        else:
            _discard(self.waiting, sequence)

    def schedule(self) -> Step:
        self._drafts.settle()
        step, mixes = Step(), self._capacity.mixes_prefill_and_decode
        num_preemptions = self.num_preemptions
        budget = self._continue_running(step, only_prefill=not mixes)
        if self.num_preemptions == num_preemptions:
            budget = self._admit(step, budget)
        if mixes:
            self._drafts.propose(step, self.running, budget)
        elif not step.sequences:
            # Such a decode leaves no one out, so a beam that is ahead repeats its last token.
            for sequence in self.running:
                if sequence.token_ids and sequence.is_computed:
                    sequence.num_computed -= 1
            self._continue_running(step, only_prefill=False)
        self._fork_pending()
        return step

    def audit(self, live: set[Sequence]) -> None:
        """Raise `AssertionError` unless just these are queued, and they hold every used block."""
        queued = [*self.running, *self.waiting]
        assert live == {one for first in queued for one in (first, *first.pending_forks)}
        self.kv.pool.audit(Counter(block for one in self.running for block in one.block_table))

    def _continue_running(self, step: Step, only_prefill: bool) -> int:
        """Schedule the running sequences, preempting for blocks. Returns the token budget left."""
        budget, max_num_seqs = self._capacity.max_num_batched_tokens, self._capacity.max_num_seqs
        running, scheduled, copies = self.running, step.sequences, step.copies
        # Preemption shortens `running` from its end, which this loop allows.
        for sequence in running:
            # Forks can take `running` past max_num_seqs; the newest then wait their turn.
            if not budget or len(scheduled) >= max_num_seqs:
                break
            make_writable = self._make_beams_writable if sequence.beams else self.kv.make_writable
            while not make_writable(sequence, copies):
                if sequence in self._preempt_newest(copies):
                    return budget
            if sequence.num_computed:
                is_due = not only_prefill and sequence.num_computed < len(sequence.token_ids)
            else:  # A beam that has no part of its parent's cache.
                is_due = bool(sequence.token_ids) and self._can_start(sequence, budget)
            if is_due:
                budget -= self._run(sequence, step, budget)
        return budget

    def _make_beams_writable(self, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Make all beams writable at the first, so that none is in the step if preempted."""
        if sequence.pending_forks:
            return self.kv.make_writable(sequence, copies)
        return sequence.index > 0 or all(
            self.kv.make_writable(beam, copies) for beam in sequence.beams
        )

    def _can_start(self, sequence: Sequence, budget: int) -> bool:
        return self._capacity.chunks_prefill or len(sequence.token_ids) <= budget

    def _preempt_newest(self, copies: list[tuple[int, int]]) -> tuple[Sequence, ...]:
        first, *others = preempted = self.running[-1].beams or (self.running[-1],)
        for sequence in preempted:
            self.remove(sequence)
        first.pending_forks = first.pending_forks or others
        insort(self.waiting, first, key=_ORDER)
        copies[:] = [copy for copy in copies if self.kv.pool.num_holders(copy[1])]
        self.num_preemptions += 1
        return preempted

    def _admit(self, step: Step, budget: int) -> int:
        """Start waiting sequences, in order, while free sequence slots, tokens and blocks last.
        Returns the token budget that is left.

        Once one finds no room for its adapter, later ones may pass it only without an adapter, or
        beside an earlier one that starts in this step with the same adapter. The earlier ones run
        out, so the adapters in use drain and its wait ends.
        """
        free_seqs = self._capacity.max_num_seqs - len(self.running)
        if not self.waiting or free_seqs <= 0:
            return budget
        free_seqs -= sum(len(s.pending_forks) for s in self.running if s.pending_forks)
        in_use = {sequence.digest for sequence in self.running}
        started: set[str | None] = {None}
        passed: list[Sequence] = []
        num_started, out_of_room = 0, False
        for sequence in self.waiting:
            if not budget or free_seqs <= 0 or len(passed) == _LOOKAHEAD:
                break
            if sequence.request.adapter and sequence.digest not in started:
                if out_of_room:
                    passed.append(sequence)
                    continue
                state = self.adapters.request(sequence.request.adapter, in_use)
                out_of_room = state is AdapterState.NO_ROOM
                if not out_of_room:
                    in_use.add(sequence.digest)
                if state is not AdapterState.READY:
                    free_seqs -= state is AdapterState.LOADING
                    passed.append(sequence)
                    continue
            fits = len(sequence.beams) <= free_seqs and self._can_start(sequence, budget)
            if not fits or not self.kv.place(sequence):
                break
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.num_computed
            insort(self.running, sequence, key=_ORDER)
            num_started += 1
            started.add(sequence.digest)
            free_seqs -= 1 + len(sequence.pending_forks)
            budget -= self._run(sequence, step, budget)
        self.waiting[: len(passed) + num_started] = passed  # A long queue moves only once.
        return budget

    def _run(self, sequence: Sequence, step: Step, budget: int) -> int:
        """Put as many of the sequence's tokens in the step as fit; returns how many."""
        request, scored = sequence.request, sequence.unscored
        start, stop = sequence.num_computed, len(sequence.token_ids)
        if stop > start + budget:
            stop = start + budget
        if scored:
            scored = range(max(start, scored.start), min(stop, scored.stop))
        self.kv.advance(sequence, stop)
        step.sequences.append(
            SequenceStep(  # By position: keywords would double the cost.
                sequence.sequence_id,
                sequence.token_ids,
                start,
                stop,
                sequence.block_table,
                sequence.digest,
                request.lora_scale,
                request.rules,
                request.seed + sequence.index,
                scored,
            )
        )
        return stop - start

    def _fork_pending(self) -> None:
        for parent in [sequence for sequence in self.running if sequence.pending_forks]:
            if parent.is_computed:
                for child in parent.pending_forks:
                    self.kv.fork(parent, child)
                    insort(self.running, child, key=_ORDER)
                parent.pending_forks = []


def _discard(queue: list[Sequence], sequence: Sequence) -> bool:
    index = bisect_left(queue, sequence.order, key=_ORDER)
    found = index < len(queue) and queue[index] is sequence
    if found:
        del queue[index]
    return found
