"""Limits on what the server takes on: places in its queue, and the size of one request."""

from collections.abc import Sequence

from vllm_lora.entrypoints.server.middleware import Call
from vllm_lora.entrypoints.server.protocol.errors import HttpError
from vllm_lora.entrypoints.server.protocol.requests import GenerationBody
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.request import Request

# A bound on what `n` and a list of prompts multiply, so that a small body cannot fill memory.
MAX_ITEMS = 2**23


class RequestQueue:
    """Counts the choices that the server has accepted and not yet answered."""

    def __init__(self, depth: int) -> None:
        self._depth, self._num_taken = depth, 0

    def admit(self, call: Call, num_choices: int) -> None:
        """Give a call its places until it ends, or refuse it."""
        if num_choices > self._depth:  # Not a 429, since trying again would never help.
            raise HttpError(
                400,
                f"The request has {num_choices} choices (prompts times n), and the server takes "
                f"{self._depth} at a time. Split it, or raise --max-num-queued-reqs.",
                "n",
            )
        if self._num_taken + num_choices > self._depth:
            raise HttpError(
                429,
                f"The server's queue of {self._depth} (--max-num-queued-reqs) is full. Try again "
                "shortly.",
            )
        self._take(num_choices)
        call.held.callback(self._take, -num_choices)

    def _take(self, num_choices: int) -> None:
        self._num_taken += num_choices


def check_lists(body: GenerationBody, num_choices: int) -> None:
    lists = body.allowed_token_ids, body.stop_token_ids, *(body.bad_words or ()), *(body.stop or ())
    num_items = sum(len(one or ()) for one in lists)
    num_items += len(body.logit_bias) if isinstance(body.logit_bias, dict) else 0
    _check(num_choices * num_items, "token ids and characters in their sampling fields")


def check_prompts(requests: Sequence[Request], n: int, vocab_size: int) -> None:
    count = requests[0].rules.params.prompt_logprobs or 0
    each = 1 + (vocab_size if count < 0 else count)
    num_tokens = sum(len(request.prompt_token_ids) for request in requests)
    _check(n * num_tokens * each, "prompt tokens and logprobs of those")


def _check(num_items: int, items: str) -> None:
    if num_items > MAX_ITEMS:
        raise VLLMValidationError(
            f"The request's choices have {num_items} {items}, and the limit is {MAX_ITEMS}. Ask "
            "for fewer prompts, a lower n or fewer logprobs.",
            parameter="n",
        )
