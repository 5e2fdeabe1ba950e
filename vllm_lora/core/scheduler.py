"""Continuous batching: which tokens of which sequences run in the next step."""

import time
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from itertools import islice

from vllm_lora.core import preemption
from vllm_lora.core.admission import Admission
from vllm_lora.core.drafts import DraftProposer
from vllm_lora.core.kv_manager import KVManager
from vllm_lora.core.prompt_chunks import PromptChunks
from vllm_lora.core.residency import Residency
from vllm_lora.core.sequence import ORDER, Sequence
from vllm_lora.core.tenants import TenantQueue, Tenants, Wait
from vllm_lora.step import Capacity, SequenceStep, Step


class Scheduler:
    """Shares steps between tenants, and serves each one's requests first come, first served.

    A request's beams start together, are preempted together, and each hold a sequence slot
    throughout. `schedule` counts its step as done. If the step fails, build a new scheduler and add
    the live sequences again.
    """

    def __init__(
        self,
        capacity: Capacity,
        adapters: Residency,
        prefix_caching: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._capacity, self._tenants = capacity, Tenants(capacity, clock)
        self.kv = KVManager(capacity, prefix_caching)
        self._drafts = DraftProposer(capacity.prompt_lookup, self.kv)
        seconds = capacity.stream_step_seconds if capacity.chunks_prefill else None
        self.prompt_chunks = PromptChunks(seconds)
        self.adapters = adapters
        self.num_preemptions = 0
        self._preempted: set[TenantQueue] = set()  # In this step, so they start nothing in it.
        self._is_decode_due = False  # A tenant has stood still for a step of others' prompts.

    @property
    def running(self) -> list[Sequence]:
        """Every tenant's sequences that hold blocks. Any thread may read it."""
        return [one for queue in self._tenants.queues.copy().values() for one in queue.running[:]]

    @property
    def waiting(self) -> list[Sequence]:
        queues = *self._tenants.queues.values(), *self._tenants.line.values()
        return [one for queue in queues for one in queue.waiting]

    def add(self, sequences: list[Sequence]) -> None:
        """Queue one request. Each sample, or all the beams together, must fit an empty pool."""
        for sequence in sequences:
            sequence.block_table, sequence.num_computed, sequence.pending_forks = [], 0, []
        is_new = not any(sequence.num_generated for sequence in sequences)
        if sequences[0].beams or (is_new and self._capacity.shares_blocks):
            sequences[0].pending_forks, sequences = sequences[1:], sequences[:1]
        queue = self._tenants.queue_for(sequences[0].request)
        for sequence in sequences:
            insort(queue.waiting, sequence, key=ORDER)

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence that has ended, wherever it is. Its pending forks go with it."""
        if (queue := self._tenants.find(sequence.request)) is None:
            return
        if _discard(queue.running, sequence):
            self.kv.release(sequence)
            if sequence.digest:
                self.adapters.touch(sequence.digest)
        else:
            _discard(queue.waiting, sequence)
        if not (queue.running or queue.waiting):
            queue.is_behind, queue.waits_for, queue.num_steps_waited = False, None, 0

    def schedule(self) -> Step:
        self._drafts.settle()
        step, capacity, queues = Step(), self._capacity, self._tenants.plan()
        # All preemption comes first: a sequence that is in the step cannot be taken out again.
        self._preempted.clear()
        self._make_writable(queues, step.copies)
        budget = capacity.max_num_batched_tokens
        self.prompt_chunks.begin_step(queues)
        if self._is_decode_due:  # Nothing starts, but beams that lack a cache must come first.
            self._continue(self.running, step, budget, only_prefill=True)
        else:
            if len(queues) > 1:
                self._make_way(queues, step.copies)
            admission = Admission(capacity, self.kv, self.adapters, queues, self.prompt_chunks)
            for queue in queues:
                num_tokens = self._serve(queue, step, budget, admission, is_alone=len(queues) == 1)
                budget -= num_tokens
                if queue.running and not (num_tokens or capacity.mixes_prefill_and_decode):
                    self._is_decode_due = True
        if capacity.mixes_prefill_and_decode:
            if capacity.prompt_lookup:
                self._drafts.propose(step, self.running, budget)
        elif not step.sequences:
            self._is_decode_due = False
            self._decode_all(queues, step)
        for queue in queues:
            self._fork_pending(queue.running)
        return step

    def audit(self, live: set[Sequence]) -> None:
        """Raise `AssertionError` unless just these are queued, and they hold every used block."""
        queued = [*self.running, *self.waiting]
        assert live == {one for first in queued for one in (first, *first.pending_forks)}
        self.kv.pool.audit(Counter(block for one in self.running for block in one.block_table))

    def _make_writable(self, queues: list[TenantQueue], copies: list[tuple[int, int]]) -> None:
        """Give the running sequences the blocks for their next tokens, preempting for them."""
        for queue in queues:
            # Forks can take `running` past max_num_seqs; the newest then wait their turn.
            # Preemption shortens it from its end, which this loop allows.
            for sequence in islice(queue.running, self._capacity.max_num_seqs):
                write = self._make_beams_writable if sequence.beams else self.kv.make_writable
                while not write(sequence, copies):
                    if sequence in self._preempt(preemption.for_growth(queues), copies):
                        break

    def _make_beams_writable(self, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        if sequence.pending_forks:
            return self.kv.make_writable(sequence, copies)
        return sequence.index > 0 or all(
            self.kv.make_writable(beam, copies) for beam in sequence.beams
        )

    def _make_way(self, queues: list[TenantQueue], copies: list[tuple[int, int]]) -> None:
        """Preempt for the first tenant that lacked room in the last step and has a right to it."""
        num_before, longest = self.num_preemptions, self._capacity.max_prefill_tokens
        for queue in [queue for queue in queues if queue.waits_for and queue.waiting]:
            if queue.waits_for is Wait.ADAPTER_ROOM:
                for victim in preemption.for_adapter(queue, queues):
                    self._preempt(victim, copies)
            elif queue.waits_for is Wait.BLOCKS:
                first = queue.waiting[0]
                num_needed = self.kv.num_blocks_to_start(first)
                while found := preemption.for_start(queue, num_needed, queues, longest):
                    if self.kv.has_room(first):
                        break
                    self._preempt(found, copies)
            if self.num_preemptions > num_before:
                return

    def _preempt(self, victim: Sequence, copies: list[tuple[int, int]]) -> tuple[Sequence, ...]:
        first, *others = preempted = victim.beams or (victim,)
        queue = self._tenants.queue_for(victim.request)
        for sequence in preempted:
            self.remove(sequence)
        first.pending_forks = first.pending_forks or others
        insort(queue.waiting, first, key=ORDER)
        copies[:] = [copy for copy in copies if self.kv.pool.num_holders(copy[1])]
        self._preempted.add(queue)
        self.num_preemptions += 1
        return preempted

    def _serve(
        self, queue: TenantQueue, step: Step, budget: int, admission: Admission, is_alone: bool
    ) -> int:
        """Put a tenant's running sequences in the step, then start its waiting ones. Returns how
        many tokens they take."""
        capacity, only_prefill = self._capacity, not self._capacity.mixes_prefill_and_decode
        window, turn = queue.running[: capacity.max_num_seqs], queue.turn
        left = limit = min(budget, queue.allowance)
        left = self._continue(window[turn:], step, left, only_prefill)
        queue.waits_for = None
        if queue.waiting and queue not in self._preempted:
            left = admission.start(queue, step, left, self._run)
        if turn:
            left = self._continue(window[:turn], step, left, only_prefill)
        is_cut = not left or len(step.sequences) >= capacity.max_num_seqs
        queue.is_behind = not (queue.running or queue.waits_for is Wait.LOAD) or (
            (is_cut or not self.prompt_chunks.left)
            and bool(queue.waiting or not all(one.is_computed for one in queue.running))
        )
        if not (is_cut and queue.is_behind) or (is_alone and limit == budget):
            queue.turn = queue.num_round_tokens = 0
        elif left < limit:
            self._go_on_later(queue, step.sequences[-1], limit - left)
        self._tenants.charge(queue, limit - left)
        return limit - left

    def _go_on_later(self, queue: TenantQueue, last: SequenceStep, num_tokens: int) -> None:
        """Have a tenant's round go on where this step stops, so that none of its streams freeze."""
        index = next(i for i, s in enumerate(queue.running) if s.sequence_id == last.sequence_id)
        has_wrapped = index < queue.turn
        queue.num_round_tokens = 0 if has_wrapped else queue.num_round_tokens + num_tokens
        queue.turn = index + last.samples
        if queue.num_round_tokens >= self._capacity.max_num_batched_tokens:
            queue.turn = queue.num_round_tokens = 0

    def _continue(
        self, running: list[Sequence], step: Step, budget: int, only_prefill: bool
    ) -> int:
        """Schedule running sequences while rows and tokens last. Returns the tokens left."""
        capacity, scheduled = self._capacity, step.sequences
        for sequence in running:
            if not budget or len(scheduled) >= capacity.max_num_seqs:
                break
            length = len(sequence.token_ids)
            if sequence.num_computed:
                is_due = not only_prefill and sequence.num_computed < length
            else:  # A beam that has no part of its parent's cache.
                is_due = length > 0 and (capacity.chunks_prefill or length <= budget)
            if is_due and (self.prompt_chunks.left or length - sequence.num_computed == 1):
                budget -= self._run(sequence, step, budget)
        return budget

    def _decode_all(self, queues: list[TenantQueue], step: Step) -> None:
        """Schedule a decode that leaves no one out, so a beam that is ahead repeats a token."""
        for sequence in self.running:
            if sequence.token_ids and sequence.is_computed:
                sequence.num_computed -= 1
        self._make_writable(queues, step.copies)
        budget = self._capacity.max_num_batched_tokens
        for queue in queues:
            window = queue.running[: self._capacity.max_num_seqs]
            left = self._continue(window, step, budget, only_prefill=False)
            self._tenants.charge(queue, budget - left)
            budget = left

    def _run(self, sequence: Sequence, step: Step, budget: int) -> int:
        """Put as many of the sequence's tokens in the step as fit; returns how many."""
        request, scored = sequence.request, sequence.unscored
        start, stop = sequence.num_computed, len(sequence.token_ids)
        if stop > start + 1:
            stop = start + self.prompt_chunks.take(min(stop - start, budget))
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

    def _fork_pending(self, running: list[Sequence]) -> None:
        for parent in [sequence for sequence in running if sequence.pending_forks]:
            if parent.is_computed:
                for child in parent.pending_forks:
                    self.kv.fork(parent, child)
                    insort(running, child, key=ORDER)
                parent.pending_forks = []


def _discard(queue: list[Sequence], sequence: Sequence) -> bool:
    index = bisect_left(queue, sequence.order, key=ORDER)
    found = index < len(queue) and queue[index] is sequence
    if found:
        del queue[index]
    return found
