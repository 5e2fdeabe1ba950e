"""The engine's statistics, and the callbacks through which metrics follow it."""

from typing import NamedTuple, Protocol

from vllm_lora.engine.outputs.beam_state import BeamState
from vllm_lora.engine.outputs.request_state import RequestState
from vllm_lora.request import Request
from vllm_lora.step import Step, StepResult

State = RequestState | BeamState


class Observer(Protocol):
    """Callbacks for metrics. They run between steps, so each must be quick and change nothing."""

    def stepped(self, step: Step, result: StepResult) -> None: ...

    def advanced(self, state: State) -> None:
        """Note that a request's `metrics` may have changed."""

    def ended(self, state: State) -> None:
        """Note a request's end. It is called once for each, however it ends."""

    def adapter_read(self, seconds: float) -> None:
        """Note the time that an adapter's files took to read. This one runs on an event loop."""

    def adapter_arrived(self, seconds: float) -> None:
        """Note the time that the worker took to bring in an adapter."""


class EngineStats(NamedTuple):
    """The engine's queues and memory at one moment."""

    running: set[Request]
    waiting: set[Request]
    num_running_sequences: int
    num_waiting_sequences: int
    num_used_blocks: int
    num_preemptions: int
    num_resident_adapters: int  # On the device, or on their way there.
    num_cached_adapters: int  # In host memory.
    num_leases: int
