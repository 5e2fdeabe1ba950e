"""Where older vLLM releases keep `Logprob`."""

from vllm_lora.logprobs import Logprob

__all__ = ["Logprob"]
