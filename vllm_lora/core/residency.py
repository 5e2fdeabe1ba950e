"""The scheduler's account of which adapters the worker holds."""

import math
import time
from collections import OrderedDict
from collections.abc import Container, Mapping
from enum import Enum, auto
from itertools import filterfalse

from vllm_lora.request import Adapter
from vllm_lora.step import AdapterHost, Capacity


class AdapterState(Enum):
    READY = auto()
    LOADING = auto()
    NO_ROOM = auto()


class Residency:
    """An LRU cache of resident adapters, bounded in count and bytes."""

    def __init__(self, capacity: Capacity, host: AdapterHost) -> None:
        self._max_count = capacity.max_adapters or math.inf
        self._max_bytes = capacity.adapter_bytes or math.inf
        self._page_bytes = capacity.adapter_page_bytes
        self._host = host
        self._sizes: OrderedDict[str, int] = OrderedDict()  # Least recently used first.
        self._num_bytes = 0
        self._loading: dict[str, float] = {}  # When each began.
        self.pinned: dict[str, Adapter] = {}  # Once in, these are never evicted for room.

    def holds(self, digest: str) -> bool:
        return digest in self._sizes

    def digests(self) -> set[str]:
        return set(self._sizes)

    def fits(self, sizes: Mapping[str, int]) -> bool:
        """Whether adapters of these sizes, by digest, could be resident together."""
        num_bytes = sum(map(self._in_pages, sizes.values()))
        return len(sizes) <= self._max_count and num_bytes <= self._max_bytes

    def is_ready(self, digest: str) -> bool:
        return digest in self._sizes and digest not in self._loading

    def request(self, adapter: Adapter, in_use: Container[str | None]) -> AdapterState:
        """Bring an adapter in if room can be made without evicting one that is `in_use`."""
        if adapter.digest not in self._sizes:
            num_bytes = self._in_pages(adapter.num_bytes)
            victims = self._victims(num_bytes, in_use)
            if victims is None:
                return AdapterState.NO_ROOM
            for digest in victims:
                self.evict(digest)
            self._sizes[adapter.digest] = num_bytes
            self._num_bytes += num_bytes
            if not self._host.prepare(adapter):
                self._loading[adapter.digest] = time.monotonic()
        self.touch(adapter.digest)
        return AdapterState.READY if self.is_ready(adapter.digest) else AdapterState.LOADING

    def touch(self, digest: str) -> None:
        self._sizes.move_to_end(digest)

    def mark_ready(self, digest: str) -> float | None:
        """Record that a load has finished. Returns its seconds, or None if it was not loading."""
        began = self._loading.pop(digest, None)
        return None if began is None else time.monotonic() - began

    def evict(self, digest: str) -> None:
        self._host.evict(digest)
        self._num_bytes -= self._sizes.pop(digest, 0)
        self._loading.pop(digest, None)

    def clear(self) -> None:
        for digest in list(self._sizes):
            self.evict(digest)

    def _in_pages(self, num_bytes: int) -> int:
        return -(-num_bytes // self._page_bytes) * self._page_bytes

    def _victims(self, num_bytes: int, in_use: Container[str | None]) -> list[str] | None:
        victims: list[str] = []
        excess_count = len(self._sizes) + 1 - self._max_count
        excess_bytes = self._num_bytes + num_bytes - self._max_bytes
        idle = (
            digest
            for digest in filterfalse(in_use.__contains__, self._sizes)
            if not (digest in self._loading or digest in self.pinned)
        )
        while len(victims) < excess_count or excess_bytes > 0:
            digest = next(idle, None)
            if digest is None:
                return None
            victims.append(digest)
            excess_bytes -= self._sizes[digest]
        return victims
