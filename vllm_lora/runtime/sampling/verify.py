"""Check guessed tokens by sampling in the place of each.

A draw depends only on the logits, the seed and the position, so each token that is kept is the one
that a step of its own would have given. A guess is right as often as its probability, which is all
that rejection sampling achieves.
"""

from dataclasses import replace

from vllm_lora.step import SequenceResult, SequenceStep


def split(sequence: SequenceStep) -> tuple[list[SequenceStep], list[SequenceResult]]:
    """The sequence as it stands before each guess and after the last, and a result for each."""
    stops = range(sequence.stop - sequence.num_guessed, sequence.stop + 1)
    return [replace(sequence, stop=stop) for stop in stops], [SequenceResult() for _ in stops]


def keep_agreed(
    sequence: SequenceStep, found: list[SequenceResult], result: SequenceResult
) -> None:
    """A fault after the first place only ends the run. If it is real, the next step meets it."""
    result.error = found[0].error
    draft_token_ids = sequence.token_ids[sequence.stop - sequence.num_guessed :]
    for place, draft in zip(found, [*draft_token_ids, None], strict=True):
        if place.error:
            return
        result.token_ids += place.token_ids
        result.scores += place.scores
        if place.token_ids != [draft]:
            return
