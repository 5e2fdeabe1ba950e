"""A completion's echoed prompt, and where in its text each token starts."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from vllm_lora.engine.inputs.long_text import MAX_WINDOW, first_tokens
from vllm_lora.engine.outputs.detokenizer import Detokenizer
from vllm_lora.entrypoints.server.protocol.requests import GenerationBody
from vllm_lora.outputs import CompletionOutput
from vllm_lora.request import Request


class Echo(NamedTuple):
    text: str = ""
    offsets: Sequence[int] = ()
    first_piece: str = ""  # The first token's text. The others' come with their logprobs.


def echo_of(request: Request, body: GenerationBody, has_offsets: bool) -> Echo:
    """The prompt's text for `echo`: as given, or decoded if it was given as tokens or was cut."""
    token_ids, tokenizer, text = request.prompt_token_ids, request.tokenizer, request.prompt
    if (detokenizer := Detokenizer.of_prompt(request)) is None:
        return Echo(text or "", [0] * len(token_ids))
    options = {"add_special_tokens": body.add_special_tokens, "verbose": False}
    is_as_given = text is not None and (
        body.truncate_prompt_tokens is None
        or first_tokens(tokenizer, text, len(token_ids) + 1, body.add_special_tokens) == token_ids
    )
    if text is None or not is_as_given:
        text = tokenizer.decode(
            token_ids, skip_special_tokens=text is not None, clean_up_tokenization_spaces=False
        )
    if not has_offsets:
        return Echo(text)
    first_piece = detokenizer.peek(token_ids[0])
    # A fast tokenizer knows what its normaliser did to the text, if it can be given all at once.
    if is_as_given and tokenizer.is_fast and len(text) <= MAX_WINDOW:
        spans = tokenizer(text, return_offsets_mapping=True, **options)["offset_mapping"]
        return Echo(text, _starts(spans, text), first_piece)
    lengths = [len(detokenizer.push(token_id)) for token_id in token_ids[:-1]]
    offsets = [min(offset, len(text)) for offset in itertools.accumulate(lengths, initial=0)]
    return Echo(text, offsets, first_piece)


def _starts(spans: Iterable[tuple[int, int]], text: str) -> list[int]:
    """Tokens' offsets from their spans, which may leave out spaces, or be (0, 0) for added
    tokens."""
    starts, reached = [], 0
    for start, end in spans:
        is_in_gap = start >= reached or not end
        starts.append(reached + len(text[reached:start].rstrip()) if is_in_gap else start)
        reached = max(reached, end)
    return starts


class TextOffsets:
    """The offsets of one choice's generated tokens, whole or chunk by chunk."""

    def __init__(self, request: Request, echo: str) -> None:
        self._detokenizer = Detokenizer.of_output(request)
        self._next = self._last = self._text_length = len(echo)

    def of(self, sample: CompletionOutput) -> Iterator[int]:
        """The offsets of a sample's new tokens. Those that share a character all start at it. Those
        cut off with a stop string start at the text's end, or no later than one already sent."""
        self._text_length += len(sample.text)
        for token_id in sample.token_ids:
            end = max(self._text_length, self._last) if sample.finish_reason else self._next
            self._last = min(self._next, end)
            yield self._last
            self._next += len(self._detokenizer.push(token_id)) if self._detokenizer else 0
