"""Render a conversation with a chat template."""

import os
import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

from vllm_lora import checks
from vllm_lora.entrypoints.tool_history import (
    Message,
    checked_call,
    render_history,
    with_content_as_given,
)
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.storage.text import read_text

Probes = dict[Hashable, bool]

CONTENT_FORMATS = "auto", "string", "openai"
# Each type of content part that holds text, and the key that it is under.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_PROBE = "7350246819"
_MAX_PROBES = 64  # Clients may send templates of their own.


def load_template(template: str | os.PathLike[str] | None) -> str | None:
    """The text of a chat template that is given as itself or as the path of its file."""
    if template is None or (isinstance(template, str) and "{" in template):
        return template
    is_path = isinstance(template, str | os.PathLike)
    if not (is_path and os.path.exists(os.path.expanduser(template))):
        checks.invalid("chat_template", template, "a Jinja template, or a file that holds one")
    return read_text(template, "chat_template")


def render(
    tokenizer: Any,
    conversation: Any,
    content_format: str,
    options: dict[str, Any],
    probes: Probes | None = None,
) -> str:
    """Render a conversation. `options` go to `apply_chat_template`. A caller that keeps `probes`
    between calls, on any threads, has the format `auto` worked out once for each template."""
    checks.choice("chat_template_content_format", content_format, CONTENT_FORMATS)
    given = checks.items("messages", conversation)
    messages = [as_message(message, content_format) for message in given]
    if not messages:
        checks.invalid("messages", messages, "a conversation with at least one message")
    if not (options.get("chat_template") or tokenizer.chat_template):
        raise VLLMValidationError(
            "This model has no chat template. Pass chat_template=, or use generate().",
            parameter="chat_template",
        )
    if options.get("add_generation_prompt") and options.get("continue_final_message"):
        checks.invalid("add_generation_prompt", True, "False with continue_final_message")

    def apply(turns: list[Message]) -> str:
        return tokenizer.apply_chat_template(turns, **options | {"tokenize": False})

    def needs_parts() -> bool:
        if probes is None or (key := _probe_key(tokenizer, options)) is None:
            return _needs_parts(apply)
        if (known := probes.get(key)) is None:
            if len(probes) >= _MAX_PROBES:
                probes.clear()
            known = probes[key] = _needs_parts(apply)
        return known

    try:
        if content_format == "auto" and needs_parts():
            content_format = "openai"
            messages = [as_message(message, content_format) for message in messages]
        as_given = list(map(with_content_as_given, messages, given))
        if any(message["role"] == "developer" for message in messages):
            template = tokenizer.get_chat_template(
                options.get("chat_template"), options.get("tools")
            )
            if not re.search("""["']developer["']""", template):
                messages = _without_developer(messages, content_format)
                as_given = _without_developer(as_given, content_format)
        return render_history(apply, as_given, messages)
    except Exception as error:  # A template is a program, and can raise anything.
        raise VLLMValidationError(
            f"The chat template failed: {error}", parameter="messages"
        ) from error


def _without_developer(messages: list[Message], content_format: str) -> list[Message]:
    """Merge developer and system messages into a first system message, as vLLM does."""
    roles = "system", "developer"
    texts = [as_message(m, "string")["content"] for m in messages if m["role"] in roles]
    first = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [as_message(first, content_format), *(m for m in messages if m["role"] not in roles)]


def _probe_key(tokenizer: Any, options: dict[str, Any]) -> Hashable:
    """The cache key for a template's content-format check, or None if it cannot be cached."""
    switches = {name: value for name, value in options.items() if name != "chat_template"}
    if not all(isinstance(value, bool | None) for value in switches.values()):
        return None
    return tokenizer.get_chat_template(options.get("chat_template")), *switches.items()


def _needs_parts(apply: Callable[[list[Message]], str]) -> bool:
    """Whether the template loops over a message's parts, and so leaves a plain string out."""

    def shows_text(content_format: str) -> bool:
        with suppress(Exception):
            return _PROBE in apply(
                [as_message({"role": "user", "content": _PROBE}, content_format)]
            )
        return False

    return not shows_text("string") and shows_text("openai")


def as_message(message: Any, content_format: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.invalid("messages", message, "dicts with a 'role' and a 'content'")
    if not message.keys() & {"content", "tool_calls", "refusal"}:
        checks.invalid("messages", message, "dicts with a 'role' and a 'content'")
    # Clients send back null for each field that an answer lacked, and templates test for the key.
    fields = {key: value for key, value in message.items() if value is not None}
    if calls := checks.items("tool_calls", fields.pop("tool_calls", ())):
        fields["tool_calls"] = list(map(checked_call, calls))
    content = message.get("content") or message.get("refusal") or ""
    parts = [content] if isinstance(content, str) else checks.items("content", content)
    texts = [_text_of(part) for part in parts]
    if content_format == "openai":
        return fields | {"content": [{"type": "text", "text": text} for text in texts]}
    return fields | {"content": "\n".join(texts)}


def _text_of(part: Any) -> str:
    key = _TEXT_KEYS.get(str(part.get("type", "text"))) if isinstance(part, Mapping) else None
    text = part.get(key) if key else part
    if not isinstance(text, str):
        checks.invalid("content", part, "text (images and audio are not supported)")
    return text
