"""Chat templates for the server, and the routes `/tokenize` and `/detokenize`."""

import inspect
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from vllm_lora import checks
from vllm_lora.engine.inputs.prompts import PromptEncoder
from vllm_lora.entrypoints import chat
from vllm_lora.entrypoints.server.protocol.requests import (
    Conversation,
    DetokenizeBody,
    TokenizeBody,
)
from vllm_lora.entrypoints.server.settings import ServerArgs
from vllm_lora.exceptions import VLLMValidationError

Run = Callable[..., Awaitable[Any]]  # Runs quick work on the shared text threads.

# The other arguments of `apply_chat_template` are not for a client to set.
_OPEN_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}
_NO_REASONING = {"enable_thinking": False, "reasoning_effort": "none"}  # As templates spell it.


class Templates:
    """Renders a request's conversation, with only the options that a client may choose."""

    def __init__(self, settings: ServerArgs) -> None:
        self._settings = settings
        self._probes: chat.Probes = {}

    async def render(
        self, body: Conversation, prompts: PromptEncoder, tenant: Hashable, run: Run
    ) -> str:
        return await run(self._render, body, prompts)

    def _render(self, body: Conversation, prompts: PromptEncoder) -> str:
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
        content_format = settings.chat_template_content_format
        return chat.render(tokenizer, body.messages, content_format, options, self._probes)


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
    is_chat = body.prompt is None
    text = await templates.render(body, prompts, tenant, run) if is_chat else body.prompt
    return await run(_tokenize, body, text, prompts)


def _tokenize(body: TokenizeBody, text: Any, prompts: PromptEncoder) -> dict[str, Any]:
    tokenizer, is_chat = prompts.tokenizer, body.prompt is None
    text = text and checks.text("messages" if is_chat else "prompt", text)
    adds_special = not is_chat if body.add_special_tokens is None else body.add_special_tokens
    tokens = tokenizer.encode(text, add_special_tokens=adds_special, verbose=False)
    return {
        "count": len(tokens),
        "max_model_len": prompts.max_model_len,
        "tokens": tokens,
        "token_strs": tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None,
    }


def detokenize(body: DetokenizeBody, prompts: PromptEncoder) -> dict[str, Any]:
    tokenizer = prompts.require_tokenizer("/detokenize")
    tokens = prompts.check_token_ids("tokens", body.tokens)
    return {"prompt": tokenizer.decode(tokens, clean_up_tokenization_spaces=False)}
