"""How a request's tokens are chosen, and when it stops."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any

from vllm_lora import checks

MAX_SAMPLES = 16384

_UNSUPPORTED = (
    "logits_processors",
    "guided_decoding",
    "structured_outputs",
    "logprob_token_ids",
    "flat_logprobs",
    "repetition_detection",
)


class RequestOutputKind(Enum):
    CUMULATIVE = 0  # Each output holds everything so far.
    DELTA = 1  # Each output holds what is new.
    FINAL_ONLY = 2


@dataclass
class SamplingParams:
    """vLLM's sampling parameters; docs/api.md describes each."""

    n: int = 1
    _: KW_ONLY
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    truncate_prompt_tokens: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    # No effect on results.
    extra_args: dict[str, Any] | None = None
    skip_clone: bool = False
    stream_interval: int | None = None

    # Refused by name when set.
    best_of: int | None = None
    logits_processors: Any = None
    guided_decoding: Any = None
    structured_outputs: Any = None
    logprob_token_ids: Any = None
    flat_logprobs: bool = False
    repetition_detection: Any = None

    def __post_init__(self) -> None:
        for name in _UNSUPPORTED:
            if getattr(self, name):
                checks.unsupported(name)
        if self.best_of not in (None, 1, self.n):
            checks.unsupported("best_of", "Ask for n samples with logprobs=0 and pick among them.")
        self._check_draw()
        self._check_token_rules()
        self._check_stopping()
        self._check_output()

    @classmethod
    def from_optional(cls, **fields: Any) -> "SamplingParams":
        """Like the constructor, with None for a default and `logit_bias` clamped to ±100."""
        given = {k: v for k, v in fields.items() if v is not None or k == "max_tokens"}
        params = cls(**given)
        if params.logit_bias:
            params.logit_bias = {
                t: min(max(b, -100.0), 100.0) for t, b in params.logit_bias.items()
            }
        return params

    def clone(self) -> "SamplingParams":
        """An independent copy, checked again in case fields were assigned."""
        return dataclasses.replace(self)

    def _check_draw(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.positive("top_p", self.top_p, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.seed = None if self.seed == -1 else checks.optional_integer("seed", self.seed)
        if self.temperature > 0:
            self.temperature = max(self.temperature, 0.01)
        elif self.n > 1:
            checks.invalid("n", self.n, "1 when temperature is 0 (greedy samples are all equal)")
        else:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0

    def _check_token_rules(self) -> None:
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.positive("repetition_penalty", self.repetition_penalty)
        self.bad_words = _strings("bad_words", self.bad_words)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                checks.invalid("allowed_token_ids", [], "None or a non-empty list")
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                checks.invalid("logit_bias", self.logit_bias, "a dict from token id to bias")
            # JSON can only carry the ids as strings.
            keys = [
                int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
                for key in self.logit_bias
            ]
            biases = [
                bias if bias == -math.inf else checks.number("logit_bias", bias)
                for bias in self.logit_bias.values()
            ]
            self.logit_bias = dict(zip(_token_ids("logit_bias", keys), biases, strict=True))

    def _check_stopping(self) -> None:
        self.max_tokens = checks.optional_integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            checks.invalid("min_tokens", self.min_tokens, f"at most max_tokens ({self.max_tokens})")
        self.stop = _strings("stop", self.stop)
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.stop and not self.detokenize:
            checks.invalid("detokenize", self.detokenize, "True when stop strings are given")

    def _check_output(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(self, name)
            count = int(count) if isinstance(count, bool) else count
            setattr(self, name, checks.optional_integer(name, count, -1))
        if self.truncate_prompt_tokens != -1:
            checks.optional_integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        self.skip_special_tokens = bool(self.skip_special_tokens)  # Tokenizers take nothing else.
        self.output_kind = RequestOutputKind(self.output_kind)


@dataclass
class BeamSearchParams:
    """vLLM's beam search parameters; docs/decoding.md describes each."""

    beam_width: int
    max_tokens: int | None
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    _: KW_ONLY
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] | None = None

    # Refused by name when set.
    structured_outputs: Any = None
    watermarking: bool | None = None

    def __post_init__(self) -> None:
        for name in ("structured_outputs", "watermarking"):
            if getattr(self, name):
                checks.unsupported(name)
        self.beam_width = checks.integer("beam_width", self.beam_width, 1, MAX_SAMPLES)
        self.length_penalty = checks.number("length_penalty", self.length_penalty)
        self.allowed_token_ids = params_of_a_beam(self).allowed_token_ids


def params_of_a_beam(search: BeamSearchParams) -> SamplingParams:
    """A search's fields as `SamplingParams`, which puts them under the same checks."""
    return SamplingParams(
        max_tokens=search.max_tokens,
        ignore_eos=search.ignore_eos,
        temperature=search.temperature,
        include_stop_str_in_output=search.include_stop_str_in_output,
        skip_special_tokens=search.skip_special_tokens,
        allowed_token_ids=search.allowed_token_ids,
    )


def _strings(name: str, value: Any) -> list[str]:
    strings = [] if value is None else [value] if isinstance(value, str) else value
    return [checks.text(name, string) for string in checks.items(name, strings)]


def _token_ids(name: str, value: Any) -> list[int]:
    return [checks.integer(name, t, 0) for t in checks.items(name, [] if value is None else value)]
