"""Where newer vLLM releases keep `AsyncLLMEngine`, and what they call it."""

from vllm_lora.engine.async_llm_engine import AsyncLLMEngine as AsyncLLM

__all__ = ["AsyncLLM"]
