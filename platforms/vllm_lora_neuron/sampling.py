"""Choose between the engine's sampler on the host and the compiled model's on-device one."""

from dataclasses import dataclass

from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.request import SamplingRules
from vllm_lora.sampling_params import SamplingParams

GREEDY = 1.0, 1.0, 1.0  # top_k, top_p and temperature. A temperature of 0 would be divided by.
_MAX_TEMPERATURE = 100  # The device masks a logit with -3000, and then divides it.
# Those that the device's sampler lacks, each with its neutral value.
_EDITS = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_tokens": 0,
}


@dataclass(frozen=True)
class SamplingRouter:
    """Decides where requests are sampled. The host samples if the model gives logits, since only
    the host follows the engine's seed and notices an overflow. Otherwise the device does, and a
    request that it would only approximate is refused."""

    vocab_size: int
    device_top_k: int  # The most tokens that the device draws from: 0 with no sampler, 1 if greedy.
    has_logits: bool
    has_draft: bool = False

    def check(self, rules: SamplingRules) -> None:
        if rules.params.prompt_logprobs is not None:
            raise VLLMValidationError(
                "prompt_logprobs is not supported on Neuron, where the model gives logits for a "
                "prompt's last token only. Use device='cuda' or 'cpu'.",
                parameter="prompt_logprobs",
            )
        if self.has_logits:
            return
        if rules.beam_search:
            raise self._refusal(["beam search"], "beam_width")
        if names := self._beyond_the_device(rules.params):
            raise self._refusal(names, names[0])

    def device_settings(self, params: SamplingParams) -> tuple[float, float, float]:
        """The row of NxDI's `sampling_params` for a request that passed `check`."""
        if self.has_logits or _is_greedy(params):
            return GREEDY
        return self._top_k(params), params.top_p, params.temperature

    def _beyond_the_device(self, params: SamplingParams) -> list[str]:
        wanted = {name: getattr(params, name) != neutral for name, neutral in _EDITS.items()} | {
            "logprobs": params.logprobs is not None,
            "logit_bias": params.logit_bias,
            "allowed_token_ids": params.allowed_token_ids,
            "bad_words": params.bad_words,
        }
        if not _is_greedy(params) and self.device_top_k == 1:
            wanted["temperature"] = True
        elif not _is_greedy(params):
            wanted |= {
                "temperature": params.temperature > _MAX_TEMPERATURE,
                "min_p": params.min_p,
                "seed": params.seed is not None,
                "top_p": params.top_p < 1,  # The device drops the token that crosses it.
                "top_k": self._top_k(params) > self.device_top_k,
            }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def _refusal(self, names: list[str], parameter: str) -> VLLMValidationError:
        advice = "Remove output_logits from override_neuron_config, so that the host samples."
        if self.has_draft:
            advice = "Speculative decoding is greedy: start the engine without it."
        elif "top_k" in names:
            advice = f"It needs a top_k from 1 to {self.device_top_k}. {advice}"
        elif "temperature" in names and self.device_top_k == 1:
            advice = f"As compiled, it serves only greedy requests. {advice}"
        return VLLMValidationError(
            f"The on-device sampler cannot follow this request's {', '.join(names)}. {advice} "
            "A setting that you did not give may come from the model's generation_config.json.",
            parameter=parameter,
        )

    def _top_k(self, params: SamplingParams) -> int:
        """The number of tokens to draw from. To the device, 0 or -1 would mean a uniform draw."""
        return params.top_k if 0 < params.top_k < self.vocab_size else self.vocab_size


def _is_greedy(params: SamplingParams) -> bool:
    return not params.temperature or params.top_k == 1
