"""A bound on what `n` and a list of prompts multiply, so that a small body cannot fill memory."""

from collections.abc import Sequence

from vllm_lora.entrypoints.server.bodies import GenerationBody
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.request import Request

MOST_ITEMS = 2**23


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
    if num_items > MOST_ITEMS:
        raise VLLMValidationError(
            f"The request's choices have {num_items} {items}, and the limit is {MOST_ITEMS}. Ask "
            "for fewer prompts, a lower n or fewer logprobs.",
            parameter="n",
        )
