"""From a request's body to the engine's parameters."""

from typing import Any

from vllm_lora import checks
from vllm_lora.config import SamplingConfig
from vllm_lora.entrypoints.server.bodies import GenerationBody
from vllm_lora.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

_SHARED = SamplingParams.__dataclass_fields__.keys() & GenerationBody.model_fields.keys()
# What a beam search cannot follow, each with its neutral value. It draws nothing, so the settings
# of a draw do not concern it.
_BEYOND_BEAMS = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "bad_words": [],
    "min_tokens": 0,
    "stop": [],
    "stop_token_ids": [],
    "spaces_between_special_tokens": True,
    "prompt_logprobs": None,
}


class Sampling:
    def __init__(
        self, config: SamplingConfig, defaults: dict[str, Any], max_model_len: int
    ) -> None:
        self._defaults, self._max_model_len = defaults, max_model_len
        # As in vLLM, a length that the operator set is a cap, and the model's own only a default.
        is_cap = config.generation_config not in ("auto", "vllm") or bool(
            config.override_generation_config.keys() & {"max_tokens", "max_new_tokens"}
        )
        self._most_tokens: int | None = defaults.get("max_tokens") if is_cap else None

    def params(
        self, body: GenerationBody, logprobs: int | None
    ) -> SamplingParams | BeamSearchParams:
        given = {name: value for name in _SHARED if (value := getattr(body, name)) is not None}
        given.pop("truncate_prompt_tokens", None)  # It goes with the side to cut.
        for name in given.keys() & {"stop_token_ids", "allowed_token_ids"}:
            given[name] = list(dict.fromkeys(given[name]))  # Repeats would slow every step.
        if given.get("max_tokens", 0) > self._max_model_len:
            wanted = f"at most max_model_len ({self._max_model_len})"
            checks.reject("max_tokens", given["max_tokens"], wanted)
        fields: dict[str, Any] = {"max_tokens": None, **self._defaults, **given}
        if "max_tokens" not in given and fields["max_tokens"]:
            fields["max_tokens"] = max(fields["max_tokens"], body.min_tokens)
        if self._most_tokens:
            fields["max_tokens"] = min(fields["max_tokens"], self._most_tokens)
        if body.use_beam_search:
            return _search(body, fields, logprobs)
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams.from_optional(**fields, logprobs=logprobs, output_kind=kind)


def _search(body: GenerationBody, fields: dict[str, Any], logprobs: int | None) -> BeamSearchParams:
    for name, neutral in _BEYOND_BEAMS.items():
        if getattr(body, name) not in (None, neutral):
            checks.refuse(name, "A request with use_beam_search must leave it unset.")
    if body.best_of not in (None, 1, body.n):
        checks.refuse("best_of", "With use_beam_search, n is the beam width.")
    if logprobs is not None and not 0 <= logprobs <= 2 * body.n:
        checks.reject("logprobs", logprobs, f"from 0 to {2 * body.n}, a beam's candidates")
    names = "ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "allowed_token_ids"
    return BeamSearchParams(
        body.n,
        fields["max_tokens"],
        length_penalty=body.length_penalty,
        **{name: fields[name] for name in names if name in fields},
    )
