"""Render a conversation with a chat template."""

import os
import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_lora import checks
from vllm_lora.exceptions import VLLMValidationError

Message = dict[str, Any]
Probes = dict[Hashable, bool]

CONTENT_FORMATS = "auto", "string", "openai"
_TEXT_PARTS = "text", "input_text", "output_text"
_PROBE = "7350246819"
_MOST_PROBES = 64  # Clients may send templates of their own.


def load_template(template: str | os.PathLike[str] | None) -> str | None:
    """A template, given as itself or as the path of its file."""
    if template is None or (isinstance(template, str) and "{" in template):
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, TypeError):
        checks.reject("chat_template", template, "a Jinja template, or a UTF-8 file that holds one")


def render(
    tokenizer: Any,
    conversation: Any,
    content_format: str,
    options: dict[str, Any],
    probes: Probes | None = None,
) -> str:
    """`options` go to the tokenizer's `apply_chat_template`. A caller that keeps `probes` between
    calls, on any threads, has the format `auto` worked out once for each template."""
    checks.choice("chat_template_content_format", content_format, CONTENT_FORMATS)
    messages = [as_message(m, content_format) for m in checks.items("messages", conversation)]
    if not messages:
        checks.reject("messages", messages, "a conversation with at least one message")
    if not (options.get("chat_template") or tokenizer.chat_template):
        raise VLLMValidationError(
            "This model has no chat template. Pass chat_template=, or use generate().",
            parameter="chat_template",
        )
    if options.get("add_generation_prompt") and options.get("continue_final_message"):
        checks.reject("add_generation_prompt", True, "False with continue_final_message")

    def apply(turns: list[Message]) -> str:
        return tokenizer.apply_chat_template(turns, **options | {"tokenize": False})

    def needs_parts() -> bool:
        if probes is None or (key := _probe_key(tokenizer, options)) is None:
            return _needs_parts(apply)
        if (known := probes.get(key)) is None:
            if len(probes) >= _MOST_PROBES:
                probes.clear()
            known = probes[key] = _needs_parts(apply)
        return known

    try:
        if any(message["role"] == "developer" for message in messages):
            template = tokenizer.get_chat_template(
                options.get("chat_template"), options.get("tools")
            )
            if not re.search("""["']developer["']""", template):
                messages = _without_developer(messages, content_format)
        if content_format == "auto" and needs_parts():
            messages = [as_message(message, "openai") for message in messages]
        return apply(messages)
    except Exception as error:  # A template is a program, and can raise anything.
        raise VLLMValidationError(
            f"The chat template failed: {error}", parameter="messages"
        ) from error


def _without_developer(messages: list[Message], content_format: str) -> list[Message]:
    """As in vLLM, it is the system role, which many templates take only once and first."""
    roles = "system", "developer"
    texts = [as_message(m, "string")["content"] for m in messages if m["role"] in roles]
    first = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [as_message(first, content_format), *(m for m in messages if m["role"] not in roles)]


def _probe_key(tokenizer: Any, options: dict[str, Any]) -> Hashable:
    """Any option may steer the template. None if one is more than a switch."""
    switches = {name: value for name, value in options.items() if name != "chat_template"}
    if not all(isinstance(value, bool | None) for value in switches.values()):
        return None
    return tokenizer.get_chat_template(options.get("chat_template")), *switches.items()


def _needs_parts(apply: Callable[[list[Message]], str]) -> bool:
    """Given a string, a template that loops over a message's parts leaves the text out."""

    def shows_text(content_format: str) -> bool:
        with suppress(Exception):
            return _PROBE in apply(
                [as_message({"role": "user", "content": _PROBE}, content_format)]
            )
        return False

    return not shows_text("string") and shows_text("openai")


def as_message(message: Any, content_format: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.reject("messages", message, "dicts with a 'role' and a 'content'")
    if "content" not in message and "tool_calls" not in message:
        checks.reject("messages", message, "dicts with a 'role' and a 'content'")
    content = message.get("content") or ""
    parts = [content] if isinstance(content, str) else checks.items("content", content)
    texts = [_text_of(part) for part in parts]
    if content_format == "openai":
        return {**message, "content": [{"type": "text", "text": text} for text in texts]}
    return {**message, "content": "\n".join(texts)}


def _text_of(part: Any) -> str:
    is_text_part = isinstance(part, Mapping) and part.get("type", "text") in _TEXT_PARTS
    text = part.get("text") if is_text_part else part
    if not isinstance(text, str):
        checks.reject("content", part, "text (images and audio are not supported)")
    return text
