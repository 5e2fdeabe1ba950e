"""Turn tokens into text as they arrive, never splitting a character."""

from typing import Any

_INCOMPLETE = "\ufffd"
# A character spans at most four tokens; twice that leaves room for tokens with no text.
_MAX_CONTEXT_TOKENS = 8


class Detokenizer:
    """A token's text can depend on the one before it (a leading space, the rest of a character),
    so each is decoded in a short window that starts at text already given out."""

    def __init__(
        self, tokenizer: Any, prompt_token_ids: list[int], skip_special: bool, space_special: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._options = {
            "skip_special_tokens": skip_special,
            "spaces_between_special_tokens": space_special,
            "clean_up_tokenization_spaces": False,
        }
        self._context: list[int] = []
        self._context_text = ""
        self._pending: list[int] = []  # Tokens since the last character boundary.
        self._num_given = 0  # Characters of the pending tokens that were given out.
        self._move_window(prompt_token_ids)

    def push(self, token_id: int) -> str:
        """The text that this token completes."""
        self._pending.append(token_id)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._num_given :]
        self._num_given += len(new)
        if text and whole == text:
            self._move_window(self._context + self._pending)
        elif not text and not self._decode([token_id, token_id]):
            self._pending.pop()  # Hidden, or unknown to the tokenizer.
        return new

    def flush(self) -> str:
        """At the end: bytes that never became a character, as the tokenizer shows them."""
        return self._pending_text()[self._num_given :] if self._pending else ""

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte-fallback decoders blank out a whole run of bytes while any of it is incomplete.
        return self._decode(self._pending)

    def _move_window(self, token_ids: list[int]) -> None:
        """Keep the shortest ending of `token_ids` whose last character is whole."""
        self._context, self._context_text, self._pending, self._num_given = [], "", [], 0
        for size in range(1, min(len(token_ids), _MAX_CONTEXT_TOKENS) + 1):
            text = self._decode(token_ids[-size:])
            if text and not text.endswith(_INCOMPLETE):
                self._context, self._context_text = token_ids[-size:], text
                return

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, **self._options)
