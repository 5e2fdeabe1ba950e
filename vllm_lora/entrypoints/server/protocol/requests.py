"""Request bodies, and the engine's parameters that they stand for.

Types are checked here, and values by the engine.
"""

import re
import reprlib
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt, ValidationError

from vllm_lora import checks
from vllm_lora.config import SamplingConfig
from vllm_lora.entrypoints.server.protocol.json_parts import from_json
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

MAX_NAME_CHARACTERS, MAX_ID_CHARACTERS = 1024, 256
# Every stop string and bad word is looked for at every token, while all other requests wait.
_MAX_WORDS = 256

_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS)]
_Words = Annotated[list[_Name], Field(max_length=_MAX_WORDS, fail_fast=True)]
_TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]

_NOTHING: tuple[Any, ...] = None, False, "", [], {}
_UNSERVED_FIELDS = """
    tools functions audio suffix prompt_embeds structured_outputs structural_tag guided_decoding
    guided_regex guided_choice guided_grammar logits_processors logprob_token_ids watermarking
    repetition_detection kv_transfer_params moderation return_prompt_text return_token_offsets"""
# Fields of OpenAI and vLLM that would change the answer, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "thinking_token_budget": (-1,),
    "reasoning_effort": ("none", ""),
    "verbosity": ("medium",),
    "guided_json": (),
    "web_search_options": (),
} | dict.fromkeys(_UNSERVED_FIELDS.split(), _NOTHING)
# Other servers choose an adapter with such fields, so ignoring one would give the base's answer.
_ADAPTER_WORD = re.compile(r"(?i:lora|adapt[eo]r|peft)(?!tion|tory|do\b|l\b)")
_MODEL_FIELD = re.compile(r"models?([_-]?(name|id|path))?", re.IGNORECASE)
# Names, objects and lists in unknown fields. They are searched while other requests wait.
_MAX_UNKNOWN = 4096
_LOAD_WORD = re.compile(r"scal(e|ing)|strength|alpha|revision|subfolder", re.IGNORECASE)


class JsonBody(BaseModel):
    @classmethod
    def advice_against(cls, name: str, value: Any, model: Any) -> str | None:
        """What to send instead of an unknown field that must not be ignored, or else None."""
        return None


class ModelBody(JsonBody):
    model: Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)] = ""
    lora_scale: float = 1.0

    @classmethod
    def advice_against(cls, name: str, value: Any, model: Any) -> str | None:
        if _ADAPTER_WORD.search(name) or (_MODEL_FIELD.fullmatch(name) and value != model):
            return "Give the adapter's name as model, and its strength as lora_scale."
        return None


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class GenerationBody(ModelBody):
    """The fields that completions and chats share. None is the server's default."""

    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: Any = None
    allowed_token_ids: _TokenIds | None = None
    bad_words: _Words | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: _Words | None = None
    stop_token_ids: _TokenIds | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = True
    use_beam_search: bool = False
    length_penalty: float = 1.0

    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**63)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: _Name | None = None
    priority: int = 0

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    prompt_logprobs: int | None = None
    return_tokens_as_token_ids: bool | None = None
    return_token_ids: bool = False
    request_id: Annotated[str, Field(max_length=MAX_ID_CHARACTERS)] = ""


class CompletionBody(GenerationBody):
    prompt: Any
    max_tokens: int | None = 16
    logprobs: int | None = None


class Conversation(BaseModel):
    messages: Any = None
    add_generation_prompt: bool | None = None  # By default, unless the last message is continued.
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None

    @property
    def adds_generation_prompt(self) -> bool:
        given = self.add_generation_prompt
        return not self.continue_final_message if given is None else given


class ChatBody(GenerationBody, Conversation):
    messages: Any
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False


class TokenizeBody(ModelBody, Conversation):
    prompt: str | None = None
    add_special_tokens: bool | None = None  # By default, to a prompt only.
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: _TokenIds


class UnloadBody(JsonBody):
    lora_name: _Name


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False
    is_3d_lora_weight: bool = False
    lora_int_id: Any = None  # The server gives its own.

    @classmethod
    def advice_against(cls, name: str, value: Any, model: Any) -> str | None:
        if _ADAPTER_WORD.search(name) or _LOAD_WORD.search(name):
            return (
                "A load takes lora_name and lora_path, which may be org/name/subfolder@revision. "
                "Each request gives its own lora_scale."
            )
        return None


def read_body[Body: JsonBody](kind: type[Body], content: bytes) -> Body:
    """Parse and check a body. Null stands for a field's default. As in vLLM, an unknown field is
    ignored, unless it reads as choosing an adapter."""
    fields = from_json(content)
    if not isinstance(fields, dict):
        raise VLLMValidationError(f"The body must be a JSON object, got {reprlib.repr(fields)}.")
    # But a null max_tokens is no limit.
    fields = {name: v for name, v in fields.items() if v is not None or name == "max_tokens"}
    for name in sorted(fields.keys() & _UNSUPPORTED.keys()):
        if fields[name] not in _UNSUPPORTED[name]:
            checks.unsupported(name)
    known = {*kind.model_fields, "metadata"}  # That one of OpenAI's holds only labels.
    for path, name, value in _set_fields({k: v for k, v in fields.items() if k not in known}):
        if advice := kind.advice_against(name, value, fields.get("model")):
            checks.unsupported(path, advice)
    if isinstance(stop := fields.get("stop"), str):
        fields["stop"] = [stop] if stop else []
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        problem = f"{first['msg']}, got {reprlib.repr(first['input'])}"
        problem = "it is required" if first["type"] == "missing" else problem
        raise VLLMValidationError(f"{name} is not valid: {problem}.", parameter=name) from None


def _set_fields(fields: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The path, name and value of each field that is set, at any level."""
    found: list[tuple[str, Any]] = [("", fields)]
    for outer, holder in found:
        if isinstance(holder, list):
            inner = (item for item in holder if type(item) in (dict, list))
            found += ((outer, item) for item in islice(inner, _MAX_UNKNOWN))
        elif isinstance(holder, dict):
            for name, value in islice(holder.items(), _MAX_UNKNOWN):
                path = (outer + name)[:MAX_NAME_CHARACTERS]
                found.append((f"{path}.", value))
                if type(value) in (int, float) or value not in _NOTHING:  # 0 is an id, or a scale.
                    yield path, name[:MAX_NAME_CHARACTERS], value
        if len(found) > _MAX_UNKNOWN:
            raise VLLMValidationError(
                f"The body's unknown fields hold {_MAX_UNKNOWN} or more parts. Leave them out."
            )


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
    """Turns a body into `SamplingParams` or `BeamSearchParams`, over the server's defaults."""

    def __init__(
        self, config: SamplingConfig, defaults: dict[str, Any], max_model_len: int
    ) -> None:
        self._defaults, self._max_model_len = defaults, max_model_len
        # As in vLLM, a length that the operator set is a cap, and the model's own only a default.
        is_cap = config.generation_config not in ("auto", "vllm") or bool(
            config.override_generation_config.keys() & {"max_tokens", "max_new_tokens"}
        )
        self._max_tokens: int | None = defaults.get("max_tokens") if is_cap else None

    def params(
        self, body: GenerationBody, logprobs: int | None
    ) -> SamplingParams | BeamSearchParams:
        given = {name: value for name in _SHARED if (value := getattr(body, name)) is not None}
        given.pop("truncate_prompt_tokens", None)  # It goes with the side to cut.
        for name in given.keys() & {"stop_token_ids", "allowed_token_ids"}:
            given[name] = list(dict.fromkeys(given[name]))  # Repeats would slow every step.
        if given.get("max_tokens", 0) > self._max_model_len:
            wanted = f"at most max_model_len ({self._max_model_len})"
            checks.invalid("max_tokens", given["max_tokens"], wanted)
        fields: dict[str, Any] = {"max_tokens": None, **self._defaults, **given}
        if "max_tokens" not in given and fields["max_tokens"]:
            fields["max_tokens"] = max(fields["max_tokens"], body.min_tokens)
        if self._max_tokens:
            fields["max_tokens"] = min(fields["max_tokens"], self._max_tokens)
        if body.use_beam_search:
            return _search(body, fields, logprobs)
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams.from_optional(**fields, logprobs=logprobs, output_kind=kind)


def _search(body: GenerationBody, fields: dict[str, Any], logprobs: int | None) -> BeamSearchParams:
    for name, neutral in _BEYOND_BEAMS.items():
        if getattr(body, name) not in (None, neutral):
            checks.unsupported(name, "A request with use_beam_search must leave it unset.")
    if body.best_of not in (None, 1, body.n):
        checks.unsupported("best_of", "With use_beam_search, n is the beam width.")
    if logprobs is not None and not 0 <= logprobs <= 2 * body.n:
        checks.invalid("logprobs", logprobs, f"from 0 to {2 * body.n}, a beam's candidates")
    names = "ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "allowed_token_ids"
    return BeamSearchParams(
        body.n,
        fields["max_tokens"],
        length_penalty=body.length_penalty,
        **{name: fields[name] for name in names if name in fields},
    )
