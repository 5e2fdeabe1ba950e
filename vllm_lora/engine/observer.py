"""What the engine tells those who keep statistics on it."""

from typing import NamedTuple, Protocol

from vllm_lora.engine.outputs.beam_state import BeamState
from vllm_lora.engine.outputs.request_state import RequestState
from vllm_lora.request import Request
from vllm_lora.step import Step, StepResult

State = RequestState | BeamState


class Observer(Protocol):
    """Called between steps, on their thread: each call must be quick, and change nothing."""

    def stepped(self, step: Step, result: StepResult) -> None: ...

    def advanced(self, state: State) -> None:
        """The request's `metrics` may have changed."""

    def ended(self, state: State) -> None:
        """Called once for each request, however it ends."""

    def adapter_read(self, seconds: float) -> None:
        """An adapter's files took this long to read. Unlike the rest, called on an event loop."""

    def adapter_arrived(self, seconds: float) -> None:
        """The worker took this long to bring in an adapter that it did not hold."""


class EngineStats(NamedTuple):
    """The engine's queues and memory at one moment."""

    running: set[Request]
    waiting: set[Request]
    num_used_blocks: int
    num_preemptions: int
    num_resident_adapters: int  # On the device, or on their way there.
    num_cached_adapters: int  # In host memory.
    num_leases: int
