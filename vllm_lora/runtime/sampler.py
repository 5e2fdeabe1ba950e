"""From logits to tokens and their scores."""

import math

import numpy as np
import torch
from torch import Tensor

from vllm_lora.runtime.logit_rules import apply_edits, has_edits, truncate
from vllm_lora.step import SequenceResult, SequenceStep, TokenScore

_NOT_FINITE = (
    "The model's output is not finite. If activations overflowed the 16-bit KV cache, pass "
    "kv_cache_dtype='float32'; otherwise check the weights of the model and the adapter."
)
_NO_TOKEN_LEFT = (
    "The sampling parameters leave no token to choose. Check allowed_token_ids against "
    "bad_words, logit_bias, min_tokens and the penalties."
)


class Sampler:
    """Keeps no state: a draw depends only on the logits, the seed and the position. Batching,
    chunking and preemption therefore cannot change it."""

    def __init__(self, logprobs_mode: str) -> None:
        self._reports_processed = logprobs_mode.startswith("processed")
        self._reports_logits = logprobs_mode.endswith("logits")

    def sample(
        self, logits: Tensor, sequences: list[SequenceStep], results: list[SequenceResult]
    ) -> None:
        """Add one token to each result. `logits` is [len(sequences), vocabulary]."""
        highest, likeliest = (part.tolist() for part in logits.max(dim=-1))
        for index, (sequence, result) in enumerate(zip(sequences, results, strict=True)):
            params, is_edited = sequence.rules.params, has_edits(sequence.rules, sequence.token_ids)
            if not math.isfinite(highest[index]):
                result.error = _NOT_FINITE
            elif params.temperature or params.logprobs is not None or is_edited:
                self._sample_row(logits[index], sequence, is_edited, result)
            else:
                result.token_ids.append(likeliest[index])

    def score_prompt(
        self, logits: Tensor, next_token_ids: list[int], count: int, result: SequenceResult
    ) -> None:
        """Add the score of each row's next prompt token. No sampling rule applies to a prompt."""
        if not logits.amax(dim=-1).isfinite().all():
            result.error = _NOT_FINITE
        else:
            result.prompt_scores += self._scores(logits, next_token_ids, count)

    def _sample_row(
        self, raw: Tensor, sequence: SequenceStep, is_edited: bool, result: SequenceResult
    ) -> None:
        params, logits = sequence.rules.params, raw
        if is_edited:
            logits = raw.clone()
            apply_edits(logits, sequence.rules, sequence.token_ids)
            if not logits.amax().isfinite():
                result.error = _NO_TOKEN_LEFT
                return
        if params.temperature:
            scaled = truncate(logits, params)
            position = sequence.stop - sequence.rules.num_prompt_tokens
            token = _draw(scaled.exp(), sequence.seed, position)
            if self._reports_processed:
                logits = scaled + logits.amax() / params.temperature
        else:
            token = int(logits.argmax())
        result.token_ids.append(token)
        if params.logprobs is not None:
            reported = logits if self._reports_processed else raw
            result.scores += self._scores(reported[None], [token], params.logprobs)

    def _scores(self, logits: Tensor, token_ids: list[int], count: int) -> list[list[TokenScore]]:
        values = logits if self._reports_logits else logits.log_softmax(dim=-1)
        own = values.gather(1, torch.tensor(token_ids, device=values.device)[:, None])
        ranks = (values > own).sum(dim=-1) + 1
        top = values.topk(values.shape[1] if count < 0 else min(count, values.shape[1]))
        columns = own[:, 0].tolist(), ranks.tolist(), top.indices.tolist(), top.values.tolist()
        return [
            [TokenScore(token, value, rank), *map(TokenScore, ids, tops, range(1, len(ids) + 1))]
            for token, value, rank, ids, tops in zip(token_ids, *columns, strict=True)
        ]


def _draw(weights: Tensor, seed: int, position: int) -> int:
    """An index drawn in proportion to `weights`, by two exponential races: among groups of
    tokens, then within the winner.

    A race changes its winner only in a near tie, so rounding in the logits almost never moves a
    draw, as it would along a cumulative sum. Two rounds need 2√V random numbers, not V.
    """
    side = math.isqrt(len(weights) - 1) + 1
    groups = torch.nn.functional.pad(weights, (0, side * side - len(weights))).view(side, side)
    times = np.random.default_rng([seed % 2**64, position]).standard_exponential((2, side))
    speeds = weights.new_tensor(1 / times.clip(min=1e-30))
    group = int((groups.sum(dim=1) * speeds[0]).argmax())
    return group * side + int((groups[group] * speeds[1]).argmax())
