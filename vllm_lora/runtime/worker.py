"""The base class of workers whose model runs on torch tensors."""

from vllm_lora.request import Adapter
from vllm_lora.runtime.adapters import ResidentAdapters
from vllm_lora.runtime.runner import ModelRunner
from vllm_lora.step import Step, StepResult


class TorchWorker:
    """The base of the CPU and CUDA workers. A subclass's `load` sets the two fields below."""

    _runner: ModelRunner
    _adapters: ResidentAdapters | None = None  # None without enable_lora.

    def prepare(self, adapter: Adapter) -> bool:
        assert self._adapters is not None
        return self._adapters.prepare(adapter)

    def evict(self, digest: str) -> None:
        assert self._adapters is not None
        self._adapters.evict(digest)

    def execute(self, step: Step) -> StepResult:
        result, adapters = StepResult(), self._adapters
        if step.sequences:
            result.sequences = self._runner.run(step, adapters.resident if adapters else {})
        elif adapters:
            adapters.wait_briefly()
        if adapters:
            adapters.report_loads(result)
        return result

    def audit(self, resident: set[str]) -> None:
        assert resident == (self._adapters.digests() if self._adapters else set())

    def close(self) -> None:
        if self._adapters:
            self._adapters.close()
