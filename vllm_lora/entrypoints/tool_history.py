"""Give a chat template the tool calls of a history in the form that it was written for."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from vllm_lora import checks

Message = dict[str, Any]
Render = Callable[[list[Message]], str]


def checked_call(call: Any) -> Mapping[str, Any]:
    """A tool call whose `arguments`, if they are text, are JSON."""
    if not isinstance(call, Mapping):
        checks.invalid("tool_calls", call, "a list of dicts")
    return _with_arguments(call, _as_json)


def with_content_as_given(message: Message, given: Mapping[str, Any]) -> Message:
    """Restore the null or absent `content` of a message with tool calls."""
    if "tool_calls" not in message or given.get("content") is not None:
        return message
    rest = {key: value for key, value in message.items() if key != "content"}
    return rest | ({"content": None} if "content" in given else {})


def render_history(render: Render, as_given: list[Message], with_text: list[Message]) -> str:
    """Render tool calls in the form that the template takes. Some show them only beside null
    content, and others fail on it or print it. Most take `arguments` as an object, some as JSON
    text."""

    def with_objects(messages: list[Message]) -> str:
        objects: list[Any] = []

        def parse(text: str | None) -> Any:
            objects.append(json.loads(text or "{}"))
            return objects[-1]

        parsed = [
            m | {"tool_calls": [_with_arguments(call, parse) for call in m["tool_calls"]]}
            if "tool_calls" in m
            else m
            for m in messages
        ]
        marks = (repr(one) for one in objects if one and isinstance(one, dict))
        return _unless_garbled(render, parsed, messages, next(marks, None))

    return _unless_garbled(with_objects, as_given, with_text, "None")


def _unless_garbled(
    render: Render, best: list[Message], other: list[Message], mark: str | None
) -> str:
    """Render `best`, or `other` if the template fails on it or prints `mark`, a value's Python
    repr, more often."""
    if best == other:
        return render(other)
    try:
        text = render(best)
    except Exception:  # A template can raise anything.
        return render(other)
    if mark and mark in text:
        with suppress(Exception):
            return min(text, render(other), key=lambda rendered: rendered.count(mark))
    return text


def _with_arguments(
    call: Mapping[str, Any], convert: Callable[[str | None], Any]
) -> Mapping[str, Any]:
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _with_arguments(call["function"], convert)}
    if "name" in call and isinstance(call.get("arguments"), str | None):
        return {**call, "arguments": convert(call.get("arguments"))}
    return call


def _as_json(text: str | None) -> str:
    if text is None or text.strip() in ("", "null"):
        return "{}"
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        checks.invalid("messages", text, "a history whose tool calls have JSON as arguments")
    return text
