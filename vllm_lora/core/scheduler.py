"""Continuous batching: which tokens of which sequences run in the next step."""

from bisect import bisect_left, insort

from vllm_lora.core.guesser import Guesser
from vllm_lora.core.kv_manager import KVManager
from vllm_lora.core.residency import AdapterState, Residency
from vllm_lora.core.sequence import Sequence
from vllm_lora.step import Capacity, SequenceStep, Step

# How many requests that wait for an adapter one step will look past.
_LOOKAHEAD = 256


class Scheduler:
    """First come, first served. Both queues are kept sorted by `Sequence.order`.

    A request's beams start together, are preempted together, and hold a seat each throughout.

    `schedule` counts its step as done. If the step fails, build a new scheduler and add the
    live sequences again.
    """

    def __init__(self, capacity: Capacity, adapters: Residency, prefix_caching: bool) -> None:
        self._capacity = capacity
        self.kv = KVManager(capacity, prefix_caching)
        self._guesser = Guesser(capacity.prompt_lookup, self.kv)
        self.adapters = adapters
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.num_preemptions = 0

    def add(self, sequences: list[Sequence]) -> None:
        """Queue one request. Each sample, or all the beams together, must fit an empty pool."""
        for sequence in sequences:
            sequence.block_table, sequence.num_computed, sequence.followers = [], 0, []
        is_new = not any(sequence.num_generated for sequence in sequences)
        if sequences[0].beams or (is_new and self._capacity.shares_blocks):
            sequences[0].followers, sequences = sequences[1:], sequences[:1]
        for sequence in sequences:
            insort(self.waiting, sequence, key=Sequence.order)

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence that has ended, wherever it is. Followers not yet forked go with it."""
        if _discard(self.running, sequence):
            self._release(sequence)
        else:
            _discard(self.waiting, sequence)

    def schedule(self) -> Step:
        self._guesser.settle()
        step, mixes = Step(), self._capacity.mixes_prefill_and_decode
        num_preemptions = self.num_preemptions
        budget = self._continue_running(step, only_prefill=not mixes)
        if self.num_preemptions == num_preemptions:
            budget = self._admit(step, budget)
        if mixes:
            self._guesser.add_guesses(step, self.running, budget)
        elif not step.sequences:
            # Such a decode leaves no one out, so a beam that is ahead repeats its last token.
            for sequence in self.running:
                if sequence.token_ids and sequence.is_computed:
                    sequence.num_computed -= 1
            self._continue_running(step, only_prefill=False)
        self._fork_followers()
        return step

    def _continue_running(self, step: Step, only_prefill: bool) -> int:
        """Returns the token budget that is left."""
        budget, seats = self._capacity.max_num_batched_tokens, self._capacity.max_num_seqs
        index = 0
        # Forks can take `running` past max_num_seqs; the newest then wait their turn.
        while budget and index < len(self.running) and len(step.sequences) < seats:
            sequence = self.running[index]
            if not self._make_writable(sequence, step):
                self._preempt_newest(step)
                continue
            index += 1
            if sequence.num_computed:
                is_due = not (only_prefill or sequence.is_computed)
            else:  # A beam that has no part of its parent's cache.
                is_due = bool(sequence.token_ids) and self._can_start(sequence, budget)
            if is_due:
                budget -= self._run(sequence, step, budget)
        return budget

    def _make_writable(self, sequence: Sequence, step: Step) -> bool:
        """The first beam does this for all, so that none is in the step if they are preempted."""
        if not sequence.beams or sequence.followers:
            return self.kv.make_writable(sequence, step.copies)
        return sequence.index > 0 or all(
            self.kv.make_writable(beam, step.copies) for beam in sequence.beams
        )

    def _can_start(self, sequence: Sequence, budget: int) -> bool:
        return self._capacity.chunks_prefill or len(sequence.token_ids) <= budget

    def _preempt_newest(self, step: Step) -> None:
        first, *others = self.running[-1].beams or self.running[-1:]
        for sequence in first, *others:
            self.remove(sequence)
        first.followers = first.followers or others
        insort(self.waiting, first, key=Sequence.order)
        step.copies = [copy for copy in step.copies if self.kv.pool.num_holders(copy[1])]
        self.num_preemptions += 1

    def _admit(self, step: Step, budget: int) -> int:
        """Start waiting sequences, in order, while seats, tokens and blocks last. Returns the token
        budget that is left.

        Once one finds no room for its adapter, later ones may pass it only without an adapter,
        or beside an earlier one that starts in this step with the same adapter. The earlier ones
        run out, so the adapters in use drain and its wait ends.
        """
        if not self.waiting:
            return budget
        seats = self._capacity.max_num_seqs - sum(1 + len(s.followers) for s in self.running)
        in_use = {sequence.digest for sequence in self.running}
        started: set[str | None] = {None}
        index, out_of_room = 0, False
        while budget and seats > 0 and index < min(len(self.waiting), _LOOKAHEAD):
            sequence = self.waiting[index]
            state = AdapterState.READY
            if sequence.request.adapter and sequence.digest not in started:
                if out_of_room:
                    state = AdapterState.NO_ROOM
                else:
                    state = self.adapters.request(sequence.request.adapter, in_use)
            if state is AdapterState.NO_ROOM:
                index, out_of_room = index + 1, True
                continue
            in_use.add(sequence.digest)
            if state is AdapterState.LOADING:
                index, seats = index + 1, seats - 1
                continue
            fits = len(sequence.beams) <= seats and self._can_start(sequence, budget)
            if not fits or not self.kv.place(sequence):
                break
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.num_computed
            insort(self.running, self.waiting.pop(index), key=Sequence.order)
            started.add(sequence.digest)
            seats -= 1 + len(sequence.followers)
            budget -= self._run(sequence, step, budget)
        return budget

    def _run(self, sequence: Sequence, step: Step, budget: int) -> int:
        """Put as many of the sequence's tokens in the step as fit; returns how many."""
        request, unscored, start = sequence.request, sequence.unscored, sequence.num_computed
        stop = min(len(sequence.token_ids), start + budget)
        self.kv.advance(sequence, stop)
        step.sequences.append(
            SequenceStep(
                sequence_id=sequence.sequence_id,
                token_ids=sequence.token_ids,
                start=start,
                stop=stop,
                block_table=sequence.block_table,
                adapter=sequence.digest,
                lora_scale=request.lora_scale,
                rules=request.rules,
                seed=request.seed + sequence.index,
                scored_positions=range(max(start, unscored.start), min(stop, unscored.stop)),
            )
        )
        return stop - start

    def _fork_followers(self) -> None:
        for leader in [sequence for sequence in self.running if sequence.followers]:
            if leader.is_computed:
                for follower in leader.followers:
                    self.kv.fork(leader, follower)
                    insort(self.running, follower, key=Sequence.order)
                leader.followers = []

    def _release(self, sequence: Sequence) -> None:
        self.kv.release(sequence)
        if sequence.digest:
            self.adapters.touch(sequence.digest)


def _discard(queue: list[Sequence], sequence: Sequence) -> bool:
    index = bisect_left(queue, sequence.order(), key=Sequence.order)
    found = index < len(queue) and queue[index] is sequence
    if found:
        del queue[index]
    return found
