"""Turn a prompt of any form into checked token ids."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vllm_lora import checks
from vllm_lora.engine.inputs import long_text
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.request import Request

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
_TOKENIZATION_KEYS = {
    "add_special_tokens",
    "truncate_prompt_tokens",
    "truncation",
    "truncation_side",
    "max_length",
}


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    cache_salt: str | None


class PromptEncoder:
    """Tokenises and truncates prompts for one vocabulary: the base model's or an adapter's."""

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        max_model_len: int,
        limit_note: str,
        base_tokenizer: Any = None,
    ) -> None:
        self.base_tokenizer = tokenizer if base_tokenizer is None else base_tokenizer
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self.max_model_len, self._limit_note = max_model_len, limit_note  # How to lift it.
        self.eos_token_id: int | None = getattr(tokenizer, "eos_token_id", None)

    def with_vocabulary(self, tokenizer: Any, vocab_size: int | None) -> "PromptEncoder":
        """The encoder for an adapter's vocabulary. None for either keeps the base model's."""
        if tokenizer is None and vocab_size in (None, self.vocab_size):
            return self
        own = self.tokenizer if tokenizer is None else tokenizer, vocab_size or self.vocab_size
        return PromptEncoder(*own, self.max_model_len, self._limit_note, self.base_tokenizer)

    def encode(self, prompt: Any, options: Mapping[str, Any]) -> Prompt:
        """Tokenise, truncate and check a prompt. `options` is vLLM's `tokenization_kwargs`."""
        fields = _as_fields(prompt)
        for key in options.keys() - _TOKENIZATION_KEYS:
            checks.unsupported(f"tokenization_kwargs[{key!r}]")
        keep_first, keep_last = self._lengths_to_keep(options)
        text, salt, start = fields.get("prompt"), fields.get("cache_salt"), []
        if fields.get("prompt_token_ids") is not None:
            token_ids = checks.items("prompt_token_ids", fields["prompt_token_ids"])
        else:
            adds_special = options.get("add_special_tokens", True)
            token_ids = self._tokenize(text, adds_special, keep_first, keep_last)
            if keep_last and token_ids and adds_special and not options.get("truncation_side"):
                start = self._start_tokens
        token_ids = token_ids[:keep_first]
        if keep_last and len(token_ids) > keep_last:
            start = start if len(start) < keep_last else []
            token_ids = start + token_ids[len(start) - keep_last :]
        if not token_ids:
            raise VLLMValidationError("The prompt is empty: give some text.", parameter="prompt")
        if len(token_ids) >= self.max_model_len:
            is_counted = fields.get("prompt_token_ids") is not None or not long_text.is_long(text)
            raise self._too_long(f"{'' if is_counted else 'at least '}{len(token_ids)} tokens")
        token_ids = self.check_token_ids("prompt_token_ids", token_ids)
        return Prompt(text, token_ids, None if salt is None else checks.text("cache_salt", salt))

    def check_token_ids(self, name: str, token_ids: list[Any]) -> list[int]:
        checked = [t if type(t) is int else checks.integer(name, t) for t in token_ids]
        for token in checked:
            if not 0 <= token < self.vocab_size:
                raise VLLMValidationError(
                    f"Token id {token} in {name} is out of range: the model's vocabulary has ids "
                    f"0 to {self.vocab_size - 1}.",
                    parameter=name,
                )
        return checked

    def require_tokenizer(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise VLLMValidationError(
                f"A tokenizer is needed for {purpose}, but skip_tokenizer_init is set. Unset it, "
                "or work in token ids.",
                parameter="skip_tokenizer_init",
            )
        return self.tokenizer

    def _tokenize(
        self, text: Any, add_special_tokens: bool, keep_first: int | None, keep_last: int | None
    ) -> list[int]:
        """A text's tokens. Of a long one, only enough to truncate it or to refuse it."""
        if text == "":  # Empty even where the tokenizer would add a start token.
            return []
        text, tokenizer = checks.text("prompt", text), self.require_tokenizer("a text prompt")
        count = min(keep_first or self.max_model_len, self.max_model_len)
        if keep_last and keep_last < self.max_model_len:
            if not keep_first:  # One more shows that it was cut.
                return long_text.last_tokens(tokenizer, text, keep_last + 1, add_special_tokens)
            count = keep_first
        return long_text.first_tokens(tokenizer, text, count, add_special_tokens)

    @functools.cached_property
    def _start_tokens(self) -> list[int]:
        from vllm_lora.model_loader.tokenizer import start_tokens  # Ray's driver needs no torch.

        return start_tokens(self.tokenizer)

    def _lengths_to_keep(self, options: Mapping[str, Any]) -> tuple[int | None, int | None]:
        """The truncation: how many tokens to keep from the start, and then from the end."""
        last = self._limit("truncate_prompt_tokens", options.get("truncate_prompt_tokens"))
        first = None
        if options.get("truncation"):
            first = self._limit("max_length", options.get("max_length") or -1)
        if (side := options.get("truncation_side")) is None:
            return first, last
        checks.choice("truncation_side", side, ("left", "right"))
        return (last or first, None) if side == "right" else (None, last or first)

    def _limit(self, name: str, value: Any) -> int | None:
        """A truncation length, where -1 asks for as much as fits."""
        return self.max_model_len - 1 if value == -1 else checks.optional_integer(name, value, 1)

    def _too_long(self, size: str) -> VLLMValidationError:
        return VLLMValidationError(
            f"The prompt is too long ({size}): max_model_len is {self.max_model_len} tokens, and "
            f"at least one is needed for the output. Shorten the prompt{self._limit_note}.",
            parameter="prompt",
        )


def _as_fields(prompt: Any) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple) or hasattr(prompt, "tolist"):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping) or not prompt.keys() & {"prompt", "prompt_token_ids"}:
        checks.invalid(
            "prompt", prompt, "text, token ids, or a dict with 'prompt' or 'prompt_token_ids'"
        )
    for key, value in prompt.items():
        if key not in _PROMPT_KEYS and value is not None:
            checks.unsupported(f"The prompt key {key!r}", "Only text and token ids are served.")
    return prompt


def check_each[T](check: Callable[[T], Request], prompts: Sequence[T]) -> list[Request]:
    """Check a call's prompts in order. If there are several, an error says which is at fault."""
    requests: list[Request] = []
    try:
        requests.extend(map(check, prompts))
    except VLLMValidationError as error:
        error.args = (f"Prompt {len(requests)}: {error}",) if prompts[1:] else error.args
        raise
    return requests
