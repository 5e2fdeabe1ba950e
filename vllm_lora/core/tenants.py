"""Fair shares: each tenant's queues, whose turn it is, and how many tokens it may take.

A step's time grows with its tokens, so a row in every step is not enough to keep a light tenant's
pace. While one is running, each heavier tenant is held to `Capacity.cheap_tokens` more than all the
light ones take. Nobody is held back for a tenant that is behind too.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from vllm_lora.core.sequence import Sequence
from vllm_lora.request import Request
from vllm_lora.step import Capacity

# A tenant that was held back stays so for this long, since the light one is likely to ask again,
# and would otherwise have to wait for a full step.
HOLD_SECONDS = 2.0
_USAGE_DECAY = 7 / 8
# Tenants that wait to start anything, beyond this many, stand in a line that costs a step no time.
_MAX_CONTENDERS = 64


class Wait(Enum):
    """What kept a tenant's next sequence from starting."""

    LOAD = auto()
    ADAPTER_ROOM = auto()
    BLOCKS = auto()


@dataclass(eq=False, slots=True)
class TenantQueue:
    """One tenant's sequences. Both lists are kept sorted by `Sequence.order`."""

    priority: int  # Among tenants. It is 0 unless the requests have `global_priority`.
    credit: int  # A token bucket of one full step, so that an occasional prompt runs at once.
    running: list[Sequence] = field(default_factory=list)
    waiting: list[Sequence] = field(default_factory=list)
    allowance: int = 0  # Tokens in this step.
    has_rival: bool = False  # In this step, another tenant is light.
    is_held: bool = False  # In this step, it gives way to light tenants.
    usage: float = 0  # Tokens in recent steps, with older ones counting less.
    is_behind: bool = False  # The last step left some of its work undone.
    waits_for: Wait | None = None  # In the last step.
    num_steps_waited: int = 0  # Since it last got a token.
    held_to: int = 0
    held_until: float = -math.inf
    served_at: float = -math.inf
    # What would be one step for a lone tenant is a round of several for one that is held back.
    turn: int = 0  # The index in `running` at which the round goes on.
    num_round_tokens: int = 0

    @property
    def num_blocks(self) -> int:
        return sum(len(sequence.block_table) for sequence in self.running)

    @property
    def digests(self) -> set[str]:
        return {sequence.digest for sequence in self.running if sequence.digest}


class Tenants:
    """The queues of the tenants that have work, or have had some lately."""

    def __init__(self, capacity: Capacity, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity, self._clock = capacity, clock
        self._full_step, self._now = capacity.max_num_batched_tokens, clock()
        self._can_hold = capacity.chunks_prefill and capacity.mixes_prefill_and_decode
        self.queues: dict[tuple[Hashable, int], TenantQueue] = {}
        self.line: OrderedDict[tuple[Hashable, int], TenantQueue] = OrderedDict()

    def find(self, request: Request) -> TenantQueue | None:
        return self.queues.get(key := _key(request)) or self.line.get(key)

    def queue_for(self, request: Request) -> TenantQueue:
        queue, key = self.find(request), _key(request)
        if queue is None or self._is_forgotten(queue, self._clock()):
            self.line.pop(key, None)
            queue = self.queues[key] = TenantQueue(key[1], self._full_step)
        return queue

    def plan(self) -> list[TenantQueue]:
        """Set each tenant's allowance, and return those with work in the order to serve them."""
        self._now = self._clock()
        active = self._active()
        light, share = self._light(active)
        cheap, full_step = self._capacity.cheap_tokens, self._full_step
        for queue in self.queues.values():
            queue.usage *= _USAGE_DECAY
            queue.has_rival = len(light) > (queue in light) and queue.priority >= 0
            if queue.has_rival:
                queue.held_to = share
            queue.credit = min(queue.credit + (share if queue.has_rival else cheap), full_step)
            is_heavy = queue.has_rival and queue not in light and _num_sequences(queue) > share
            queue.is_held = is_heavy or self._now < queue.held_until
            if queue.is_held:
                queue.allowance = queue.held_to
            else:
                queue.allowance = queue.credit if queue.has_rival else full_step
        return self._in_order(active) if len(active) > 1 else active

    def charge(self, queue: TenantQueue, num_tokens: int) -> None:
        """Count what a tenant took of this step, once `is_behind` says whether it wanted more."""
        queue.usage, queue.served_at = queue.usage + num_tokens, self._now
        queue.credit = max(queue.credit - num_tokens, 0)
        queue.num_steps_waited = 0 if num_tokens else queue.num_steps_waited + 1
        if queue.is_behind and queue.has_rival and num_tokens == queue.allowance < self._full_step:
            queue.held_until = self._now + HOLD_SECONDS

    def _active(self) -> list[TenantQueue]:
        """The tenants with work that are not in the line, once it has moved up."""
        active, num_contenders = [], 0
        for key, queue in list(self.queues.items()):
            if queue.running:
                active.append(queue)
            elif not queue.waiting:
                if self._is_forgotten(queue, self._now):
                    del self.queues[key]
            elif (self.line or num_contenders >= _MAX_CONTENDERS) and (
                queue.num_steps_waited == 1 and queue.is_behind and queue.priority >= 0
            ):
                self.line[key] = self.queues.pop(key)
                queue.num_steps_waited += 1  # It joins once for each wait.
            else:
                active.append(queue)
                num_contenders += queue.is_behind
        while self.line and num_contenders < _MAX_CONTENDERS:
            key, queue = self.line.popitem(last=False)
            if queue.waiting:
                active.append(self.queues.setdefault(key, queue))
                num_contenders += 1
        return active

    def _light(self, active: list[TenantQueue]) -> tuple[set[TenantQueue], int]:
        """The light tenants, and the tokens that any other may take beside them. Counting up from
        the lightest, a tenant is light if it has no more sequences than that share so far."""
        light, share = set[TenantQueue](), self._capacity.cheap_tokens
        keeping_up = [q for q in active if self._can_hold and not q.is_behind and q.priority <= 0]
        for queue in sorted(keeping_up, key=_num_sequences):
            if light and _num_sequences(queue) > share:
                break
            light.add(queue)
            share += _num_sequences(queue)
        return light, share

    def _in_order(self, active: list[TenantQueue]) -> list[TenantQueue]:
        """First those that only decode within an equal share of the rows, then by usage. Any small
        usage counts the same, so that among such tenants the longest wait goes first."""
        num_rows = self._capacity.max_num_seqs
        equal_share, small = num_rows // len(active), min(num_rows, self._full_step) / 2

        def place(queue: TenantQueue) -> tuple[int, float, int, int]:
            if not (queue.is_behind or queue.waiting or len(queue.running) > equal_share):
                return queue.priority, 0, 0, 0
            first = (queue.running or queue.waiting)[0]
            return (
                queue.priority,
                max(queue.usage, small),
                -queue.num_steps_waited,
                first.sequence_id,
            )

        return sorted(active, key=place)

    def _is_forgotten(self, queue: TenantQueue, now: float) -> bool:
        if queue.running or queue.waiting or now < queue.held_until:
            return False
        return queue.credit == self._full_step or now > queue.served_at + HOLD_SECONDS


def _key(request: Request) -> tuple[Hashable, int]:
    return request.tenant, request.priority if request.global_priority else 0


def _num_sequences(queue: TenantQueue) -> int:
    return len(queue.running) + len(queue.waiting)
