"""Render a conversation with a chat template."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_lora import checks
from vllm_lora.exceptions import VLLMValidationError

CONTENT_FORMATS = "auto", "string", "openai"


def load_template(template: str | os.PathLike[str] | None) -> str | None:
    """A template, given as itself or as the path of its file."""
    if template is None or (isinstance(template, str) and "{" in template):
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, TypeError):
        checks.reject("chat_template", template, "a Jinja template, or a UTF-8 file that holds one")


def render(tokenizer: Any, conversation: Any, content_format: str, options: dict[str, Any]) -> str:
    """`options` go to the tokenizer's `apply_chat_template`."""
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
    try:
        return tokenizer.apply_chat_template(messages, **options | {"tokenize": False})
    except Exception as error:  # A template is a program, and can raise anything.
        raise VLLMValidationError(
            f"The chat template failed: {error}", parameter="messages"
        ) from error


def as_message(message: Any, content_format: str) -> dict[str, Any]:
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
    is_text_part = isinstance(part, Mapping) and part.get("type", "text") == "text"
    text = part.get("text") if is_text_part else part
    if not isinstance(text, str):
        checks.reject("content", part, "text (images and audio are not supported)")
    return text
