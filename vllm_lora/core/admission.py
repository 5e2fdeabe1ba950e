"""Which waiting sequences start in a step: its free slots, blocks and adapter room."""

from bisect import insort
from collections.abc import Callable
from functools import cached_property

from vllm_lora.core.kv_manager import KVManager
from vllm_lora.core.prompt_chunks import PromptChunks
from vllm_lora.core.residency import AdapterState, Residency
from vllm_lora.core.sequence import ORDER, Sequence
from vllm_lora.core.tenants import TenantQueue, Wait
from vllm_lora.step import Capacity, Step

# How many requests that wait for an adapter one step will look past.
_LOOKAHEAD = 256
# Adapters load in order, so this many of one tenant's at most are ahead of another's.
_MAX_TENANT_LOADS = 16


class Admission:
    """Starts sequences during one step, tenant by tenant.

    Once one finds no room for its adapter, later ones may pass it only without an adapter, or
    beside an earlier one that starts in this step with the same adapter. The earlier ones run out,
    so the adapters in use drain and its wait ends. One that finds no slot or blocks is not passed
    at all. Both rules bind other tenants only if its own has nothing running.
    """

    def __init__(
        self,
        capacity: Capacity,
        kv: KVManager,
        adapters: Residency,
        queues: list[TenantQueue],
        chunks: PromptChunks,
    ) -> None:
        self._chunks = chunks
        self._capacity, self._kv, self._adapters, self._queues = capacity, kv, adapters, queues
        self._started: set[str | None] = {None}
        self._num_passed, self._lacks_adapter_room, self._is_closed = 0, False, False
        self._equal_share = max(capacity.max_num_seqs // max(len(queues), 1), 1)

    def start(
        self, queue: TenantQueue, step: Step, budget: int, run: Callable[[Sequence, Step, int], int]
    ) -> int:
        """Start a tenant's waiting sequences in order, and `run` each. Returns the tokens left."""
        capacity, passed, num_started = self._capacity, list[Sequence](), 0
        lacks_adapter_room, is_stuck, loading = self._lacks_adapter_room, False, set[str | None]()
        for sequence in () if self._is_closed else queue.waiting:
            is_full = (
                not (budget and self._chunks.left) or len(step.sequences) >= capacity.max_num_seqs
            )
            if is_full or self._num_passed == _LOOKAHEAD:
                break
            if len(loading) == _MAX_TENANT_LOADS and sequence.request.tenant is not None:
                break
            if is_stuck := not self._has_slots(queue, 1):
                break
            if sequence.request.adapter and sequence.digest not in self._started:
                state = AdapterState.NO_ROOM if lacks_adapter_room else self._request(sequence)
                if state is not AdapterState.READY:
                    if is_loading := state is AdapterState.LOADING:
                        loading.add(sequence.digest)
                        self._take_slots(queue, 1)
                    if not (lacks_adapter_room or queue.waits_for):
                        queue.waits_for = Wait.LOAD if is_loading else Wait.ADAPTER_ROOM
                    lacks_adapter_room = not is_loading
                    self._num_passed += 1
                    passed.append(sequence)
                    continue
            if not (capacity.chunks_prefill or len(sequence.token_ids) <= budget):
                break
            if is_stuck := not self._has_slots(queue, len(sequence.beams)):
                break
            if is_stuck := not self._kv.place(sequence):
                queue.waits_for = queue.waits_for or Wait.BLOCKS
                break
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.num_computed
            self._take_slots(queue, 1 + len(sequence.pending_forks))
            insort(queue.running, sequence, key=ORDER)
            num_started += 1
            self._started.add(sequence.digest)
            budget -= run(sequence, step, budget)
        queue.waiting[: len(passed) + num_started] = passed  # A long queue moves only once.
        if is_stuck and not capacity.mixes_prefill_and_decode:  # There, a slot comes with blocks.
            queue.waits_for = queue.waits_for or Wait.BLOCKS
        if not queue.running:
            self._lacks_adapter_room = lacks_adapter_room
            self._is_closed |= is_stuck
        return budget

    def _request(self, sequence: Sequence) -> AdapterState:
        assert sequence.request.adapter is not None
        state = self._adapters.request(sequence.request.adapter, self._in_use)
        if state is not AdapterState.NO_ROOM:
            self._in_use.add(sequence.digest)
        return state

    def _has_slots(self, queue: TenantQueue, count: int) -> bool:
        """Whether slots are free or, for a tenant below an equal share, held by others above it.
        Those keep their blocks, and take turns in the rows that are left."""
        slots, total = self._slots, self._capacity.max_num_seqs
        if slots[None] + max(count, 1) <= total:
            return True
        can_borrow = self._capacity.mixes_prefill_and_decode and len(self._queues) > 1
        return can_borrow and slots[queue] < self._equal_share and self._num_within_share < total

    def _take_slots(self, queue: TenantQueue, count: int) -> None:
        self._num_within_share += max(min(count, self._equal_share - self._slots[queue]), 0)
        self._slots[queue] += count
        self._slots[None] += count

    @cached_property
    def _in_use(self) -> set[str | None]:
        return {sequence.digest for queue in self._queues for sequence in queue.running}

    @cached_property
    def _slots(self) -> dict[TenantQueue | None, int]:
        """The sequence slots that each tenant holds, and under None all of them."""
        slots: dict[TenantQueue | None, int] = {
            queue: len(queue.running) + sum(len(one.pending_forks) for one in queue.running)
            for queue in self._queues
        }
        return slots | {None: sum(slots.values())}

    @cached_property
    def _num_within_share(self) -> int:
        return sum(min(self._slots[queue], self._equal_share) for queue in self._queues)
