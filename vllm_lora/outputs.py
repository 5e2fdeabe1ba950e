"""What a request returns, in vLLM's shape."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_lora.logprobs import Logprob

if TYPE_CHECKING:
    from vllm_lora.lora.request import LoRARequest


@dataclass
class CompletionOutput:
    """One of a request's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # The stop token or string, or an error's cause.
    lora_request: "LoRARequest | None" = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """A request's times, in seconds since the epoch. The properties are newer vLLM's names."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None
    num_generation_tokens: int = 0

    queued_ts = property(lambda self: self.arrival_time)
    scheduled_ts = property(lambda self: self.first_scheduled_time)
    first_token_ts = property(lambda self: self.first_token_time)
    last_token_ts = property(lambda self: self.last_token_time)
    time_in_queue = property(lambda self: self._since_arrival(self.first_scheduled_time))
    first_token_latency = property(lambda self: self._since_arrival(self.first_token_time))

    def _since_arrival(self, moment: float | None) -> float | None:
        return None if moment is None else moment - self.arrival_time


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    lora_request: "LoRARequest | None" = None
    num_cached_tokens: int | None = None
    # Always None here; programs written for vLLM may read them.
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    kv_transfer_params: None = None
