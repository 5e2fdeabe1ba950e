"""Chat templates for the server."""

import inspect
from collections.abc import Hashable
from typing import Any

from vllm_lora import checks
from vllm_lora.engine.inputs.prompts import PromptEncoder
from vllm_lora.entrypoints.sandbox.renderer import Chat, ChatRenderer, Run
from vllm_lora.entrypoints.server import tokenization
from vllm_lora.entrypoints.server.protocol.requests import (
    Conversation,
    TokenizeBody,
)
from vllm_lora.entrypoints.server.settings import ServerArgs
from vllm_lora.exceptions import VLLMValidationError

# The other arguments of `apply_chat_template` are not for a client to set.
_OPEN_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}
_NO_REASONING = {"enable_thinking": False, "reasoning_effort": "none"}  # As templates spell it.
# Even a sound template may loop over pairs of messages or up to a number, or indent nested values.
# Past any of these sizes, it runs under the limits of a tenant's.
_MAX_VALUES, _MAX_CHARACTERS, _MAX_NUMBER = 2**11, 2**19, 2**10


class Templates:
    """Renders a request's conversation, with only the options that a client may choose."""

    def __init__(self, settings: ServerArgs) -> None:
        self._settings = settings
        self._renderer = ChatRenderer(is_shared=True)
        self.long_texts = tokenization.LongTexts()

    async def render(
        self, body: Conversation, prompts: PromptEncoder, tenant: Hashable, run: Run
    ) -> str:
        tokenizer, settings = prompts.require_tokenizer("chat"), self._settings
        if body.chat_template and not settings.trust_request_chat_template:
            advice = (
                "A template is a program: the server must start with --trust-request-chat-template."
            )
            checks.unsupported("chat_template", advice)
        template = body.chat_template or settings.chat_template  # A request's never names a file.
        if not (template or tokenizer.chat_template):
            raise VLLMValidationError(
                "This model has no chat template. Start the server with --chat-template, or use "
                "/v1/completions.",
                parameter="messages",
            )
        _check_size(body.messages, prompts.max_model_len)
        variables = body.chat_template_kwargs or {}
        if variables:
            arguments = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
            for name in sorted(variables.keys() & arguments - _OPEN_ARGUMENTS):
                advice = "Give the template's variables only."
                checks.unsupported(f"chat_template_kwargs[{name!r}]", advice)
        options: dict[str, Any] = {
            **(settings.default_chat_template_kwargs or {}),
            "chat_template": template,
            "add_generation_prompt": body.adds_generation_prompt,
            "continue_final_message": body.continue_final_message,
            "documents": body.documents,
            **(_NO_REASONING if body.reasoning_effort == "none" else {}),
            **variables,
        }
        given = Chat(
            prompts,
            body.messages,
            settings.chat_template_content_format,
            options,
            settings.chat_template,
            needs_limits=not _is_modest([body.messages, body.documents, variables]),
        )
        return await self._renderer.render_in_turn(given, tenant, run)


def _is_modest(values: list[Any]) -> bool:
    """Whether a template that is known to be sound will render these values quickly."""
    num_values = num_characters = 0
    while values:
        value = values.pop()
        if isinstance(value, str):
            num_characters += len(value)
        elif isinstance(value, list | dict):
            num_values += len(value)
            if isinstance(value, dict) and isinstance(text := value.get("arguments"), str):
                num_values += sum(map(text.count, ",[{"))  # A tool call's are parsed as JSON.
            if num_values <= _MAX_VALUES:
                values += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, int | float) and abs(value) > _MAX_NUMBER:
            return False
        if num_values > _MAX_VALUES or num_characters > _MAX_CHARACTERS:
            return False
    return True


def _check_size(messages: Any, max_model_len: int) -> None:
    """Refuse more message parts than the context has tokens, before rendering slows the steps."""
    if isinstance(messages, list):
        contents = (one.get("content") for one in messages[:max_model_len] if isinstance(one, dict))
        num_parts = len(messages) + sum(len(c) - 1 for c in contents if c and isinstance(c, list))
        if num_parts > max_model_len:
            raise VLLMValidationError(
                f"The prompt is too long: messages has {num_parts} parts, and max_model_len is "
                f"{max_model_len} tokens. Shorten the conversation.",
                parameter="messages",
            )


async def tokenize(
    body: TokenizeBody, prompts: PromptEncoder, templates: Templates, tenant: Hashable, run: Run
) -> dict[str, Any]:
    if (body.prompt is None) == (body.messages is None):
        checks.invalid("prompt", body.prompt, "given, or else messages, but not both")
    prompts.require_tokenizer("/tokenize")
    text = (
        await templates.render(body, prompts, tenant, run) if body.prompt is None else body.prompt
    )
    run = templates.long_texts.runner([text], tenant, run)
    return await run(tokenization.encode, body, text, prompts)
