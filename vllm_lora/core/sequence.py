"""The scheduler's state for one stream of tokens."""

from dataclasses import dataclass, field
from operator import attrgetter

from vllm_lora.request import Request

ORDER = attrgetter("order")


@dataclass(eq=False, slots=True)
class Sequence:
    """One of a request's `n` samples, or one of its beams, with its KV blocks."""

    # Ids count up in order of arrival.
    sequence_id: int
    request: Request
    index: int
    token_ids: list[int]  # The prompt, then the output. The engine appends to it.
    # Prompt positions still to score; the engine shortens it as scores arrive.
    unscored: range = range(0)
    # For a beam, all of its request's, as many as the width. One that is not in use has no tokens.
    beams: tuple["Sequence", ...] = field(default=(), repr=False)

    # The rest belongs to the scheduler.
    num_computed: int = 0  # Tokens in the cache once the scheduled step has run.
    num_cached_tokens: int | None = None  # Found in the prefix cache at first admission.
    block_table: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)
    pending_forks: list["Sequence"] = field(default_factory=list)  # To fork once this is computed.
    search_text: str = ""  # The tokens seen so far, a character each, for the n-gram search.

    # These never change, and every step reads them.
    is_streamed: bool = field(init=False)
    digest: str | None = field(init=False)
    order: tuple[int, int] = field(init=False)  # Within its tenant, lower is served sooner.

    def __post_init__(self) -> None:
        self.is_streamed = self.request.is_streamed
        self.digest = self.request.adapter.digest if self.request.adapter else None
        self.order = self.request.priority, self.sequence_id

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_token_ids)

    @property
    def is_computed(self) -> bool:
        """Whether every token is in the KV cache. Between steps, only for a waiting or idle
        beam."""
        return self.num_computed == len(self.token_ids)
