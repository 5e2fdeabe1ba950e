"""The one owner of adapters' aliases, ids, pins and leases.

An adapter is its content, known by a digest. Names and ids are aliases of content, pins belong to
ids, and a request holds a lease on content. So no change of an alias disturbs a request in flight.
"""

import dataclasses
import itertools
import logging
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vllm_lora import checks
from vllm_lora.config import LoraConfig
from vllm_lora.core.residency import Residency
from vllm_lora.exceptions import LoRAAdapterNotFoundError, VLLMValidationError
from vllm_lora.lora.request import LoRARequest
from vllm_lora.platforms.interface import AdapterCache, AdapterMemory, AdapterResolver, LeaseWatcher
from vllm_lora.request import Adapter, Request
from vllm_lora.step import Capacity

logger = logging.getLogger(__name__)

_MAX_IDS = 65536  # Some callers give every request a new one.
_MAX_LISTED = 20
_HOW = "lora_modules=[{'name': ..., 'path': ...}]"
_FIXED = (
    "This device compiles its adapters into the model, so all must be preregistered when the "
    f"engine starts, with {_HOW}"
)


class Lease(NamedTuple):
    """The adapter version that a request will run on. With no fields set, it is the base model."""

    lora_request: LoRARequest | None = None
    adapter: Adapter | None = None
    lora_id: int | None = None  # What `list_loras` will show it as. None for a loaded name.
    was_in_memory: bool = True


class LoRAManager:
    """Resolves `LoRARequest`s, and decides when an adapter may leave the device and host memory.

    Any thread may use names and take leases. Ids and pins belong to the thread that runs steps.
    """

    def __init__(
        self,
        config: LoraConfig | None,
        resolver: AdapterResolver | None,
        residency: Residency,
        capacity: Capacity,
    ) -> None:
        self._resolver, self.is_enabled = resolver, resolver is not None
        self.cache = resolver if isinstance(resolver, AdapterCache) else None
        self._memory = resolver if isinstance(resolver, AdapterMemory) else None
        self._residency, self._keeps_idle = residency, capacity.keeps_idle_adapters
        self.is_fixed = not capacity.loads_adapters
        # Runs a function on the thread of the steps. An `AsyncLLMEngine` replaces it.
        self.between_steps: Callable[[Callable[[], object]], object] = lambda call: call()

        self.preregistered = {
            name: LoRARequest(name, lora_id, _anchored(path))
            for lora_id, (name, path) in enumerate(config.modules if config else (), 1)
        }
        self._warned: set[str] = set()
        self._new_ids = itertools.count(len(self.preregistered) + 1)
        self._ids: OrderedDict[int, Adapter] = OrderedDict()  # Least recently used first.
        self._max_ids = (config and not self.is_fixed and config.max_cpu_loras) or _MAX_IDS
        self._pinned_ids: set[int] = set()
        # Queued requests need room on the device as well as a lease. By digest.
        self._queued: Counter[str] = Counter()
        self._queued_sizes: dict[str, int] = {}

        self._lock = threading.RLock()  # The garbage collector may end a lease on any thread.
        self._leases: Counter[str] = Counter()
        self._removed: set[str] = set()  # Lost an alias. Freed once they have no alias or lease.
        self._aliases: Counter[str] = Counter()  # How many of a server's names mean each digest.
        self._names: dict[str, LoRARequest] = {}
        if isinstance(resolver, LeaseWatcher):
            resolver.watch_leases(self._leases)

    # From a `LoRARequest` to content.

    def look_up(self, given: LoRARequest) -> LoRARequest:
        """Validate a `LoRARequest`, and substitute a preregistered name's id and path."""
        if not isinstance(given, LoRARequest):
            checks.invalid("lora_request", given, "a vllm_lora LoRARequest")
        if not self.is_enabled:
            raise VLLMValidationError(
                f"Adapter {given.name!r} was requested, but LoRA is not enabled. Start the "
                "engine with enable_lora=True.",
                parameter="lora_request",
            )
        known = self.preregistered.get(str(given.name))
        if known is None:
            if self.is_fixed or not given.path.strip():
                raise self._unknown(given.name)
            return given
        if given.load_inplace:
            self.refuse_if_fixed("load_inplace")
        is_elsewhere = given.path.strip() and given.path != known.path
        if is_elsewhere and known.name not in self._warned and _anchored(given.path) != known.path:
            self._warned.add(known.name)
            message = "Adapter %r is preregistered from %r, so a request's path %r is not used."
            logger.warning(message, known.name, known.path, given.path)
        return LoRARequest(known.name, known.adapter_id, known.path, None, given.load_inplace)

    def resolve(self, lora_request: LoRARequest) -> Adapter:
        """Read and check the adapter that a request names. Raises `ValueError`."""
        found = self.look_up(lora_request)
        assert self._resolver is not None
        return self._resolver.resolve(found)

    def recall(self, lora_request: LoRARequest) -> Adapter | None:
        """What `resolve` would give, or None if that would take a read or a download."""
        return self._memory.recall(self.look_up(lora_request)) if self._memory else None

    def refuse_if_fixed(self, action: str) -> None:
        if self.is_fixed:
            checks.unsupported(action, f"{_FIXED}. To change them, start a new engine.")

    # Leases.

    @contextmanager
    def lease(
        self,
        lora_request: LoRARequest,
        adapter: Adapter,
        was_read: bool = False,
        has_id: bool = True,
    ) -> Iterator[Lease]:
        """Hold a resolved adapter: no removal frees it, and the cache evicts it last.

        Where Ctrl-C can raise, enter and leave it under `deferred_interrupt`.
        """
        lora_id = self.look_up(lora_request).lora_int_id if has_id else None
        self._hold(adapter)
        try:
            yield Lease(lora_request, adapter, lora_id, not was_read and self._holds(adapter))
        finally:
            if self._unhold(adapter) and adapter.digest in self._removed:
                self.between_steps(partial(self._let_go, adapter.digest))

    def acquire(self, request: Request) -> None:
        """Take a lease for a request that is being queued, and register its adapter's id."""
        if request.adapter and request.lora_request:
            if request.lora_id is None:
                self._require_room(request.lora_request.name, request.adapter)
            else:
                self.add(request.lora_id, request.adapter)
            self._hold(request.adapter)
            self._queued[request.adapter.digest] += 1
            self._queued_sizes[request.adapter.digest] = request.adapter.num_bytes

    def release(self, request: Request) -> None:
        if adapter := request.adapter:
            self._unhold(adapter)
            self._queued[adapter.digest] -= 1
            if not self._queued[adapter.digest]:
                del self._queued[adapter.digest], self._queued_sizes[adapter.digest]
                self._let_go(adapter.digest)

    @property
    def num_leases(self) -> int:
        with self._lock:
            return self._leases.total()

    # Names.

    def name_for(self, name: str, path: str) -> LoRARequest:
        """The request for a name that follows its files. Its first use fixes its id and path."""
        with self._lock:
            if name not in self._names:
                self._names[name] = LoRARequest(name, next(self._new_ids), path)
            return self._names[name]

    def hand_over_preregistered(self) -> dict[str, Adapter]:
        """Give up the preregistered names to a server, which can then change their meanings."""
        adapters = {name: self.resolve(known) for name, known in self.preregistered.items()}
        for known in self.preregistered.values():
            self._ids.pop(known.lora_int_id, None)
        self.preregistered, self._max_ids = {}, _MAX_IDS
        return adapters

    def add_alias(self, adapter: Adapter) -> None:
        """Count a server's name for this content, which is then evicted only for room."""
        with self._lock:
            self._aliases[adapter.digest] += 1

    def remove_alias(self, adapter: Adapter) -> None:
        with self._lock:
            self._aliases[adapter.digest] -= 1
            if not self._aliases[adapter.digest]:
                del self._aliases[adapter.digest]
            self.discard(adapter)

    def discard(self, adapter: Adapter) -> None:
        """Free an adapter once its leases have ended, unless it has an alias by then."""
        with self._lock:
            if adapter.digest not in self._aliases:
                self._removed.add(adapter.digest)
                self.between_steps(partial(self._let_go, adapter.digest))

    # Ids and pins.

    def add(self, lora_id: int, adapter: Adapter) -> None:
        """Point an id at an adapter. If pins leave it no room: `ValueError`, and no change."""
        is_new = self._ids.get(lora_id) != adapter
        moves_pin = is_new and lora_id in self._pinned_ids
        if moves_pin:
            self._check_pin(lora_id, adapter)
        else:
            self._require_room(lora_id, adapter)
        if is_new:  # An idle id must not keep a tokenizer in memory.
            self._ids[lora_id] = dataclasses.replace(adapter, tokenizer=None)
        self._ids.move_to_end(lora_id)
        if moves_pin:
            self._update_pins()
        if len(self._ids) > self._max_ids:
            del self._ids[next(known for known in self._ids if known not in self._pinned_ids)]

    def remove(self, lora_id: int) -> bool:
        adapter = self._ids.pop(lora_id, None)
        if adapter is not None:
            self._pinned_ids.discard(lora_id)
            self._removed.add(adapter.digest)
            self._update_pins()
            self._let_go(adapter.digest)
        return adapter is not None

    def pin(self, lora_id: int) -> None:
        if lora_id not in self._ids:
            checks.invalid("lora_id", lora_id, "the id of a loaded adapter (call add_lora first)")
        self._check_pin(lora_id, self._ids[lora_id])
        self._pinned_ids.add(lora_id)
        self._update_pins()

    def loaded_ids(self) -> set[int]:
        return set(filter(self.is_loaded, self._ids))

    def is_loaded(self, lora_id: int) -> bool:
        """Whether the id's adapter is in memory, or pinned and on its way."""
        adapter = self._ids.get(lora_id)
        return adapter is not None and (lora_id in self._pinned_ids or self._holds(adapter))

    def load_pins(self) -> None:
        """Bring pinned adapters to the device. One that finds no room waits for requests."""
        for digest, adapter in self._residency.pinned.items():
            if not self._residency.holds(digest):
                self._residency.request(adapter, self._queued)

    def fail(self, adapter: Adapter, cause: str) -> None:
        """Drop an adapter that the worker could not bring in, and its pins."""
        self._residency.evict(adapter.digest)
        if lost := {known for known in self._pinned_ids if self._ids[known] == adapter}:
            logger.error("Adapter ids %s are no longer pinned. %s", sorted(lost), cause)
            self._pinned_ids -= lost
            self._update_pins()

    def audit(self, queued: Iterable[Request]) -> None:
        """Raise `AssertionError` if a request lacks its lease, or an adapter outlived its use."""
        assert self._queued == Counter(one.adapter.digest for one in queued if one.adapter)
        pinned = self._residency.pinned.keys()
        assert self._keeps_idle or self._residency.digests() <= self._queued.keys() | pinned
        with self._lock:
            assert self._queued <= self._leases and self._removed <= self._leases.keys() | pinned

    def _holds(self, adapter: Adapter) -> bool:
        digest = adapter.digest
        return self.cache is None or self.cache.holds(digest) or self._residency.holds(digest)

    def _hold(self, adapter: Adapter) -> None:
        with self._lock:
            self._leases[adapter.digest] += 1

    def _unhold(self, adapter: Adapter) -> bool:
        """End a lease, and return whether it was the adapter's last."""
        with self._lock:
            self._leases[adapter.digest] -= 1
            if is_last := not self._leases[adapter.digest]:
                del self._leases[adapter.digest]
            return is_last

    def _require_room(self, alias: int | str, adapter: Adapter) -> None:
        if not self._residency.fits(_sizes(*self._residency.pinned.values(), adapter)):
            raise self._no_room(f"Adapter {alias!r} does not fit beside the pinned ones")

    def _check_pin(self, lora_id: int, adapter: Adapter) -> None:
        """Refuse a pin beside which another pin, or a request that was accepted, cannot run."""
        pins = _sizes(*(self._ids[known] for known in self._pinned_ids - {lora_id}), adapter)
        if not self._residency.fits(pins):
            raise self._no_room(f"Adapter {lora_id} does not fit beside the pinned ones")
        for digest, num_bytes in self._queued_sizes.items():
            if not self._residency.fits(pins | {digest: num_bytes}):
                raise self._no_room(f"Pinning adapter {lora_id} leaves unfinished requests no room")

    def _update_pins(self) -> None:
        before = self._residency.pinned
        self._residency.pinned = {self._ids[i].digest: self._ids[i] for i in self._pinned_ids}
        for digest in before.keys() - self._residency.pinned.keys():
            self._let_go(digest)
        self.load_pins()

    def _let_go(self, digest: str) -> None:
        """Evict an unused adapter if no idle ones are kept, and free it if it was removed."""
        if digest in self._queued or digest in self._residency.pinned:
            return
        with self._lock:
            is_unwanted = False
            if digest in self._removed and digest not in self._leases:
                self._removed.remove(digest)
                is_unwanted = not self._has_alias(digest)
        if (is_unwanted or not self._keeps_idle) and self._residency.holds(digest):
            self._residency.evict(digest)
        if is_unwanted and self.cache is not None:
            self.cache.drop(digest)
        self.load_pins()

    def _has_alias(self, digest: str) -> bool:
        return digest in self._aliases or any(one.digest == digest for one in self._ids.values())

    def _unknown(self, name: str) -> LoRAAdapterNotFoundError:
        listed = checks.listed(list(self.preregistered), _MAX_LISTED)
        advice = _FIXED if self.is_fixed else f"Give its path, or preregister it with {_HOW}"
        return LoRAAdapterNotFoundError(
            f"Adapter {name!r} is not preregistered. {advice}. Registered: {listed or 'none'}.",
            parameter="lora_request",
        )

    def _no_room(self, problem: str) -> VLLMValidationError:
        return VLLMValidationError(
            f"{problem}. Pinned ids: {sorted(self._pinned_ids)}. Call remove_lora on one, or raise "
            "max_loras, max_cpu_loras or the adapters' memory (max_cpu_lora_bytes, "
            "max_gpu_lora_bytes).",
            parameter="lora_request",
        )


def _sizes(*adapters: Adapter) -> dict[str, int]:
    return {adapter.digest: adapter.num_bytes for adapter in adapters}


def _anchored(path: str) -> str:
    """The absolute path of what exists, so that a change of working directory cannot change it."""
    return str(Path(path).absolute()) if os.path.exists(path) else path
