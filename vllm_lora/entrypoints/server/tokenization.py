"""The routes `/tokenize`, `/detokenize` and `/tokenizer_info`, and the threads for long text."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from vllm_lora import checks
from vllm_lora.engine.inputs.long_text import first_tokens
from vllm_lora.engine.inputs.prompts import PromptEncoder
from vllm_lora.entrypoints.sandbox.renderer import Run
from vllm_lora.entrypoints.server.protocol.requests import DetokenizeBody, TokenizeBody
from vllm_lora.entrypoints.turns import Turns
from vllm_lora.exceptions import VLLMValidationError

MAX_TOKENS = 2**20  # Or four contexts, if that is more.
_CHARACTERS_PER_TOKEN = 16  # Times the limit on tokens, the limit on decoded text.
_LONG = 2**15  # Characters and token ids in one request: some tens of milliseconds.
_LONG_TEXT_THREADS = 2
# A saved config can hold anything, such as a trainer's paths and Hub token. Of the settings that
# are not plain numbers or switches, only these and the special tokens are shown.
_TEXT_SETTINGS = {
    "additional_special_tokens",
    "backend",
    "errors",
    "extra_special_tokens",
    "model_input_names",
    "padding_side",
    "truncation_side",
}
# transformers 5 takes every setting that ends in _token for a special token.
_CREDENTIAL = re.compile(r"(^|_)(auth|hf|hub|access|api|secret)_token$")


class LongTexts:
    """Threads for requests with much text, one for a tenant at a time. Short ones never wait."""

    def __init__(self) -> None:
        self._turns = Turns(_LONG_TEXT_THREADS, "long-text")

    def runner(self, prompts: Iterable[Any], tenant: Hashable, run: Run) -> Run:
        """What to run the work on these texts or lists of ids with: `run`, if they are short."""
        return run if sum(map(len, prompts)) <= _LONG else partial(self._turns.run, {tenant: 1})


def encode(body: TokenizeBody, text: str, prompts: PromptEncoder) -> dict[str, Any]:
    tokenizer, is_chat, limit = prompts.tokenizer, body.prompt is None, _max_tokens(prompts)
    name = "messages" if is_chat else "prompt"
    adds_special = not is_chat if body.add_special_tokens is None else body.add_special_tokens
    tokens = first_tokens(tokenizer, text and checks.text(name, text), limit + 1, adds_special)
    if len(tokens) > limit:
        raise _too_long(name, f"/tokenize gives at most {limit} tokens")
    return {
        "count": len(tokens),
        "max_model_len": prompts.max_model_len,
        "tokens": tokens,
        "token_strs": tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None,
    }


def detokenize(body: DetokenizeBody, prompts: PromptEncoder) -> dict[str, Any]:
    tokenizer, limit = prompts.require_tokenizer("/detokenize"), _max_tokens(prompts)
    if len(body.tokens) > limit:
        raise _too_long("tokens", f"/detokenize takes at most {limit} tokens")
    tokens = prompts.check_token_ids("tokens", body.tokens)
    counts = Counter(tokens)
    texts = tokenizer.convert_ids_to_tokens(list(counts))
    size = sum(count * len(text or "") for text, count in zip(texts, counts.values(), strict=True))
    if size > (limit := limit * _CHARACTERS_PER_TOKEN):
        raise _too_long("tokens", f"/detokenize gives at most {limit} characters")
    return {"prompt": tokenizer.decode(tokens, clean_up_tokenization_spaces=False)}


def tokenizer_info(prompts: PromptEncoder, own_template: str | None) -> dict[str, Any]:
    """The tokenizer's settings and class, and the template that a chat would be rendered with."""
    tokenizer = prompts.require_tokenizer("/tokenizer_info")
    info = {
        name: value
        for name, value in tokenizer.init_kwargs.items()
        if name in _TEXT_SETTINGS or isinstance(value, int | None)
    }
    # An adapter's tokens may have been laid over the settings that the base was made with.
    named = tokenizer.special_tokens_map
    hidden = {str(text) for name, text in named.items() if _CREDENTIAL.search(name)}
    info |= named | {"added_tokens_decoder": tokenizer.added_tokens_decoder}
    info["tokenizer_class"] = type(tokenizer).__name__
    try:
        info["chat_template"] = tokenizer.get_chat_template(own_template)
    except ValueError:
        info.pop("chat_template", None)
    return _as_json(info, hidden)


def _as_json(value: Any, hidden: set[str]) -> Any:
    if isinstance(value, dict):
        items = ((str(key), _as_json(item, hidden)) for key, item in value.items())
        return {key: item for key, item in items if not (isinstance(item, str) and item in hidden)}
    if isinstance(value, list | tuple):
        return [_as_json(item, hidden) for item in value if str(item) not in hidden]
    return value if isinstance(value, int | None) else str(value)  # A token gives its text.


def _max_tokens(prompts: PromptEncoder) -> int:
    return max(MAX_TOKENS, 4 * prompts.max_model_len)


def _too_long(name: str, limit: str) -> VLLMValidationError:
    return VLLMValidationError(f"{name} is too long: {limit}. Send it in parts.", parameter=name)
