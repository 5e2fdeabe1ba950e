"""A request after validation: what the front doors hand to the engine."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_lora.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from vllm_lora.lora.request import LoRARequest


@dataclass(frozen=True)
class Adapter:
    """A checked adapter, known by its content. It holds no weights."""

    digest: str
    num_bytes: int
    folder: str  # Where this content was last seen.
    weights_file: str = "adapter_model.safetensors"
    # None for either of these is the base model's.
    vocab_size: int | None = None
    tokenizer: Any = field(default=None, compare=False, repr=False)
    tokenizer_key: str | None = field(default=None, compare=False)  # A hash of its files.
    source: Any = field(default=None, compare=False, repr=False)  # A `Source`, for a store's.
    address: str | None = None  # In a remote store, for when `folder` has been evicted.


class BadWords(tuple[tuple[int, ...], ...]):
    """The token ids of each of `bad_words`, with an index by each one's last token but one."""

    def __init__(self, words: Iterable[tuple[int, ...]] = ()) -> None:
        self._single_tokens: list[int] = []
        self._by_previous: dict[int, list[tuple[bytes, int]]] = {}  # Each prefix and last token.
        self._max_prefix = 0
        for *prefix, last in self:
            if prefix:
                self._by_previous.setdefault(prefix[-1], []).append((_as_bytes(prefix), last))
                self._max_prefix = max(self._max_prefix, len(prefix))
            else:
                self._single_tokens.append(last)

    def banned_after(self, generated: Sequence[int]) -> list[int]:
        """The tokens that would complete a bad word."""
        if not (generated and (words := self._by_previous.get(generated[-1]))):
            return self._single_tokens
        ending = _as_bytes(generated[-self._max_prefix :])
        return self._single_tokens + [last for prefix, last in words if ending.endswith(prefix)]


def _as_bytes(token_ids: Sequence[int]) -> bytes:
    return array("i", token_ids).tobytes()


@dataclass(frozen=True)
class SamplingRules:
    """Everything a sampler needs to know of a request, with words turned into token ids."""

    params: SamplingParams
    num_prompt_tokens: int
    ending_token_ids: Sequence[int]  # Masked until `min_tokens` is reached.
    bad_words: BadWords
    # With a repetition penalty, the prompt's distinct tokens: too slow to list at every step.
    penalised_token_ids: Sequence[int] = ()
    # If set, scores are raw log-probabilities whatever `logprobs_mode` says, and the likeliest are
    # taken from `allowed_token_ids` if there are any.
    beam_search: BeamSearchParams | None = None
    # If `allowed_token_ids` and `logit_bias` are long, what they add to each token's logit.
    dense_bias: Sequence[float] | None = None


@dataclass(frozen=True, eq=False)
class Request:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    rules: SamplingRules
    seed: int  # Sample i draws from seed + i.
    max_tokens: int  # Within the context.
    eos_token_id: int | None
    stop_token_ids: frozenset[int]
    tokenizer: Any
    lora_request: "LoRARequest | None"
    adapter: Adapter | None
    lora_scale: float
    cache_salt: str | None
    priority: int
    arrival_time: float
    lora_id: int | None = None  # What `list_loras` shows the adapter as, if anything.
    tenant: Hashable = None  # Steps are shared fairly between these.
    global_priority: bool = False  # If not, `priority` orders only its own tenant's requests.
    # For the server: outputs hold each position's logprobs packed, and beams not yet spelled out.
    packs_logprobs: bool = False

    @property
    def is_streamed(self) -> bool:
        """Whether somebody waits for each token."""
        is_whole = self.rules.params.output_kind is RequestOutputKind.FINAL_ONLY
        return not (is_whole or self.rules.beam_search)
