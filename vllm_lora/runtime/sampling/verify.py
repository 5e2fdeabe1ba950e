"""Verify draft tokens by sampling at each one's position.

A draw depends only on the logits, the seed and the position, so each accepted token is the one that
a step of its own would have given. A draft token is accepted as often as its probability, which is
all that rejection sampling achieves.
"""

from dataclasses import replace

from vllm_lora.step import SequenceResult, SequenceStep


def split(sequence: SequenceStep) -> tuple[list[SequenceStep], list[SequenceResult]]:
    """A `SequenceStep` and an empty result for each draft position and the bonus token."""
    stops = range(sequence.stop - sequence.num_guessed, sequence.stop + 1)
    return [replace(sequence, stop=stop) for stop in stops], [SequenceResult() for _ in stops]


def accept_drafts(
    sequence: SequenceStep, found: list[SequenceResult], result: SequenceResult
) -> None:
    """Copy the sampled tokens to `result`, up to the first that differs from its draft. An error
    after the first position only ends the run: if it is real, the next step meets it."""
    result.error = found[0].error
    draft_token_ids = sequence.token_ids[sequence.stop - sequence.num_guessed :]
    for place, draft in zip(found, [*draft_token_ids, None], strict=True):
        if place.error:
            return
        result.token_ids += place.token_ids
        result.scores += place.scores
        if place.token_ids != [draft]:
            return
