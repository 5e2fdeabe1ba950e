"""From logits to tokens and their scores."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vllm_lora.runtime.sampling.logits_processors import apply_edits, has_edits
from vllm_lora.runtime.sampling.top_k_top_p import truncate
from vllm_lora.step import SequenceResult, SequenceStep, TokenScore
from vllm_lora_kernels.transfers import Transfers

_NOT_FINITE = (
    "The model's output is not finite. If activations overflowed a 16-bit type, pass "
    "kv_cache_dtype='float32' on a CPU, or dtype='bfloat16' or 'float32' on a GPU; otherwise "
    "check the weights of the model and the adapter."
)
_NO_TOKEN_LEFT = (
    "The sampling parameters leave no token to choose. Check allowed_token_ids against "
    "bad_words, logit_bias, min_tokens and the penalties."
)
# On the host, rows are sampled this many at a time, so that temporaries stay in the cache.
_HOST_ROWS = 8


class Sampler:
    """Picks tokens from logits. It keeps no state: a draw depends only on the logits, the seed and
    the position, so batching, chunking, preemption and speculation cannot change it.

    Its methods queue work on the logits' device. Each returns a function that fills in the results,
    to call after `Transfers.wait`.
    """

    def __init__(self, logprobs_mode: str, transfers: Transfers) -> None:
        self._reports_processed = logprobs_mode.startswith("processed")
        self._reports_logits = logprobs_mode.endswith("logits")
        self._transfers = transfers

    def sample(
        self, logits: Tensor, sequences: list[SequenceStep], results: list[SequenceResult]
    ) -> Callable[[], None]:
        """Sample one token for each result. `logits` is [len(sequences), vocabulary]."""
        size = len(logits) if self._transfers.is_remote else _HOST_ROWS
        parts = [slice(start, start + size) for start in range(0, len(logits), size)]
        readers = [self._sample(logits[part], sequences[part], results[part]) for part in parts]

        def read() -> None:
            for read_part in readers:
                read_part()

        return read

    def score_prompt(
        self, logits: Tensor, next_token_ids: list[int], count: int, result: SequenceResult
    ) -> Callable[[], None]:
        """Compute `prompt_logprobs`, a row for each position. No sampling parameter applies."""
        is_finite = self._transfers.fetch(logits.amax(dim=-1).isfinite().all())
        token_ids = self._transfers.send(next_token_ids)
        scores = self._scores(self._reported(logits), token_ids, [count] * len(logits))

        def read() -> None:
            if is_finite:
                result.prompt_scores += scores()
            else:
                result.error = _NOT_FINITE

        return read

    def _sample(
        self, raw: Tensor, sequences: list[SequenceStep], results: list[SequenceResult]
    ) -> Callable[[], None]:
        params, logits = [sequence.rules.params for sequence in sequences], raw
        highest_raw, tokens = _highest(raw)
        highest = highest_raw
        if any(map(has_edits, sequences)):
            logits = raw.clone()
            apply_edits(logits, sequences, self._transfers)
            highest, tokens = _highest(logits)

        beams: list[int] = []
        scored: list[int] = []
        for row, sequence in enumerate(sequences):
            if sequence.rules.params.logprobs is not None:
                (beams if sequence.rules.beam_search else scored).append(row)
        reports: list[tuple[list[int], Tensor | slice, Tensor]] = []
        if beams:
            rows = self._select(beams, len(params))
            values = raw[rows].log_softmax(dim=-1)
            if logits is not raw:
                values.masked_fill_(logits[rows].isneginf(), -torch.inf)
            reports.append((beams, rows, values))
        if drawing := [row for row, p in enumerate(params) if p.temperature]:
            rows = self._select(drawing, len(params))
            scaled = truncate(logits[rows], [params[row] for row in drawing], self._transfers)
            tokens[rows] = self._draw(scaled.softmax(-1), [sequences[row] for row in drawing])
            if scored and self._reports_processed:
                temperatures = [params[row].temperature for row in drawing]
                shifts = highest[rows] / self._transfers.send(temperatures, np.float32)
                logits[rows] = scaled + shifts[:, None]
        if scored:
            rows = self._select(scored, len(params))
            values = self._reported((logits if self._reports_processed else raw)[rows])
            reports.append((scored, rows, values))
        scores = [
            (listed, self._scores(values, tokens[rows], [params[row].logprobs for row in listed]))
            for listed, rows, values in reports
        ]
        columns = [self._transfers.fetch(column) for column in (highest_raw, highest, tokens)]

        def read() -> None:
            values = (column.tolist() for column in columns)
            for result, before, after, token in zip(results, *values, strict=True):
                if not math.isfinite(before):
                    result.error = _NOT_FINITE
                elif not math.isfinite(after):
                    result.error = _NO_TOKEN_LEFT
                else:
                    result.token_ids.append(token)
            for listed, read_scores in scores:
                for row, entry in zip(listed, read_scores(), strict=True):
                    results[row].scores.append(entry)

        return read

    def _select(self, rows: list[int], num_rows: int) -> Tensor | slice:
        return slice(None) if len(rows) == num_rows else self._transfers.send(rows)

    def _reported(self, logits: Tensor) -> Tensor:
        return logits if self._reports_logits else logits.log_softmax(dim=-1)

    def _scores(
        self, values: Tensor, token_ids: Tensor, counts: list[int | None]
    ) -> Callable[[], list[list[TokenScore]]]:
        own = values.gather(1, token_ids[:, None])
        sizes = [values.shape[1] if count == -1 else count or 0 for count in counts]
        top = values.topk(min(max(sizes), values.shape[1]))
        parts = token_ids, own[:, 0], (values > own).sum(dim=-1) + 1, top.indices, top.values
        tokens, scores, ranks, top_ids, top_scores = map(self._transfers.fetch, parts)

        def read() -> list[list[TokenScore]]:
            chosen = map(TokenScore, tokens.tolist(), scores.tolist(), ranks.tolist())
            return [
                [own, *map(TokenScore, ids[:size].tolist(), tops.tolist(), range(1, size + 1))]
                for own, ids, tops, size in zip(
                    chosen, top_ids.numpy(), top_scores.numpy(), sizes, strict=True
                )
            ]

        return read

    def _draw(self, weights: Tensor, sequences: list[SequenceStep]) -> Tensor:
        """Draw a token for each row in proportion to `weights`, by two exponential races: among
        groups of tokens, then within the winner.

        A race changes its winner only in a near tie, so rounding in the logits almost never moves a
        draw, as it would along a cumulative sum. Two rounds need 2√V random numbers, not V: few
        enough for the host to make, so a seed means the same on every device.
        """
        vocab_size = weights.shape[1]
        side = math.isqrt(vocab_size - 1) + 1
        times = np.empty((len(sequences), 2, side))
        for row, sequence in zip(times, sequences, strict=True):
            position = sequence.stop - sequence.rules.num_prompt_tokens
            np.random.default_rng([sequence.seed % 2**64, position]).standard_exponential(out=row)
        speeds = self._transfers.send(1 / times.clip(min=1e-30), np.float32)
        groups = torch.nn.functional.pad(weights, (0, side**2 - vocab_size)).view(-1, side, side)
        group = (groups.sum(dim=2) * speeds[:, 0]).argmax(dim=1)
        members = groups.gather(1, group[:, None, None].expand(-1, 1, side))[:, 0]
        # The clamp keeps a failed row, which holds NaN, from indexing past the vocabulary.
        return (group * side + (members * speeds[:, 1]).argmax(dim=1)).clamp_(max=vocab_size - 1)


def _highest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's maximum and argmax. On the host, NumPy finds them ten times faster."""
    if not logits.is_cpu or logits.dtype != torch.float32:
        return logits.max(dim=-1)
    values = logits.numpy()
    places = values.argmax(axis=-1)
    return torch.from_numpy(values[range(len(values)), places]), torch.from_numpy(places)
