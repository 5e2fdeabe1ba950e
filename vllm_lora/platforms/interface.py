"""What a platform provides. docs/platforms.md walks through writing one."""

from collections.abc import Container
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from vllm_lora.config import EngineConfig
from vllm_lora.request import Adapter, Request
from vllm_lora.step import AdapterHost, Capacity, Step, StepResult

if TYPE_CHECKING:
    from vllm_lora.lora.request import LoRARequest
    from vllm_lora.model_loader.info import ModelInfo


class AdapterResolver(Protocol):
    def resolve(self, lora_request: "LoRARequest") -> Adapter:
        """Find and check an adapter, or raise `ValueError`. Any thread may call it."""


@runtime_checkable
class AdapterMemory(Protocol):
    """A resolver that remembers the adapters that it has checked."""

    def recall(self, lora_request: "LoRARequest") -> Adapter | None:
        """What `resolve` would give, or None if that would take a download or a read."""


@runtime_checkable
class LeaseWatcher(Protocol):
    """A resolver that evicts the adapters of unfinished requests last."""

    def watch_leases(self, leased: Container[str]) -> None:
        """Keep this live view of the digests that requests hold. Called once, first."""


@runtime_checkable
class AdapterCache(Protocol):
    """A resolver that keeps weights in host memory."""

    def holds(self, digest: str) -> bool: ...

    def fetch(self, adapter: Adapter) -> object:
        """Bring a resolved adapter back into memory, or raise `ValueError`."""

    def drop(self, digest: str) -> None:
        """Free an adapter that the worker no longer holds. An unknown one is ignored."""


@runtime_checkable
class LoadPacer(Protocol):
    """An `AdapterCache` whose loads can hold up steps."""

    def set_streaming(self, is_streaming: bool) -> None:
        """Say whether somebody now reads tokens as they come, and so would notice a slow step."""


class Worker(AdapterHost, Protocol):
    """Runs steps on a device. The engine calls it from one thread at a time."""

    def load(self) -> Capacity:
        """Load the model and set memory aside. Called once, first."""

    def execute(self, step: Step) -> StepResult:
        """Run a step. One with no sequences should wait briefly for a loading adapter."""

    def close(self) -> None:
        """End any threads and processes."""


@runtime_checkable
class RequestChecker(Protocol):
    """A worker that cannot serve every valid request."""

    def check_request(self, request: Request) -> None:
        """Raise `ValueError`, naming the setting that would help. Any thread may call it."""


@runtime_checkable
class HealthChecker(Protocol):
    """A worker that can die between steps."""

    def check_health(self) -> None:
        """Raise `EngineDeadError` if the worker has died."""


@runtime_checkable
class Auditable(Protocol):
    """A worker or an `AdapterCache` that can check its own bookkeeping, for `LLMEngine.audit`."""

    def audit(self, resident: set[str]) -> None:
        """Raise `AssertionError` unless it agrees that these adapters are on the device."""


@runtime_checkable
class ResourceUser(Protocol):
    """A platform whose engine needs more of a Ray cluster than CPUs."""

    def resources(self, config: EngineConfig) -> dict[str, float]:
        """An engine's needs by Ray's names, such as "GPU". The caller may lack the device."""


class Platform(Protocol):
    """A kind of device. The engine calls its methods in order, the first two before any download.

    An optional attribute, `accepts`, holds the names of the optional fields of `EngineConfig` that
    the platform acts on: "tensor_parallel_size", "speculative" and "neuron_overrides".
    """

    def check_config(self, config: EngineConfig) -> None:
        """Raise `ValueError` for settings that cannot work here. Import no SDK."""

    def why_unavailable(self) -> str | None:
        """What is missing, the SDK first and then the hardware, or None if all is there."""

    def build_resolver(self, config: EngineConfig, model: "ModelInfo") -> AdapterResolver:
        """Build what finds and checks adapters. It is called only with `enable_lora`."""

    def build_worker(self, config: EngineConfig, model: "ModelInfo", resolver: Any) -> Worker:
        """Build the worker. `resolver` is what `build_resolver` returned, or None."""
