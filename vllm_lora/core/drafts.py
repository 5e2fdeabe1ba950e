"""Speculative decoding in the scheduler: draft tokens fill what a step leaves unused."""

from vllm_lora.core.kv_manager import KVManager
from vllm_lora.core.sequence import Sequence
from vllm_lora.prompt_lookup import PromptLookup, as_search_text
from vllm_lora.step import Step


class DraftProposer:
    """Adds n-gram drafts to a step. They take only spare tokens and free blocks, for one step, so
    they never keep a request out or preempt one. Only accepted ones reach the prefix cache."""

    def __init__(self, lookup: PromptLookup | None, kv: KVManager) -> None:
        self._lookup, self._kv = lookup, kv
        self._drafted: list[Sequence] = []

    def propose(self, step: Step, running: list[Sequence], budget: int) -> None:
        lookup = self._lookup
        if lookup is None or len(running) > (lookup.max_sequences or len(running)):
            return
        by_id = {sequence.sequence_id: sequence for sequence in running}
        for scheduled in step.sequences:
            sequence = by_id[scheduled.sequence_id]
            # A prompt's last block may yet be shared with forks.
            if sequence.beams or not (scheduled.samples and sequence.num_generated):
                continue
            token_ids = sequence.token_ids
            sequence.search_text += as_search_text(token_ids[len(sequence.search_text) :])
            limit = min(budget, sequence.request.max_tokens - sequence.num_generated - 1)
            draft_token_ids = lookup.propose(token_ids, sequence.search_text, limit)
            if count := draft_token_ids and self._kv.extend(sequence, len(draft_token_ids)):
                scheduled.token_ids = token_ids + draft_token_ids[:count]
                scheduled.num_guessed = count
                scheduled.stop += count
                budget -= count
                self._drafted.append(sequence)

    def settle(self) -> None:
        """Count the last step's accepted drafts as computed, and free the blocks of the rest. All
        but the last of a sequence's new tokens were accepted, so they are in the cache already."""
        for sequence in self._drafted:
            if sequence.block_table:  # Otherwise it has ended.
                self._kv.advance(sequence, len(sequence.token_ids) - 1)
                self._kv.trim(sequence)
        self._drafted = []
