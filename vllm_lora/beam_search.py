"""What `LLM.beam_search` returns, in vLLM's shape."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm_lora.logprobs import Logprob

if TYPE_CHECKING:
    from vllm_lora.lora.request import LoRARequest


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # The prompt, then the output.
    logprobs: list[dict[int, Logprob]]  # The candidates for each token of the output.
    lora_request: "LoRARequest | None" = None
    cum_logprob: float = 0.0
    text: str | None = None  # Of all the tokens.
    finish_reason: str | None = None  # "length" at the end of the context, or "error".
    stop_reason: int | str | None = None  # An error's cause.
    orig_prompt: dict[str, Any] | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # Best first.
