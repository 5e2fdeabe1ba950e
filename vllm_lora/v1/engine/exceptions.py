"""Where newer vLLM releases keep `EngineDeadError`."""

from vllm_lora.exceptions import EngineDeadError

__all__ = ["EngineDeadError"]
