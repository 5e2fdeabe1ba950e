"""Where newer vLLM releases keep the results of a beam search."""

from vllm_lora.beam_search import BeamSearchOutput, BeamSearchSequence

__all__ = ["BeamSearchOutput", "BeamSearchSequence"]
