"""Continuous batching: which tokens of which sequences run in the next step."""

from bisect import bisect_left, insort

from vllm_lora.core.kv_manager import KVManager
from vllm_lora.core.residency import AdapterState, Residency
from vllm_lora.core.sequence import Sequence
from vllm_lora.step import Capacity, SequenceStep, Step

# How many requests that wait for an adapter one step will look past.
_LOOKAHEAD = 256


class Scheduler:
    """First come, first served. Both queues are kept sorted by `Sequence.order`.

    `schedule` counts its step as done. If the step fails, build a new scheduler and add the
    live sequences again.
    """

    def __init__(self, capacity: Capacity, adapters: Residency, prefix_caching: bool) -> None:
        self._capacity = capacity
        prefix_caching = prefix_caching and capacity.shares_blocks
        self.kv = KVManager(capacity.num_blocks, capacity.block_size, prefix_caching)
        self.adapters = adapters
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.num_preemptions = 0

    def add(self, sequences: list[Sequence]) -> None:
        """Queue the samples of one request. Each must fit the pool when it runs alone."""
        for sequence in sequences:
            sequence.block_table, sequence.num_computed, sequence.followers = [], 0, []
        if self._capacity.shares_blocks and not any(s.num_generated for s in sequences):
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
        step = Step()
        if self._capacity.mixes_prefill_and_decode:
            num_preemptions = self.num_preemptions
            budget = self._continue_running(step)
            if self.num_preemptions == num_preemptions:
                self._admit(step, budget)
        else:
            self._admit(step, self._capacity.max_num_batched_tokens)
            if not step.sequences:
                self._continue_running(step)
        self._fork_followers()
        return step

    def _continue_running(self, step: Step) -> int:
        """Returns the token budget that is left."""
        budget = self._capacity.max_num_batched_tokens
        # Forks can take `running` past max_num_seqs; the newest then wait their turn.
        while budget and len(step.sequences) < min(len(self.running), self._capacity.max_num_seqs):
            sequence = self.running[len(step.sequences)]
            if self.kv.make_writable(sequence, step.copies):
                budget -= self._run(sequence, step, budget)
            else:
                self._preempt_newest()
        return budget

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        insort(self.waiting, sequence, key=Sequence.order)
        self.num_preemptions += 1

    def _admit(self, step: Step, budget: int) -> None:
        """Start waiting sequences, in order, while seats, tokens and blocks last.

        Once one finds no room for its adapter, later ones may pass it only without an adapter,
        or beside an earlier one that starts in this step with the same adapter. The earlier ones
        run out, so the adapters in use drain and its wait ends.
        """
        if not self.waiting:
            return
        seats = self._capacity.max_num_seqs - len(self.running)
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
            fits = self._capacity.chunks_prefill or len(sequence.token_ids) <= budget
            if not fits or not self.kv.place(sequence):
                return
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.num_computed
            insort(self.running, self.waiting.pop(index), key=Sequence.order)
            started.add(sequence.digest)
            seats -= 1 + len(sequence.followers)
            budget -= self._run(sequence, step, budget)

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
            if leader.num_computed == len(leader.token_ids):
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
