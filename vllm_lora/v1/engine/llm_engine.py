"""Where newer vLLM releases keep `LLMEngine`."""

from vllm_lora.engine.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
