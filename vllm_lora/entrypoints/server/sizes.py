"""Limits on what `n`, prompts and logprobs multiply to, so that a small body cannot fill memory."""

import dataclasses
from collections.abc import Sequence

from vllm_lora import checks
from vllm_lora.entrypoints.server.protocol.requests import ChatBody, GenerationBody
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.request import Request

MAX_ITEMS, MAX_ECHOED_CHARACTERS = 2**23, 2**25
_MAX_BAD_WORD_CHARACTERS = 2**14  # Each word is tokenised twice.
_MAX_LISTED_TOKENS = 2**19  # About twice the largest vocabularies.
# An output whose length the client left open counts as this long. It may end at the limit.
_USUAL_TOKENS = 1024
# Peak memory, measured. Echoed text takes none, since an answer is encoded as it is sent.
_TOKEN_BYTES, _POSITION_BYTES, _LOGPROB_BYTES = 16, 200, 64


def check_lists(body: GenerationBody, num_choices: int) -> None:
    """Refuse long sampling fields. Call it before their entries are checked on the event loop."""
    if (size := sum(map(len, body.bad_words or ()))) > _MAX_BAD_WORD_CHARACTERS:
        checks.invalid("bad_words", size, f"at most {_MAX_BAD_WORD_CHARACTERS} characters in all")
    num_items = len(body.allowed_token_ids or ()) + len(body.stop_token_ids or ())
    num_items += len(body.logit_bias) if isinstance(body.logit_bias, dict) else 0
    if num_items > _MAX_LISTED_TOKENS:
        raise VLLMValidationError(
            f"allowed_token_ids, stop_token_ids and logit_bias have {num_items} entries, and the "
            f"limit is {_MAX_LISTED_TOKENS}. List each token once."
        )
    num_items += size + sum(map(len, body.stop or ()))
    _check(num_choices * num_items, "token ids and characters in their sampling fields", MAX_ITEMS)


def check_answer(
    requests: Sequence[Request], body: GenerationBody, vocab_size: int, max_logprobs: int
) -> tuple[list[Request], int]:
    """The requests, with no open length beyond the limit, and the bytes that their answer takes."""
    params, num_choices = requests[0].rules.params, body.n * len(requests)
    per_prompt_token, per_output_token = (
        0 if count is None else 1 + (vocab_size if count < 0 else count)
        for count in (params.prompt_logprobs, params.logprobs)
    )
    num_tokens = body.n * sum(len(request.prompt_token_ids) for request in requests)
    _check(num_tokens, "prompt tokens", MAX_ITEMS)
    num_characters = body.n * sum(map(_echo_length, requests)) if body.echo else 0
    _check(num_characters, "characters to echo", MAX_ECHOED_CHARACTERS)

    # A chat's answer has the prompt's logprobs once, and a completion's in each choice.
    for_prompts = per_prompt_token * num_tokens // (body.n if isinstance(body, ChatBody) else 1)
    num_usual = body.n * sum(min(request.max_tokens, _USUAL_TOKENS) for request in requests)
    num_most = body.n * sum(request.max_tokens for request in requests)
    num_counted = num_usual if body.max_tokens is None else num_most
    kind = "logprobs (--max-answer-logprobs)"
    _check(for_prompts + per_output_token * num_counted, kind, max_logprobs)
    if for_prompts + per_output_token * num_most > max_logprobs:
        longest = (max_logprobs - for_prompts) // (per_output_token * num_choices)
        longest = max(longest, _USUAL_TOKENS)
        requests = [dataclasses.replace(r, max_tokens=min(r.max_tokens, longest)) for r in requests]
    num_bytes = _TOKEN_BYTES * (num_tokens + num_usual)
    for num_positions, each in (
        (num_tokens // body.n, per_prompt_token),
        (num_usual, per_output_token),
    ):
        num_bytes += num_positions * (_POSITION_BYTES + _LOGPROB_BYTES * each) if each else 0
    return list(requests), num_bytes


def _echo_length(request: Request) -> int:
    if request.prompt is not None or request.tokenizer is None:
        return len(request.prompt or "")
    return len(request.tokenizer.decode(request.prompt_token_ids))


def _check(num_items: int, items: str, limit: int) -> None:
    if num_items > limit:
        raise VLLMValidationError(
            f"The request's choices have {num_items} {items}, and the limit is {limit}. Ask for "
            "fewer prompts, a lower n, fewer logprobs or fewer tokens.",
            parameter="n",
        )
