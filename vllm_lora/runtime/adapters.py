"""The adapters that a worker holds or is loading."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Protocol

from vllm_lora.config import EngineConfig
from vllm_lora.host.memory import available_host_bytes
from vllm_lora.host.openmp import beside_steps
from vllm_lora.lora.store import AdapterStore
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.request import Adapter
from vllm_lora.step import StepResult
from vllm_lora_kernels.ops import LoraWeights

# The part of free host memory that adapters may fill by default.
_HOST_FRACTION = 0.25
_IDLE_WAIT_SECONDS = 0.05


def build_store(model: ModelInfo, config: EngineConfig, shares_cores: bool = False) -> AdapterStore:
    assert config.lora is not None
    max_bytes = config.lora.max_cpu_bytes or int(available_host_bytes() * _HOST_FRACTION)
    return AdapterStore(model, config, max_bytes, shares_cores)


class AdapterSource(Protocol):
    """Where a worker gets adapter weights: an `AdapterStore`, or a rank's `ShardInbox`."""

    max_bytes: int

    def refuse_larger_than(self, num_bytes: int, setting: str) -> None: ...

    def fetch(self, adapter: Adapter) -> LoraWeights: ...

    def pin(self, digest: str) -> LoraWeights | None: ...

    def unpin(self, digest: str) -> None: ...

    def reload(self, adapter: Adapter) -> LoraWeights: ...


class ResidentAdapters:
    """A worker's loaded adapters. Loads run in order on one thread, while steps go on."""

    def __init__(self, **limits: Any) -> None:
        self.limits = limits  # The fields of `Capacity` that concern adapters.
        self.resident: dict[str, Any] = {}  # By digest: what `Segment.weights` takes.
        self._loading: dict[Adapter, Future[Any]] = {}
        self._start_loader()

    def prepare(self, adapter: Adapter) -> bool:
        raise NotImplementedError

    def evict(self, digest: str) -> None:
        self.resident.pop(digest, None)
        for adapter in [adapter for adapter in self._loading if adapter.digest == digest]:
            self._loading.pop(adapter).cancel()

    def digests(self) -> set[str]:
        return {*self.resident, *(adapter.digest for adapter in self._loading)}

    def wait_briefly(self) -> None:
        self._survive_fork()
        wait(self._loading.values(), _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def report_loads(self, result: StepResult) -> None:
        for adapter in [adapter for adapter, load in self._loading.items() if load.done()]:
            try:
                self.resident[adapter.digest] = self._loading.pop(adapter).result()
                result.ready_adapters.append(adapter.digest)
            except Exception as error:  # Whatever went wrong, it concerns this adapter only.
                result.failed_adapters[adapter] = str(error) or type(error).__name__

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _start_load(self, adapter: Adapter, load: Callable[[], Any]) -> None:
        self._survive_fork()
        self._loading[adapter] = self._loader.submit(beside_steps, load)

    def _start_loader(self) -> None:
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="adapter-loader")
        self._process_id = os.getpid()

    def _survive_fork(self) -> None:
        """Restart the loader in a forked child, which has lost its thread."""
        if os.getpid() != self._process_id:
            self._start_loader()
            for load in self._loading.values():
                if not load.done():
                    load.set_exception(RuntimeError("A fork cut its adapter's load short."))


class HostAdapters(ResidentAdapters):
    """Adapters that kernels read in the store's own buffers: loading one just pins it."""

    def __init__(self, store: AdapterSource, max_count: int | None) -> None:
        # The store keeps idle adapters itself, and knows better which to drop.
        super().__init__(
            max_adapters=max_count, adapter_bytes=store.max_bytes, keeps_idle_adapters=False
        )
        self._store = store

    def prepare(self, adapter: Adapter) -> bool:
        weights = self._store.pin(adapter.digest)
        if weights is None:
            self._start_load(adapter, partial(self._store.reload, adapter))
            return False
        self.resident[adapter.digest] = weights
        return True

    def evict(self, digest: str) -> None:
        super().evict(digest)
        self._store.unpin(digest)
