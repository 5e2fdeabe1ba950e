"""Log-probabilities in the shapes of OpenAI's two routes and of vLLM's `prompt_logprobs`.

They are read from packed positions, and their lists are iterators for the JSON encoder to draw on.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_lora.engine.outputs.detokenizer import decoder_of
from vllm_lora.engine.outputs.places import Place, unpack

_LOWEST = -9999.0  # JSON has no infinity.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level tokenizers spell these bytes as themselves, and the others as characters from 256 up.
_PLAIN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PLAIN} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PLAIN)))
}


class LogprobWriter:
    """Formats one answer's logprobs. `count` is how many alternatives to show, or -1 for all."""

    def __init__(self, tokenizer: Any, count: int, as_ids: bool) -> None:
        self._tokenizer, self._count = tokenizer, None if count < 0 else count
        self._as_ids = as_ids or tokenizer is None
        decode = None if tokenizer is None else decoder_of(tokenizer)
        self._bytes = functools.cache(functools.partial(_token_bytes, tokenizer, decode))

    def for_completion(
        self, token_ids: Sequence[int], places: Sequence[Any], first_piece: str = ""
    ) -> dict[str, Any]:
        """A completion's `logprobs`, but for `text_offset`. `first_piece` is the text of a prompt's
        first token, which has no log-probability."""

        def pairs() -> Iterator[tuple[int, Place | None]]:
            # A beam's end token may be left out.
            return zip(token_ids, (packed and unpack(packed) for packed in places), strict=False)

        return {
            "tokens": (
                self._text(t, place) if place else self._or_id(t, first_piece)
                for t, place in pairs()
            ),
            "token_logprobs": (place and max(_LOWEST, place[t][0]) for t, place in pairs()),
            "top_logprobs": (place and self._by_text(t, place) for t, place in pairs()),
        }

    def for_chat(self, token_ids: Sequence[int], places: Sequence[Any]) -> dict[str, Any]:
        content = (
            self._entry(token_id, place)
            | {"top_logprobs": [self._entry(other, place) for other in self._likeliest(place)]}
            for token_id, place in zip(token_ids, map(unpack, places), strict=False)
        )
        return {"content": content}

    def _by_text(self, chosen: int, place: Place) -> dict[str, float]:
        """One entry of `top_logprobs`, own token first. One whose text is taken goes by its id."""
        values: dict[str, float] = {}
        for token_id in dict.fromkeys([chosen, *self._likeliest(place)]):
            text = self._text(token_id, place)
            values[_id_text(token_id) if text in values else text] = max(
                _LOWEST, place[token_id][0]
            )
        return values

    def _entry(self, token_id: int, place: Place) -> dict[str, Any]:
        return {
            "token": self._text(token_id, place),
            "logprob": max(_LOWEST, place[token_id][0]),
            "bytes": None if self._tokenizer is None else list(self._bytes(token_id)),
        }

    def _likeliest(self, place: Place) -> list[int]:
        return sorted(place, key=lambda token_id: -place[token_id][0])[: self._count]

    def _text(self, token_id: int, place: Place) -> str:
        return self._or_id(token_id, place[token_id][2] or "")

    def _or_id(self, token_id: int, piece: str) -> str:
        return _id_text(token_id) if self._as_ids else piece


def _id_text(token_id: int) -> str:
    return f"token_id:{token_id}"


def prompt_logprobs(places: Sequence[Any] | None) -> Iterator[Any] | None:
    return None if places is None else (packed and _in_full(unpack(packed)) for packed in places)


def _in_full(place: Place) -> dict[int, dict[str, Any]]:
    return {
        token_id: {"logprob": max(_LOWEST, logprob), "rank": rank, "decoded_token": text}
        for token_id, (logprob, rank, text) in place.items()
    }


def _token_bytes(tokenizer: Any, decode: Any, token_id: int) -> bytes:
    """The bytes that a token adds to a text, with its leading space and any partial character."""
    if "\ufffd" in (alone := decode([token_id])):
        spelling = tokenizer.convert_ids_to_tokens(token_id)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        if set(spelling) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in spelling)
    return decode([token_id, token_id])[len(alone) :].encode()
