"""Log-probabilities in the shapes of OpenAI's two routes and of vLLM's `prompt_logprobs`."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from vllm_lora.logprobs import Logprob

Place = dict[int, Logprob]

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
        self._bytes = functools.cache(functools.partial(_token_bytes, tokenizer))

    def for_completion(
        self, token_ids: Sequence[int], places: Sequence[Place | None], first_piece: str = ""
    ) -> dict[str, Any]:
        """A completion's `logprobs`, but for `text_offset`. `first_piece` is the text of a prompt's
        first token, which has no log-probability."""
        pairs = list(zip(token_ids, places, strict=False))  # A beam's end token may be left out.
        return {
            "tokens": [
                self._text(t, place) if place else self._or_id(t, first_piece) for t, place in pairs
            ],
            "token_logprobs": [place and _value(place[token_id]) for token_id, place in pairs],
            "top_logprobs": [place and self._by_text(token_id, place) for token_id, place in pairs],
        }

    def for_chat(self, token_ids: Sequence[int], places: Sequence[Place]) -> dict[str, Any]:
        content = [
            self._entry(token_id, place)
            | {"top_logprobs": [self._entry(other, place) for other in self._likeliest(place)]}
            for token_id, place in zip(token_ids, places, strict=False)
        ]
        return {"content": content}

    def _by_text(self, chosen: int, place: Place) -> dict[str, float]:
        """One entry of `top_logprobs`, own token first. One whose text is taken goes by its id."""
        values: dict[str, float] = {}
        for token_id in dict.fromkeys([chosen, *self._likeliest(place)]):
            text = self._text(token_id, place)
            values[_id_text(token_id) if text in values else text] = _value(place[token_id])
        return values

    def _entry(self, token_id: int, place: Place) -> dict[str, Any]:
        return {
            "token": self._text(token_id, place),
            "logprob": _value(place[token_id]),
            "bytes": None if self._tokenizer is None else list(self._bytes(token_id)),
        }

    def _likeliest(self, place: Place) -> list[int]:
        return sorted(place, key=lambda token_id: -place[token_id].logprob)[: self._count]

    def _text(self, token_id: int, place: Place) -> str:
        return self._or_id(token_id, place[token_id].decoded_token or "")

    def _or_id(self, token_id: int, piece: str) -> str:
        return _id_text(token_id) if self._as_ids else piece


def _id_text(token_id: int) -> str:
    return f"token_id:{token_id}"


def prompt_logprobs(places: Sequence[Place | None] | None) -> list[Any] | None:
    return None if places is None else [place and _in_full(place) for place in places]


def _in_full(place: Place) -> dict[int, dict[str, Any]]:
    return {
        token_id: {"logprob": _value(one), "rank": one.rank, "decoded_token": one.decoded_token}
        for token_id, one in place.items()
    }


def _value(entry: Logprob) -> float:
    return max(_LOWEST, entry.logprob)


def _token_bytes(tokenizer: Any, token_id: int) -> bytes:
    """The bytes that a token adds to a text, with its leading space and any partial character."""
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    if "\ufffd" in (alone := decode([token_id])):
        spelling = tokenizer.convert_ids_to_tokens(token_id)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        if set(spelling) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in spelling)
    return decode([token_id, token_id])[len(alone) :].encode()
