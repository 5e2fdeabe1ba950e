"""Whose sequences give up their KV blocks or their adapter's room, to be computed again later.

A tenant's newest goes first. Its last one goes only when no tenant has two, and then the earliest
stays, so however short memory is, every request ends.
"""

from vllm_lora.core.sequence import Sequence
from vllm_lora.core.tenants import TenantQueue


def for_growth(queues: list[TenantQueue]) -> Sequence:
    """The victim when a running sequence needs a block: the newest of the tenant with the most."""

    def claim(queue: TenantQueue) -> tuple[int, bool, int]:
        if _has_several(queue):
            return queue.priority, True, queue.num_blocks
        return queue.priority, False, queue.running[0].sequence_id

    holders = [queue for queue in queues if queue.running]
    return (max(holders, key=claim) if holders[1:] else holders[0]).running[-1]


def for_start(
    queue: TenantQueue, num_needed: int, queues: list[TenantQueue], longest: int | None
) -> Sequence | None:
    """The victim for a tenant that waits for blocks, if another holds more than it then would."""
    holders = [one for one in queues if one.priority >= queue.priority and _has_several(one)]
    richest = max(holders, key=lambda one: one.num_blocks, default=None)
    if richest is None or richest.num_blocks <= queue.num_blocks + num_needed:
        return None
    later = reversed(richest.running[len(richest.running[0].beams) or 1 :])
    return next((one for one in later if not longest or len(one.token_ids) <= longest), None)


def for_adapter(queue: TenantQueue, queues: list[TenantQueue]) -> list[Sequence]:
    """The victims for a tenant that waits for adapter room, if another would still have as many
    adapters as it: the users of one adapter that only that tenant runs."""
    holders = [one for one in queues if one.priority >= queue.priority and _has_several(one)]
    richest = max(holders, key=lambda one: len(one.digests), default=None)
    if richest is None or len(richest.digests) < len(queue.digests) + 2:
        return []
    kept = {richest.running[0].digest, None}.union(*(q.digests for q in queues if q is not richest))
    digest = next((s.digest for s in reversed(richest.running) if s.digest not in kept), None)
    # A search's first beam stands for all of them.
    return [
        s for s in richest.running if digest and s.digest == digest and not (s.beams and s.index)
    ]


def _has_several(queue: TenantQueue) -> bool:
    """Whether it runs more than one sample, or more than one search."""
    return bool(queue.running) and len(queue.running) > (len(queue.running[0].beams) or 1)
