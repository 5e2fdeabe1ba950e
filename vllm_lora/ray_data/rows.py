"""From a row's columns to a request, and from its output to Ray's columns."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

from vllm_lora import checks
from vllm_lora.engine.inputs.prompts import PromptEncoder
from vllm_lora.entrypoints.sandbox.renderer import Chat
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.logprobs import Logprob
from vllm_lora.outputs import RequestOutput
from vllm_lora.ray_data.plan import Plan
from vllm_lora.sampling_params import SamplingParams
from vllm_lora.storage.remote import is_remote, redacted

Row = dict[str, Any]

ERROR_COLUMN = "__inference_error__"
_MULTIMODAL = "multimodal_data", "mm_processor_kwargs", "multimodal_uuids"
_CONSUMED = "sampling_params", "tokenized_prompt", "tokenization_kwargs", *_MULTIMODAL
_PROMPT_IN_AN_ERROR = 500  # Characters.


def adapter_of(row: Row, plan: Plan) -> tuple[str, str] | None:
    """The name and path of a row's adapter, or None for the base model."""
    if (name := _cell(row, "model")) is None:
        return None
    if (name := checks.path_or_name("model", name)) == plan.engine_args.model:
        return None
    if is_remote(name):
        wanted = (
            "a folder, a Hub id or a name under dynamic_lora_loading_path (put the store there)"
        )
        checks.invalid("model", redacted(name), wanted)
    if not (root := plan.adapter_root):
        return name, name
    if {"", ".", ".."} & set(name.removesuffix("/").replace("\\", "/").split("/")):
        checks.invalid("model", name, "a name under dynamic_lora_loading_path")
    if not is_remote(root):  # Absolute, so that a missing folder is not looked for on the Hub.
        root = os.path.abspath(os.path.expanduser(root))
    return name, f"{root.removesuffix('/')}/{name}"


def params_of(row: Row) -> SamplingParams:
    fields = _required(row, "sampling_params", "a dict of SamplingParams keywords")
    if not isinstance(fields, Mapping):
        checks.invalid("sampling_params", fields, "a dict of SamplingParams keywords")
    return SamplingParams(**_without_gaps(fields, keep="max_tokens"))


def chat_of(row: Row, options: dict[str, Any], prompts: PromptEncoder) -> Chat:
    given = _required(
        row, "messages", "a conversation, or a 'prompt' with chat_template_stage=False"
    )
    messages = [
        _without_gaps(message, keep="content") if isinstance(message, Mapping) else message
        for message in checks.items("messages", given)
    ]
    last = messages[-1] if messages else None
    is_question = isinstance(last, Mapping) and last.get("role") == "user"
    turn = {"add_generation_prompt": is_question, "continue_final_message": not is_question}
    return Chat(prompts, messages, "auto", turn | options, options.get("chat_template"))


def prompt_of(row: Row, plan: Plan, rendered: str | None) -> tuple[Any, dict[str, Any]]:
    """A row's prompt and its `tokenization_kwargs`. `rendered` is the text of its chat."""
    for column in _MULTIMODAL:
        if _cell(row, column):
            checks.unsupported(f"The column {column!r}", "Only text is served.")
    options = _without_gaps(_cell(row, "tokenization_kwargs") or {})
    text = _cell(row, "prompt")
    if rendered is not None:
        text = rendered
        options.setdefault("add_special_tokens", False)  # The template writes those that belong.
    if not plan.tokenizes and (token_ids := _cell(row, "tokenized_prompt")) is not None:
        return {"prompt": text, "prompt_token_ids": token_ids}, options
    if text is None:
        _required(row, "prompt", "text, or a 'tokenized_prompt' with tokenize_stage=False")
    return {"prompt": text}, options


def answered(row: Row, output: RequestOutput, text: str) -> Row:
    sample = output.outputs[0]
    return _kept(row) | {
        "prompt": output.prompt or "",
        "prompt_token_ids": list(output.prompt_token_ids),
        "num_input_tokens": len(output.prompt_token_ids),
        "generated_text": text,
        "generated_tokens": list(sample.token_ids),
        "num_generated_tokens": len(sample.token_ids),
        "logprobs": _logprobs(sample.logprobs),
        "prompt_logprobs": _logprobs(output.prompt_logprobs),
        "metrics": output.metrics and dataclasses.asdict(output.metrics),
        "embeddings": None,
        ERROR_COLUMN: "",
    }


def failed(row: Row, error: Exception) -> Row:
    prompt = row.get("prompt")
    return _kept(row) | {
        "prompt": prompt[:_PROMPT_IN_AN_ERROR] if isinstance(prompt, str) else "",
        "num_input_tokens": 0,
        "generated_text": "",
        "generated_tokens": [],
        "num_generated_tokens": 0,
        **dict.fromkeys(["prompt_token_ids", "logprobs", "prompt_logprobs"]),
        **dict.fromkeys(["metrics", "embeddings"]),
        "request_id": -1,
        "time_taken_llm": -1.0,
        "params": "",
        ERROR_COLUMN: f"{type(error).__name__}: {error}",
    }


def has_failed(row: Row) -> bool:
    return bool(_cell(row, ERROR_COLUMN))


def _required(row: Row, column: str, content: str) -> Any:
    if (value := _cell(row, column)) is None:
        raise VLLMValidationError(
            f"The row has no {column!r}. Have preprocess give {content}.", parameter=column
        )
    return value


def _cell(row: Row, column: str) -> Any:
    """A column's value in Python's own types. None if empty, which pandas writes as NaN."""
    value = _plain(row.get(column))
    return None if isinstance(value, float) and math.isnan(value) else value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _without_gaps(fields: Mapping[str, Any], keep: str = "") -> dict[str, Any]:
    """Drop the None values that Arrow adds to give every dict of a column the same keys."""
    return {key: value for key, value in fields.items() if value is not None or key == keep}


def _kept(row: Row) -> Row:
    return {column: value for column, value in row.items() if column not in _CONSUMED}


def _logprobs(positions: Any) -> list[dict[int, dict[str, Any]] | None] | None:
    def as_dicts(found: dict[int, Logprob]) -> dict[int, dict[str, Any]]:
        return {token: dataclasses.asdict(logprob) for token, logprob in found.items()}

    return None if positions is None else [found and as_dicts(found) for found in positions]
