"""What passes between the scheduler and a worker: plain data, and two calls about adapters."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from vllm_lora.prompt_lookup import PromptLookup
from vllm_lora.request import Adapter, SamplingRules


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What a loaded worker can hold and do."""

    block_size: int
    num_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    # This many tokens make the smallest step less than twice as long. A heavy tenant keeps at least
    # these beside a light one. The default suits a GPU, whose arithmetic far outruns its memory.
    cheap_tokens: int = 512
    # If set, prompts are cut so that a step takes about this long while any output is streamed.
    stream_step_seconds: float | None = None
    # A longer sequence could not be computed again, so it is never preempted for another tenant.
    max_prefill_tokens: int | None = None
    max_adapters: int | None = None
    adapter_bytes: int | None = None
    adapter_page_bytes: int = 1  # Each adapter counts as a whole number of these.
    # If not, an adapter is evicted as soon as no request wants it.
    keeps_idle_adapters: bool = True
    # If not, only the preregistered adapters are served, and all of them always are.
    loads_adapters: bool = True
    # If not, a prompt runs whole, and `max_num_batched_tokens` must cover the context.
    chunks_prefill: bool = True
    # If not, a step is all prefill, or one token of every running sequence.
    mixes_prefill_and_decode: bool = True
    # If not, there is no prefix cache and no forking.
    shares_blocks: bool = True
    # If so, the worker follows `SamplingRules.beam_search`, and keeps nothing by sequence id: a
    # beam's tokens and blocks are replaced between steps.
    searches_beams: bool = False
    # If set, the worker follows `SequenceStep.num_guessed`.
    prompt_lookup: PromptLookup | None = None

    @property
    def forks_beams(self) -> bool:
        """Whether beams can share KV blocks. If not, all but one child of a beam are recomputed."""
        return self.shares_blocks and self.chunks_prefill and self.mixes_prefill_and_decode


class AdapterHost(Protocol):
    def prepare(self, adapter: Adapter) -> bool:
        """Start bringing an adapter in, and return at once: True if it can be used already.

        Otherwise a later `StepResult` reports it as ready or failed.
        """

    def evict(self, digest: str) -> None:
        """Drop an adapter, loaded or loading. Called between steps; an unknown one is ignored."""


@dataclass(slots=True)
class SequenceStep:
    """Compute `token_ids[start:stop]` of one sequence.

    The lists are the scheduler's own: read them during `execute` only, and do not change them.
    """

    sequence_id: int
    token_ids: list[int]
    start: int
    stop: int
    block_table: list[int]
    adapter: str | None  # A digest that the worker has reported ready.
    lora_scale: float
    rules: SamplingRules
    seed: int
    # Positions in this step whose next prompt token needs its log-probability.
    scored_positions: range
    # This many of the last tokens are a draft. The result has the token sampled in the place of
    # each, up to the first that differs, and one more if none does.
    num_guessed: int = 0

    @property
    def samples(self) -> bool:
        return self.stop == len(self.token_ids)


@dataclass
class Step:
    """One batch for the worker. A sequence may read blocks that another writes in the same step, so
    each layer must store all its keys and values before it attends."""

    sequences: list[SequenceStep] = field(default_factory=list)
    # (source, target) blocks. Read every source before writing any target, then run the model.
    copies: list[tuple[int, int]] = field(default_factory=list)


class TokenScore(NamedTuple):
    token_id: int
    logprob: float
    rank: int


@dataclass(slots=True)
class SequenceResult:
    """A step's result for one sequence. Scores list the position's own token, then the
    likeliest."""

    token_ids: list[int] = field(default_factory=list)
    scores: list[list[TokenScore]] = field(default_factory=list)
    prompt_scores: list[list[TokenScore]] = field(default_factory=list)
    error: str | None = None  # Ends this request only.


@dataclass
class StepResult:
    sequences: dict[int, SequenceResult] = field(default_factory=dict)  # By sequence id.
    ready_adapters: list[str] = field(default_factory=list)
    failed_adapters: dict[Adapter, str] = field(default_factory=dict)  # With the cause.
