"""N-gram speculation: propose that a sequence goes on as it did when it last ended this way."""

import sys
from bisect import bisect_left
from dataclasses import dataclass

from vllm_lora import checks
from vllm_lora.config import SpeculativeConfig
from vllm_lora.exceptions import VLLMValidationError

NGRAM_NAMES = "ngram", "[ngram]"
_DEFAULT_SIZE = 5
# They concern a draft model, and n-grams have none.
_INERT_KEYS = {"draft_tensor_parallel_size", "max_model_len", "enforce_eager"}


@dataclass(frozen=True)
class PromptLookup:
    num_tokens: int  # The longest draft.
    # Of the ending that is looked for, in tokens.
    shortest: int
    longest: int
    max_sequences: int | None = None  # With more running, nothing is drafted.

    def propose(self, token_ids: list[int], search_text: str, limit: int) -> list[int]:
        """Draft what followed the latest earlier match of the longest ending that has one."""
        length = len(token_ids)

        def match(size: int) -> int:
            return search_text.rfind(search_text[-size:], 0, length - 1)

        # A longer ending matches only if a shorter one does.
        sizes = range(self.shortest, min(self.longest, length - 1) + 1)
        sizes = sizes[: bisect_left(sizes, True, key=lambda size: match(size) < 0)]
        if not sizes:
            return []
        end, count = match(sizes[-1]) + sizes[-1], min(self.num_tokens, limit)
        # A match close to the end is a loop, which is taken to go round again.
        return [token_ids[end + offset % (length - end)] for offset in range(count)]


def as_search_text(token_ids: list[int]) -> str:
    """A character for each token, so that `str.rfind` does the searching, with no index to keep.
    Two ids that share a character would only make a draft worse."""
    return "".join([chr(token_id % sys.maxunicode) for token_id in token_ids])


def read_prompt_lookup(config: SpeculativeConfig | None) -> PromptLookup | None:
    """The n-gram settings, for a platform that has no other method. Raises `ValueError`."""
    if config is None:
        return None
    if config.method not in NGRAM_NAMES:
        raise VLLMValidationError(
            f"The speculative method {config.method!r} (from {config.argument}) is not supported "
            "on this device. Use speculative_config={'method': 'ngram', "
            "'num_speculative_tokens': 3}.",
            parameter=config.argument,
        )
    if config.model not in (None, *NGRAM_NAMES):
        checks.invalid(f"The model of {config.argument}", config.model, "unset with method 'ngram'")
    if config.num_tokens is None:
        checks.invalid("num_speculative_tokens", None, "given with the speculative method 'ngram'")
    others = dict(config.other_settings)
    shortest, longest, max_sequences = (
        checks.optional_integer(key, others.pop(key, None), 1)
        for key in ("prompt_lookup_min", "prompt_lookup_max", "disable_by_batch_size")
    )
    for key in others.keys() - _INERT_KEYS:
        checks.unsupported(f"speculative_config[{key!r}]")
    shortest = shortest or longest or _DEFAULT_SIZE
    longest = longest or shortest
    if shortest > longest:
        checks.invalid("prompt_lookup_min", shortest, f"at most prompt_lookup_max ({longest})")
    return PromptLookup(config.num_tokens, shortest, longest, max_sequences)
