"""Render a conversation with a chat template."""

import json
import os
import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

from vllm_lora import checks
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.storage.text import read_text

Message = dict[str, Any]
Probes = dict[Hashable, bool]

CONTENT_FORMATS = "auto", "string", "openai"
# Each type of content part that holds text, and the key that it is under.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_TESTS_FOR_NO_CONTENT = re.compile(r"""content(["']\])?\s+is\s+(not\s+)?(none|defined)\b""")
_PROBE = "7350246819"
_MOST_PROBES = 64  # Clients may send templates of their own.


def load_template(template: str | os.PathLike[str] | None) -> str | None:
    """A template, given as itself or as the path of its file."""
    if template is None or (isinstance(template, str) and "{" in template):
        return template
    is_path = isinstance(template, str | os.PathLike)
    if not (is_path and os.path.exists(os.path.expanduser(template))):
        checks.reject("chat_template", template, "a Jinja template, or a file that holds one")
    return read_text(template, "chat_template")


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
    given = checks.items("messages", conversation)
    messages = [as_message(message, content_format) for message in given]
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
        template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        if content_format == "auto" and needs_parts():
            content_format = "openai"
            messages = [as_message(message, content_format) for message in messages]
        if any("tool_calls" in m for m in messages) and _TESTS_FOR_NO_CONTENT.search(template):
            messages = list(map(_with_no_content_as_given, messages, given))
        has_developer = any(message["role"] == "developer" for message in messages)
        if has_developer and not re.search("""["']developer["']""", template):
            messages = _without_developer(messages, content_format)
        parsed = [_with_parsed_arguments(message) for message in messages]
        try:
            return apply(parsed)
        except TypeError:  # Some templates, such as DeepSeek's, join the arguments to their text.
            if parsed == messages:
                raise
            return apply(messages)
    except VLLMValidationError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise VLLMValidationError(
            f"The chat template failed: {error}", parameter="messages"
        ) from error


def _with_no_content_as_given(message: Message, given: Mapping[str, Any]) -> Message:
    """A template that asks may show tool calls only in a message whose content is null."""
    if "tool_calls" not in message or given.get("content") is not None:
        return message
    rest = {key: value for key, value in message.items() if key != "content"}
    return rest | ({"content": None} if "content" in given else {})


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's API carries a call's arguments as JSON text, and templates expect the object."""

    def parse(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": parse(call["function"])}
        if "name" not in call or not isinstance(text := call.get("arguments"), str | None):
            return call
        try:
            return {**call, "arguments": json.loads((text or "").strip() or "{}") or {}}
        except (ValueError, RecursionError):
            checks.reject("messages", text, "a history whose tool calls have JSON as arguments")

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(parse, calls))} if calls else message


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
    if not message.keys() & {"content", "tool_calls", "refusal"}:
        checks.reject("messages", message, "dicts with a 'role' and a 'content'")
    # Clients send back null for each field that an answer lacked, and templates test for the key.
    fields = {key: value for key, value in message.items() if value is not None}
    if calls := checks.items("tool_calls", fields.pop("tool_calls", ())):
        if not all(isinstance(call, Mapping) for call in calls):
            checks.reject("tool_calls", calls, "a list of dicts")
        fields["tool_calls"] = calls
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
        checks.reject("content", part, "text (images and audio are not supported)")
    return text
