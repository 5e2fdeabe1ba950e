"""The host cache: adapters in memory, keyed by content, over their folders on disk."""

import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

from vllm_lora.config import EngineConfig
from vllm_lora.lora.loader import FAULTS, AdapterLoader, as_sentence, naming_the_adapter
from vllm_lora.lora.pacing import Pacer
from vllm_lora.lora.peft_format.files import (
    AdapterFiles,
    Fingerprint,
    SizeLimit,
    Source,
    is_settled,
)
from vllm_lora.lora.peft_format.tokenizers import AdapterTokenizers
from vllm_lora.lora.request import LocatedRequest, LoRARequest
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.request import Adapter
from vllm_lora.storage.remote import is_remote
from vllm_lora_kernels.ops import LoraWeights

_MAX_REMEMBERED = 2**17  # Folders. One that is forgotten is read again.


class _LastRead(NamedTuple):
    """What some files held when they were last read."""

    fingerprint: Fingerprint
    digest: str
    num_bytes: int
    vocab_size: int
    tokenizer_key: str | None
    was_settled: bool
    is_copy: bool  # From a remote store: it never changes, and may be evicted.


class AdapterStore:
    """A thread-safe LRU cache of packed adapters. Its bounds include the pinned ones."""

    def __init__(
        self, model: ModelInfo, config: EngineConfig, max_bytes: int, shares_cores: bool
    ) -> None:
        """Start empty. `shares_cores` is whether steps run on the processor that loads adapters."""
        assert config.lora is not None
        self.max_bytes = max_bytes
        self._max_count = config.lora.max_cpu_loras or math.inf
        largest = SizeLimit(max_bytes, "max_cpu_lora_bytes")
        self._loader = AdapterLoader(model, config.model, config.lora, largest)
        self._tokenizers = AdapterTokenizers(model)
        self._pacer, self._shares_cores = Pacer(), shares_cores
        # What an adapter takes on a device. It may refuse one with `ValueError`.
        self.measure: Callable[[LoraWeights], int] = lambda weights: weights.data.nbytes
        self._lock = threading.Lock()
        self._weights: OrderedDict[str, LoraWeights] = OrderedDict()  # Least recently used first.
        self._num_bytes = 0
        self._pinned: set[str] = set()
        self._last_reads: OrderedDict[AdapterFiles, _LastRead] = OrderedDict()
        self._leased: Container[str] = ()

    def resolve(self, lora_request: LoRARequest) -> Adapter:
        """Check an adapter's files as they are now. Unchanged ones are not read again."""
        path, refresh = lora_request.path, lora_request.load_inplace
        if is_remote(path) and (known := self.recall(lora_request)):
            return known
        with (
            naming_the_adapter(lora_request.name, path),
            self._locate(lora_request) as files,
        ):
            if not refresh and (known := self._recall(files, path)):
                return known
            with self._pacer.pacing():
                return self._load(files, path)

    def recall(self, lora_request: LoRARequest) -> Adapter | None:
        if lora_request.load_inplace:
            return None
        path = lora_request.path
        is_located = isinstance(lora_request, LocatedRequest)
        located = self._locate(lora_request) if is_located else self._loader.locate_on_disk(path)
        with naming_the_adapter(lora_request.name, path), located as here:
            if here:
                return self._recall(here, path)
        # Weights in memory do not need their download, which may have been evicted.
        files = self._loader.versions.get(path) if is_remote(path) else None
        known = self._recall(files, path, is_evicted=True) if files else None
        return known if known and self.holds(known.digest) else None

    def watch_leases(self, leased: Container[str]) -> None:
        self._leased = leased

    def refuse_larger_than(self, num_bytes: int, setting: str) -> None:
        """Limit an adapter's size, for a device with less room. Call it before any `resolve`."""
        self._loader.largest = min(self._loader.largest, SizeLimit(num_bytes, setting))

    def set_streaming(self, is_streaming: bool) -> None:
        """Have loads make way for steps on the same cores while somebody streams tokens."""
        self._pacer.set_streaming(is_streaming and self._shares_cores)

    def pacing(self) -> AbstractContextManager[None]:
        return self._pacer.pacing()

    @property
    def num_adapters(self) -> int:
        return len(self._weights)

    def audit(self, resident: set[str]) -> None:
        with self._lock:
            assert self._num_bytes == sum(one.data.nbytes for one in self._weights.values())
            assert self._pinned <= resident and not self._is_over_limit()

    def holds(self, digest: str) -> bool:
        with self._lock:
            return digest in self._weights

    def drop(self, digest: str) -> None:
        with self._lock:  # Another thread may have just taken a lease.
            if digest in self._weights and not (digest in self._pinned or digest in self._leased):
                self._num_bytes -= self._weights.pop(digest).data.nbytes

    def fetch(self, adapter: Adapter) -> LoraWeights:
        """An adapter's weights, from memory or by `reload`, for a device that keeps its own
        copy."""
        with self._lock:
            weights = self._weights.get(adapter.digest)
        return self._keep(adapter.digest, weights) if weights else self.reload(adapter)

    def pin(self, digest: str) -> LoraWeights | None:
        """Keep an adapter in memory until `unpin`. Returns it if it is there; if not, `reload`."""
        with self._lock:
            self._pinned.add(digest)
            return self._weights.get(digest)

    def unpin(self, digest: str) -> None:
        with self._lock:
            self._pinned.discard(digest)
            if digest in self._weights:
                self._weights.move_to_end(digest)

    def reload(self, adapter: Adapter) -> LoraWeights:
        """Read a checked adapter again, downloading it if its copy was evicted. `ValueError` if
        its folder or address no longer has that content."""
        try:
            with self._loader.locate_again(adapter) as files, self._pacer.pacing():
                checked = self._loader.read(files)
                if checked.digest == adapter.digest:
                    return self._keep(adapter.digest, self._loader.pack(checked))
            cause = "its files have changed."
        except FAULTS as error:
            cause = as_sentence(error)
        source = adapter.address or adapter.folder
        how = " with load_inplace" if adapter.address else ""
        raise ValueError(
            f"The adapter in {source!r} has left memory, and cannot be read back: {cause} Send the "
            f"request again{how}; if a server loaded it under a name, load that again first."
        )

    def _locate(self, lora_request: LoRARequest) -> AbstractContextManager[AdapterFiles]:
        if isinstance(lora_request, LocatedRequest):
            return nullcontext(lora_request.files)
        return self._loader.locate(lora_request.path, lora_request.load_inplace)

    def _recall(self, files: AdapterFiles, path: str, is_evicted: bool = False) -> Adapter | None:
        known = self._last_reads.get(files)
        if known is None or not (is_evicted or known.fingerprint == files.fingerprint()):
            return None
        tokenizer = self._tokenizers.find(known.tokenizer_key) if known.tokenizer_key else None
        if known.tokenizer_key and tokenizer is None:
            return None
        return _as_adapter(known, files, path, tokenizer)

    def _load(self, files: AdapterFiles, path: str) -> Adapter:
        fingerprint, is_copy = files.fingerprint(), is_remote(path)
        can_be_recalled = is_copy or is_settled(fingerprint)
        try:  # Meanwhile, other requests may still recall these files.
            checked = self._loader.read(files)
            key, tokenizer = self._tokenizers.load(files, checked.vocab_size) or (None, None)
            files.require_unchanged(fingerprint)
            weights = self._weights.get(checked.digest) or self._loader.pack(checked)
        finally:
            with self._lock:
                self._last_reads.pop(files, None)
        num_bytes = self.measure(weights)
        known = _LastRead(
            fingerprint,
            checked.digest,
            num_bytes,
            checked.vocab_size,
            key,
            can_be_recalled,
            is_copy,
        )
        if can_be_recalled:
            self._remember(files, known)
        self._keep(known.digest, weights)
        return _as_adapter(known, files, path, tokenizer)

    def _remember(self, files: AdapterFiles, known: _LastRead) -> None:
        """Record a read, and check two older records, so that deleted folders cannot pile up."""
        with self._lock:
            older = dict(islice(self._last_reads.items(), 2))
            for entry in older:
                self._last_reads.move_to_end(entry)
            self._last_reads[files] = known
            if len(self._last_reads) > _MAX_REMEMBERED:
                self._last_reads.popitem(last=False)
        for entry, read in older.items():
            if not ((read.is_copy and self.holds(read.digest)) or os.path.exists(entry.weights)):
                with self._lock:
                    self._last_reads.pop(entry, None)

    def _keep(self, digest: str, weights: LoraWeights) -> LoraWeights:
        """Cache the weights if there is room; returns the one copy of this content."""
        with self._lock:
            if digest not in self._weights:
                self._weights[digest] = weights
                self._num_bytes += weights.data.nbytes
            self._weights.move_to_end(digest)
            weights = self._weights[digest]
            if self._is_over_limit():
                self._shrink()
            return weights

    def _shrink(self) -> None:
        """Evict idle adapters, least recently used first, and then leased ones, newest first:
        requests are served in order, so the newest is needed last."""
        unpinned = [digest for digest in self._weights if digest not in self._pinned]
        leased = dict.fromkeys(digest for digest in reversed(unpinned) if digest in self._leased)
        for digest in *(digest for digest in unpinned if digest not in leased), *leased:
            if not self._is_over_limit():
                break
            self._num_bytes -= self._weights.pop(digest).data.nbytes

    def _is_over_limit(self) -> bool:
        return len(self._weights) > self._max_count or self._num_bytes > self.max_bytes


def _as_adapter(known: _LastRead, files: AdapterFiles, path: str, tokenizer: Any) -> Adapter:
    return Adapter(
        digest=known.digest,
        num_bytes=known.num_bytes,
        folder=str(files.folder),
        weights_file=files.weights.name,
        vocab_size=known.vocab_size,
        tokenizer=tokenizer,
        tokenizer_key=known.tokenizer_key,
        source=Source(files, known.fingerprint, known.was_settled),
        address=path if is_remote(path) else None,
    )
