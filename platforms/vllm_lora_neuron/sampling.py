"""Who picks a request's tokens: the compiled model's own sampler, or the engine's, on the host."""

import logging
from dataclasses import dataclass

from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.request import SamplingRules
from vllm_lora.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

GREEDY = 1.0, 1.0, 1.0  # top_k, top_p and temperature. A temperature of 0 would be divided by.
_MAX_TEMPERATURE = 100  # The device masks a logit with -3000, and then divides it.
_MIN_TOP_P = 1e-30  # Still above 0 in float32, as the SDK demands.
_ENABLE_HOST = "Start the engine with override_neuron_config={'output_logits': True}"
# Those that the device's sampler lacks, each with its neutral value.
_EDITS = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_tokens": 0,
}


@dataclass
class SamplingRouter:
    vocab_size: int
    device_top_k: int  # The most tokens that the device draws from: 0 with no sampler, 1 if greedy.
    has_logits: bool
    has_draft: bool = False
    _has_warned: bool = False

    def check(self, rules: SamplingRules) -> None:
        params = rules.params
        if params.prompt_logprobs is not None:
            raise VLLMValidationError(
                "prompt_logprobs is not supported on Neuron, where the model gives logits for a "
                "prompt's last token only. Use device='cuda' or 'cpu'.",
                parameter="prompt_logprobs",
            )
        if self.has_logits:
            return
        if name := "beam search" if rules.beam_search else self._beyond_the_device(params):
            advice = f"{_ENABLE_HOST}, to sample such requests on the host"
            if self.has_draft:
                advice = "Speculative decoding is greedy: start the engine without it"
            elif name == "top_k":
                advice = f"Its limit is {self.device_top_k}. {advice}"
            raise VLLMValidationError(
                f"This request's {name} is beyond the on-device sampler that the model was "
                f"compiled with. {advice}.",
                parameter="beam_width" if rules.beam_search else name,
            )
        if not (self._has_warned or self._is_exact(params)):
            self._has_warned = True
            logger.warning(
                "The on-device sampler draws from the %d likeliest tokens at most, and its top_p "
                "leaves out the token that crosses the threshold. %s to sample exactly.",
                self.device_top_k,
                _ENABLE_HOST,
            )

    def device_settings(self, params: SamplingParams) -> tuple[float, float, float] | None:
        """None if the host samples."""
        if self.has_logits and (self._beyond_the_device(params) or not self._is_exact(params)):
            return None
        if _is_greedy(params):
            return GREEDY
        # To the device, a top_k of 0 or -1 means a uniform draw.
        top_k = min(self._top_k(params), self.device_top_k)
        return top_k, max(params.top_p, _MIN_TOP_P), params.temperature

    def _beyond_the_device(self, params: SamplingParams) -> str | None:
        wanted = {name: getattr(params, name) != neutral for name, neutral in _EDITS.items()} | {
            "logprobs": params.logprobs is not None,
            "logit_bias": params.logit_bias,
            "allowed_token_ids": params.allowed_token_ids,
            "bad_words": params.bad_words,
        }
        if not _is_greedy(params):
            wanted |= {
                "temperature": self.device_top_k == 1 or params.temperature > _MAX_TEMPERATURE,
                "top_k": params.top_k > 0 and self._top_k(params) > self.device_top_k,
                "min_p": params.min_p,
                "seed": params.seed is not None,
            }
        return next((name for name, is_wanted in wanted.items() if is_wanted), None)

    def _is_exact(self, params: SamplingParams) -> bool:
        if _is_greedy(params):
            return self.device_top_k > 0
        return params.top_p == 1 and self._top_k(params) <= self.device_top_k

    def _top_k(self, params: SamplingParams) -> int:
        return params.top_k if 0 < params.top_k < self.vocab_size else self.vocab_size


def _is_greedy(params: SamplingParams) -> bool:
    return not params.temperature or params.top_k == 1
