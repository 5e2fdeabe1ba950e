"""`/tokenize` and `/detokenize`, in the vocabulary of the model that a request names."""

from typing import Any

from vllm_lora import checks
from vllm_lora.engine.prompts import PromptEncoder
from vllm_lora.entrypoints.server.bodies import DetokenizeBody, TokenizeBody
from vllm_lora.entrypoints.server.templates import Templates


def tokenize(body: TokenizeBody, prompts: PromptEncoder, templates: Templates) -> dict[str, Any]:
    if (body.prompt is None) == (body.messages is None):
        checks.reject("prompt", body.prompt, "given, or else messages, but not both")
    tokenizer, is_chat = prompts.require_tokenizer("/tokenize"), body.prompt is None
    text = templates.render(body, prompts) if is_chat else body.prompt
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
