"""The logprobs at one position of a text: as `Logprob` objects, or packed for the server.

Millions of objects would stop every thread while they are collected or freed. A packed position
is one `bytes`, which the garbage collector never visits.
"""

import marshal
from typing import Any

from vllm_lora.engine.outputs.detokenizer import Detokenizer
from vllm_lora.logprobs import Logprob
from vllm_lora.request import Request
from vllm_lora.step import TokenScore

Place = dict[int, tuple[float, int | None, str | None]]  # The fields of each token's `Logprob`.


def place_of(scores: list[TokenScore], detokenizer: Detokenizer | None) -> Place:
    """The next position's candidates, each with the text that it would add there."""
    return {
        token_id: (logprob, rank, detokenizer.peek(token_id) if detokenizer else None)
        for token_id, logprob, rank in scores
    }


def add_leftover(place: Place, token_id: int, leftover: str, is_in_text: bool = True) -> None:
    """Give the last token what `flush` returned, so that the pieces join to the whole text."""
    logprob, rank, piece = place[token_id]
    text = (piece or "") + leftover if is_in_text else leftover + (piece or "")
    place[token_id] = logprob, rank, text


def as_reported(place: Place, request: Request) -> Any:
    """A position in the form that the request's outputs hold."""
    if request.packs_logprobs:
        return pack(place)
    return {token_id: Logprob(*fields) for token_id, fields in place.items()}


def pack(place: Place) -> bytes:
    return marshal.dumps(place)


def unpack(packed: Any) -> Place:
    return marshal.loads(packed)
