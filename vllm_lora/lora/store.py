"""Adapters in host memory, keyed by content, over their folders on disk."""

import math
import threading
from collections import OrderedDict
from pathlib import Path
from weakref import WeakValueDictionary

from vllm_lora.config import LoraConfig
from vllm_lora.exceptions import LoRAAdapterNotFoundError, VLLMValidationError
from vllm_lora.lora import folder as adapter_folder
from vllm_lora.lora.reader import AdapterReader
from vllm_lora.lora.request import LoRARequest
from vllm_lora.models.info import ModelInfo
from vllm_lora.request import Adapter
from vllm_lora_kernels.ops import LoraWeights


class AdapterStore:
    """Safe to use from several threads. The bound in count and bytes includes pinned adapters."""

    def __init__(self, model: ModelInfo, config: LoraConfig, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._largest = max_bytes, "max_cpu_lora_bytes"
        self._max_count = config.max_cpu_loras or math.inf
        self._reader = AdapterReader(model.build(), config)
        self._tokenizer = model.tokenizer
        self._lock = threading.Lock()
        self._weights: OrderedDict[str, LoraWeights] = OrderedDict()  # Least recently used first.
        self._num_bytes = 0
        self._pinned: set[str] = set()
        # What each folder held when last read: fingerprint, digest and size.
        self._checked: dict[Path, tuple[adapter_folder.Fingerprint, str, int]] = {}
        # An `Adapter` lives as long as a request refers to it, which tells us what is wanted.
        self._wanted: WeakValueDictionary[tuple[str, str], Adapter] = WeakValueDictionary()

    def resolve(self, lora_request: LoRARequest) -> Adapter:
        """Check the files as they are now. Unchanged ones are not read again."""
        try:
            return self._resolve(
                adapter_folder.locate(lora_request.path), lora_request.load_inplace
            )
        except (ValueError, OSError) as error:
            is_missing = isinstance(error, LoRAAdapterNotFoundError | FileNotFoundError)
            raise (LoRAAdapterNotFoundError if is_missing else VLLMValidationError)(
                f"Cannot load adapter {lora_request.name!r} from {lora_request.path!r}: "
                + _sentence(error),
                parameter="lora_request",
            ) from error

    def refuse_larger_than(self, num_bytes: int, setting: str) -> None:
        """For a device with less room than the host. Call it before any `resolve`."""
        self._largest = min(self._largest, (num_bytes, setting))

    def fetch(self, adapter: Adapter) -> LoraWeights:
        """From memory or, failing that, by `reload`: for a device that keeps its own copy."""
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
        """Read a checked adapter again; `ValueError` if its folder no longer has that content."""
        try:
            digest, weights = self._reader.read(Path(adapter.folder))
            if digest == adapter.digest:
                return self._keep(digest, weights)
            cause = "its files have changed."
        except (ValueError, OSError) as error:
            cause = _sentence(error)
        raise ValueError(
            f"The adapter in {adapter.folder!r} left memory while the request waited, and cannot "
            f"be read back: {cause} Send the request again."
        )

    def _resolve(self, folder: Path, force_read: bool) -> Adapter:
        files = adapter_folder.fingerprint(folder)
        known = self._checked.get(folder)
        if known is not None and known[0] == files and not force_read:
            return self._handle(known[1], known[2], folder)
        is_settled = adapter_folder.is_settled(files)
        self._checked.pop(folder, None)
        digest, weights = self._reader.read(folder)
        if any(name not in adapter_folder.ADAPTER_FILES for name, *_ in files):
            adapter_folder.check_tokenizer(folder, self._tokenizer)
        if adapter_folder.fingerprint(folder) != files:
            raise ValueError("its files changed while they were read. Try again once it is saved")
        largest, setting = self._largest
        if weights.data.nbytes > largest:
            raise ValueError(
                f"it takes {weights.data.nbytes} bytes, and adapters may take {largest} in all. "
                f"Raise {setting}"
            )
        if is_settled:
            self._checked[folder] = files, digest, weights.data.nbytes
        adapter = self._handle(digest, weights.data.nbytes, folder)
        self._keep(digest, weights)
        return adapter

    def _handle(self, digest: str, num_bytes: int, folder: Path) -> Adapter:
        with self._lock:
            adapter = Adapter(digest, num_bytes, str(folder))
            return self._wanted.setdefault((digest, adapter.folder), adapter)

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
        wanted = {digest for digest, _ in self._wanted}
        unpinned = [digest for digest in self._weights if digest not in self._pinned]
        # Requests are served in order, so among wanted adapters the newest is needed last.
        victims = [d for d in unpinned if d not in wanted] + [
            d for d in unpinned[::-1] if d in wanted
        ]
        for digest in victims:
            if not self._is_over_limit():
                break
            self._num_bytes -= self._weights.pop(digest).data.nbytes

    def _is_over_limit(self) -> bool:
        return len(self._weights) > self._max_count or self._num_bytes > self.max_bytes


def _sentence(error: Exception) -> str:
    return str(error) if str(error).endswith((".", "?")) else f"{error}."
