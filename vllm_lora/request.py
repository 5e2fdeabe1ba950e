"""A request after validation: what the front doors hand to the engine."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_lora.sampling_params import BeamSearchParams, SamplingParams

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


@dataclass(frozen=True)
class SamplingRules:
    """Everything a sampler needs to know of a request, with words turned into token ids."""

    params: SamplingParams
    num_prompt_tokens: int
    ending_token_ids: tuple[int, ...]  # Masked until `min_tokens` is reached.
    bad_words: tuple[tuple[int, ...], ...]
    # With a repetition penalty, the prompt's distinct tokens: too slow to list at every step.
    penalised_token_ids: Sequence[int] = ()
    # If set, scores are raw log-probabilities whatever `logprobs_mode` says, and the likeliest are
    # taken from `allowed_token_ids` if there are any.
    beam_search: BeamSearchParams | None = None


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
