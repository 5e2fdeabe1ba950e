"""Explains why `device="neuron"` is unavailable."""

from importlib.util import find_spec
from pathlib import Path

from vllm_lora.config import EngineConfig


class NeuronPlatform:
    def check_config(self, config: EngineConfig) -> None:
        pass

    def why_unavailable(self) -> str:
        reason = "this release has no Neuron worker"
        if find_spec("neuronx_distributed_inference") is None:
            return f"neuronx-distributed-inference is not installed, and {reason}"
        if not any(Path("/dev").glob("neuron*")):
            return f"no Neuron device is visible, and {reason}"
        return reason
