"""Tokenise long text a window at a time, and only as far as it is needed.

A tokenizer takes up to 300 bytes of memory for each byte that it is given at once. Tokens near a
cut differ from the whole text's, so windows overlap, and are joined where their tokens agree.
"""

import operator
from collections.abc import Iterator
from typing import Any

from tokenizers.models import BPE

from vllm_lora.exceptions import VLLMValidationError

# An id, and whether it starts a word. Two texts that agree in ids alone may part ways later.
_Token = tuple[int, bool]

# Sizes are in characters, unless they are named otherwise.
WINDOW = 2**15
MAX_WINDOW = 2**20  # A window grows while it has no place for a join.
_WHOLE = 2**16  # Text up to this size is given to the tokenizer as it is.
_OVERLAP_TOKENS = 128
_OVERLAPS_TRIED = 64
_AGREEING_TOKENS = 8
_PROBE = 2**11
# Tokens in a run, such as digits in threes, depend on where it began. Uneven shifts show that.
_SHIFTS = *range(1, 16), 23, 37, 61, 101, 163, 263, 431


def is_long(text: Any) -> bool:
    return len(text) > _WHOLE


def first_tokens(tokenizer: Any, text: str, count: int, add_special_tokens: bool) -> list[int]:
    """The start of `tokenizer.encode(text)`: at least `count` tokens, or all of them."""
    if _goes_whole(tokenizer, text):
        return _encode(tokenizer, text, add_special_tokens)
    token_ids, after = _special_tokens(tokenizer, add_special_tokens)
    for piece in _pieces(tokenizer, text, 0):
        token_ids += piece
        if len(token_ids) >= count:
            return token_ids
    return token_ids + after


def last_tokens(tokenizer: Any, text: str, count: int, add_special_tokens: bool) -> list[int]:
    """The end of `tokenizer.encode(text)`: at least `count` tokens, or all of them."""
    if _goes_whole(tokenizer, text):
        return _encode(tokenizer, text, add_special_tokens)
    before, after = _special_tokens(tokenizer, add_special_tokens)
    size = 2 * count + WINDOW
    while True:
        start, size = max(len(text) - size, 0), 3 * size
        num_unsure = _num_unsure(tokenizer, text[start : start + _PROBE]) if start else 0
        if num_unsure is None:
            continue
        token_ids = [] if start else before
        for piece in _pieces(tokenizer, text, start):
            token_ids += piece
            del token_ids[: -(count + num_unsure)]
        if not start or len(token_ids) == count + num_unsure:
            return token_ids[num_unsure:] + after


def _goes_whole(tokenizer: Any, text: str) -> bool:
    """Whether to do without windows. SentencePiece's own tokens depend on all that came before."""
    if len(text) > MAX_WINDOW and not tokenizer.is_fast:
        raise _cannot_split("a slow tokenizer cannot take it in parts")
    return not (is_long(text) and tokenizer.is_fast)


def _cannot_split(cause: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"The text is too long: {cause}, and at most {MAX_WINDOW} characters are tokenised at "
        "once. Shorten it.",
        parameter="prompt",
    )


def _pieces(tokenizer: Any, text: str, start: int) -> Iterator[list[int]]:
    """The token ids of `text[start:]`, without special tokens, some thousands at a time."""
    # An added token may swallow the white space beside it, however far that goes.
    strips = any(one.lstrip or one.rstrip for one in tokenizer.added_tokens_decoder.values())
    size, num_given, tokens = WINDOW, 0, _split(tokenizer, text[start : start + WINDOW])
    while (end := start + size) < len(text):
        if join := _join(tokenizer, text[start:end], tokens[num_given:], strips):
            overlap, given = join
            following = _split(tokenizer, text[end - overlap : end - overlap + WINDOW])
            if following[: len(given)] == given:
                yield _ids(tokens[num_given : -_OVERLAP_TOKENS // 2])
                start, size, num_given, tokens = end - overlap, WINDOW, len(given), following
                continue
        if (size := 2 * size) > MAX_WINDOW:
            raise _cannot_split(f"it has no place to split it after character {start}")
        tokens = _split(tokenizer, text[start : start + size])
    yield _ids(tokens[num_given:])


def _join(
    tokenizer: Any, window: str, tokens: list[_Token], strips: bool
) -> tuple[int, list[_Token]] | None:
    """Where the next window can take over, which is half way through their overlap: how many
    characters they share, and its tokens before the join."""
    if len(tokens) < 2 * _OVERLAP_TOKENS:
        return None
    # BPE works through a run from its start. Other models' tokens can depend on where it ends.
    is_bpe = isinstance(tokenizer.backend_tokenizer.model, BPE)
    last_ids = _ids(tokens[-_OVERLAP_TOKENS:])
    guess = max(len(tokenizer.decode(last_ids, clean_up_tokenization_spaces=False)), 1)
    ending = tokens[-_OVERLAP_TOKENS // 2 - _AGREEING_TOKENS :]
    if guess > min(len(window), WINDOW) // 2:
        return None
    for overlap in range(guess, guess + _OVERLAPS_TRIED):
        shared, after_join = window[-overlap:], window[-overlap // 4 :]
        if (strips and after_join.isspace()) or (not is_bpe and after_join in shared[:-1]):
            break
        if (shared_tokens := _split(tokenizer, shared))[-len(ending) :] == ending:
            return overlap, shared_tokens[: -_OVERLAP_TOKENS // 2]
    return None


def _num_unsure(tokenizer: Any, probe: str) -> int | None:
    """How many of a text's first tokens may depend on what came before it. None if all may."""
    tokens = _split(tokenizer, probe)
    ending = tokens[-max(len(tokens) // 4, _AGREEING_TOKENS) :]
    if len(tokens) < 2 * _AGREEING_TOKENS or probe[len(probe) // 4 : len(probe) // 2].isspace():
        return None
    agree = all(_split(tokenizer, probe[shift:])[-len(ending) :] == ending for shift in _SHIFTS)
    return len(tokens) if agree else None


def _split(tokenizer: Any, text: str) -> list[_Token]:
    encoded = tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)
    words = encoded.word_ids()
    return list(zip(encoded["input_ids"], map(operator.ne, words, [None, *words]), strict=True))


def _ids(tokens: list[_Token]) -> list[int]:
    return [token_id for token_id, _ in tokens]


def _special_tokens(tokenizer: Any, are_added: bool) -> tuple[list[int], list[int]]:
    """The tokens that go before any text, and after it."""
    whole, bare = _encode(tokenizer, "a", are_added), _encode(tokenizer, "a")
    at = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
    return whole[:at], whole[at + len(bare) :]


def _encode(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
