"""The ids that users know their adapters by, and what keeps each adapter in memory."""

import dataclasses
import logging
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping

from vllm_lora import checks
from vllm_lora.core.residency import Residency
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.platforms.interface import AdapterCache
from vllm_lora.request import Adapter

logger = logging.getLogger(__name__)

_MAX_IDS = 65536  # Some callers give every request a new one.


class AdapterCatalog:
    """An id is an alias of the content last used under it. Pins belong to ids, and requests hold
    content, so neither a reused id nor a removed one disturbs a request in flight."""

    def __init__(
        self,
        residency: Residency,
        cache: AdapterCache | None,
        keeps_idle: bool,
        max_ids: int | None,
    ) -> None:
        self._residency, self._cache, self._keeps_idle = residency, cache, keeps_idle
        self._max_ids = max_ids or _MAX_IDS
        self._named: OrderedDict[int, Adapter] = OrderedDict()  # Least recently used first.
        self._pinned_ids: set[int] = set()
        self._users: Counter[str] = Counter()  # Unfinished requests, by digest.
        self._used_sizes: dict[str, int] = {}
        self._removed: set[str] = set()  # To drop when their last request ends.

    def keep_all_ids(self) -> None:
        """For a caller that removes each id itself, and gives several to one content."""
        self._max_ids = _MAX_IDS

    def add(self, lora_id: int, adapter: Adapter) -> None:
        """Raises `ValueError`, and changes nothing, if pins would leave the adapter no room."""
        is_new = self._named.get(lora_id) != adapter
        moves_pin = is_new and lora_id in self._pinned_ids
        if moves_pin:
            self._check_pin(lora_id, adapter)
        elif not self._residency.fits(_sizes(self._residency.pinned, adapter)):
            raise self._no_room(f"Adapter {lora_id} does not fit beside the pinned ones")
        if is_new:  # A copy, because the store keeps in memory what the original refers to.
            self._named[lora_id] = dataclasses.replace(adapter, tokenizer=None)
        self._named.move_to_end(lora_id)
        self._removed.discard(adapter.digest)
        if moves_pin:
            self._update_pins()
        if len(self._named) > self._max_ids:
            oldest = next(known for known in self._named if known not in self._pinned_ids)
            del self._named[oldest]

    def remove(self, lora_id: int) -> bool:
        adapter = self._named.pop(lora_id, None)
        if adapter is not None:
            self._pinned_ids.discard(lora_id)
            if all(other.digest != adapter.digest for other in self._named.values()):
                self._removed.add(adapter.digest)
            self._update_pins()
            self._let_go(adapter.digest)
        return adapter is not None

    def pin(self, lora_id: int) -> None:
        if lora_id not in self._named:
            checks.invalid("lora_id", lora_id, "the id of a loaded adapter (call add_lora first)")
        self._check_pin(lora_id, self._named[lora_id])
        self._pinned_ids.add(lora_id)
        self._update_pins()

    def ids(self) -> set[int]:
        return set(filter(self.is_loaded, self._named))

    def is_loaded(self, lora_id: int) -> bool:
        """Whether its adapter is in memory, or pinned and on its way."""
        adapter = self._named.get(lora_id)
        return adapter is not None and (lora_id in self._pinned_ids or self.holds(adapter.digest))

    def holds(self, digest: str) -> bool:
        """Whether this content is in device or host memory. Any thread may ask."""
        return self._cache is None or self._cache.holds(digest) or self._residency.holds(digest)

    def acquire(self, lora_id: int, adapter: Adapter) -> None:
        """For a request that is about to be queued."""
        self.add(lora_id, adapter)
        self._users[adapter.digest] += 1
        self._used_sizes[adapter.digest] = adapter.num_bytes

    def release(self, adapter: Adapter) -> None:
        self._users[adapter.digest] -= 1
        if not self._users[adapter.digest]:
            del self._users[adapter.digest], self._used_sizes[adapter.digest]
            self._let_go(adapter.digest)
            self.load_pins()

    def load_pins(self) -> None:
        """A pin that finds all the room in use waits for requests to end."""
        for digest, adapter in self._residency.pinned.items():
            if not self._residency.holds(digest):
                self._residency.request(adapter, self._users)

    def fail(self, adapter: Adapter, cause: str) -> None:
        """The worker could not bring it in."""
        self._residency.evict(adapter.digest)
        if lost := {known for known in self._pinned_ids if self._named[known] == adapter}:
            logger.error("Adapter ids %s are no longer pinned. %s", sorted(lost), cause)
            self._pinned_ids -= lost
            self._update_pins()

    def audit(self, in_use: Iterable[Adapter | None]) -> None:
        assert self._users == Counter(adapter.digest for adapter in in_use if adapter)
        wanted = {*self._users, *self._residency.pinned}
        assert self._keeps_idle or self._residency.digests() <= wanted

    def _check_pin(self, lora_id: int, adapter: Adapter) -> None:
        """Every request that was accepted must still be able to run."""
        others = (self._named[known] for known in self._pinned_ids if known != lora_id)
        pins = _sizes({other.digest: other for other in others}, adapter)
        if not self._residency.fits(pins):
            raise self._no_room(f"Adapter {lora_id} does not fit beside the pinned ones")
        for digest, num_bytes in self._used_sizes.items():
            if not self._residency.fits(pins | {digest: num_bytes}):
                raise self._no_room(f"Pinning adapter {lora_id} leaves unfinished requests no room")

    def _update_pins(self) -> None:
        before = self._residency.pinned
        self._residency.pinned = {self._named[i].digest: self._named[i] for i in self._pinned_ids}
        for digest in before.keys() - self._residency.pinned.keys():
            self._let_go(digest)
        self.load_pins()

    def _let_go(self, digest: str) -> None:
        if digest in self._users or digest in self._residency.pinned:
            return
        if digest in self._removed or not self._keeps_idle:
            self._residency.evict(digest)
        if digest in self._removed:
            self._removed.discard(digest)
            if self._cache is not None:
                self._cache.drop(digest)

    def _no_room(self, problem: str) -> VLLMValidationError:
        return VLLMValidationError(
            f"{problem}. Pinned ids: {sorted(self._pinned_ids)}. Call remove_lora on one, or raise "
            "max_loras, max_cpu_loras or the adapters' memory (max_cpu_lora_bytes, "
            "max_gpu_lora_bytes).",
            parameter="lora_request",
        )


def _sizes(pinned: Mapping[str, Adapter], adapter: Adapter) -> dict[str, int]:
    return {one.digest: one.num_bytes for one in (*pinned.values(), adapter)}
