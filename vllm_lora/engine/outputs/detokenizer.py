"""Turn tokens into text as they arrive, never splitting a character."""

import functools
from collections.abc import Callable
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerFast

from vllm_lora.request import Request

_INCOMPLETE = "\ufffd"
# A character spans at most four tokens; twice that leaves room for tokens with no text.
_MAX_CONTEXT_TOKENS = 8


class Detokenizer:
    """An incremental decoder that also says what a candidate token would add.

    A fast tokenizer's `DecodeStream` takes the tokens that end on a whole character. It holds back
    all the text of any other, which would delay a stop string, and it cannot look ahead. So those,
    and a slow tokenizer's, are decoded in a short window that starts at text already given out.
    """

    def __init__(
        self, tokenizer: Any, prompt_token_ids: list[int], skip_special: bool, space_special: bool
    ) -> None:
        self._tokenizer, self._skips_special = tokenizer, skip_special
        self._decode = decoder_of(tokenizer, skip_special, space_special)
        self._context: list[int] = []
        self._context_text = ""
        self._pending: list[int] = []  # Tokens since the last character boundary.
        self._num_given = 0  # Characters of the pending tokens that were given out.
        self._backend: Any = tokenizer.backend_tokenizer if _decodes_in_rust(tokenizer) else None
        self._stream: DecodeStream | None = None
        self._streamed: list[int] = []  # Tokens that the stream has given out since the window.
        self._move_window(prompt_token_ids)

    @classmethod
    def of_output(cls, request: Request) -> "Detokenizer | None":
        """A detokenizer for the tokens that follow the request's prompt, if it has a tokenizer."""
        if request.tokenizer is None:
            return None
        params = request.rules.params
        options = params.skip_special_tokens, params.spaces_between_special_tokens
        return cls(request.tokenizer, request.prompt_token_ids, *options)

    @classmethod
    def of_prompt(cls, request: Request) -> "Detokenizer | None":
        """A detokenizer for the prompt. It hides the special tokens that were added to a text."""
        if request.tokenizer is None:
            return None
        return cls(request.tokenizer, [], request.prompt is not None, False)

    def peek(self, token_id: int) -> str:
        """What `push` would return or, for a special token that the text hides, its name."""
        text = self._text_of([*self._pending, token_id])
        if (new := text.rstrip(_INCOMPLETE)[self._num_given :]) or not self._is_hidden(token_id):
            return new
        return self._tokenizer.decode([token_id])

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that it completes."""
        if self._backend is not None and not self._pending and (new := self._step_stream(token_id)):
            return new
        text, self._stream = self._text_of([*self._pending, token_id]), None
        self._pending.append(token_id)
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._num_given :]
        self._num_given += len(new)
        if text and whole == text:
            self._move_window(self._context + self._pending)
        elif not text and self._is_hidden(token_id):
            self._pending.pop()
        return new

    def flush(self) -> str:
        """The bytes left at the end that never became a character, as the tokenizer shows them."""
        return self._text_of(self._pending)[self._num_given :] if self._pending else ""

    def _is_hidden(self, token_id: int) -> bool:
        """Whether a token is skipped or unknown. It is decoded twice, as one may lose its space."""
        return not self._decode([token_id, token_id])

    def _step_stream(self, token_id: int) -> str | None:
        if self._stream is None:
            self._stream = DecodeStream(ids=self._context, skip_special_tokens=self._skips_special)
        try:
            new = self._stream.step(self._backend, token_id)
        except Exception:  # Its only kind. This token changes text that was already given out.
            return None
        self._streamed += [token_id] if new else []
        return new

    def _text_of(self, pending: list[int]) -> str:
        if self._streamed:
            self._move_window(self._context + self._streamed)
        text = self._decode(self._context + pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte-fallback decoders blank out a whole run of bytes while any of it is incomplete.
        return self._decode(pending)

    def _move_window(self, token_ids: list[int]) -> None:
        """Keep the shortest ending of `token_ids` whose last character is whole."""
        self._context, self._context_text, self._num_given = [], "", 0
        self._pending, self._streamed = [], []
        for size in range(1, min(len(token_ids), _MAX_CONTEXT_TOKENS) + 1):
            text = self._decode(token_ids[-size:])
            if text and not text.endswith(_INCOMPLETE):
                self._context, self._context_text = token_ids[-size:], text
                return


def decoder_of(
    tokenizer: Any, skip_special: bool = False, space_special: bool = True
) -> Callable[[list[int]], str]:
    """The tokenizer's `decode`, with no clean-up. Its Rust backend is several times faster."""
    if _decodes_in_rust(tokenizer):
        return functools.partial(
            tokenizer.backend_tokenizer.decode, skip_special_tokens=skip_special
        )
    return functools.partial(
        tokenizer.decode,
        skip_special_tokens=skip_special,
        spaces_between_special_tokens=space_special,
        clean_up_tokenization_spaces=False,
    )


def _decodes_in_rust(tokenizer: Any) -> bool:
    """Whether the tokenizer is fast, and its class adds no decoding of its own."""
    kind, fast = type(tokenizer), PreTrainedTokenizerFast
    return issubclass(kind, fast) and (kind.decode, kind._decode) == (fast.decode, fast._decode)
