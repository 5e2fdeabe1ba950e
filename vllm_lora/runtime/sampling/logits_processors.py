"""Logits processors: allowed and banned tokens, `logit_bias` and the penalties."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_lora.request import SamplingRules
from vllm_lora.step import SequenceStep
from vllm_lora_kernels.transfers import Transfers


def has_edits(sequence: SequenceStep) -> bool:
    rules, params = sequence.rules, sequence.rules.params
    return bool(
        params.allowed_token_ids
        or rules.bad_words
        or params.logit_bias
        or sequence.stop - rules.num_prompt_tokens < params.min_tokens
        or params.repetition_penalty != 1
        or params.frequency_penalty
        or params.presence_penalty
    )


def apply_edits(logits: Tensor, sequences: Sequence[SequenceStep], transfers: Transfers) -> None:
    """Apply the logits processors in place, in vLLM's order: masks and bias, then penalties. Each
    is applied to all rows at once."""
    allowed, banned, biased, repeated, counted = (_Cells(logits, transfers) for _ in range(5))
    restricted_rows = []
    dense_rows: dict[int, list[int]] = {}  # By the id of the bias that they share.
    for row, sequence in enumerate(sequences):
        rules, params = sequence.rules, sequence.rules.params
        if not has_edits(sequence):
            continue
        generated = sequence.token_ids[rules.num_prompt_tokens : sequence.stop]
        if rules.dense_bias is not None:
            dense_rows.setdefault(id(rules.dense_bias), []).append(row)
        else:
            if params.allowed_token_ids:
                restricted_rows.append(row)
                allowed.add(row, params.allowed_token_ids)
            if params.logit_bias:
                biased.add(row, list(params.logit_bias), list(params.logit_bias.values()))
        if rules.bad_words:
            banned.add(row, rules.bad_words.banned_after(generated))
        if len(generated) < params.min_tokens:
            banned.add(row, rules.ending_token_ids)
        if params.repetition_penalty != 1:
            # A token that is listed twice is given the same value twice.
            repeated.add(row, rules.penalised_token_ids, params.repetition_penalty)
            repeated.add(row, generated, params.repetition_penalty)
        if params.frequency_penalty or params.presence_penalty:
            seen, counts = np.unique(generated, return_counts=True)
            counted.add(row, seen, counts * params.frequency_penalty + params.presence_penalty)

    for rows in dense_rows.values():
        _add_dense_bias(logits, rows, sequences[rows[0]].rules, transfers)
    flat = logits.view(-1)
    if allowed:
        places = allowed.places()
        kept = flat[places]
        logits.index_fill_(0, transfers.send(restricted_rows), -torch.inf)
        flat[places] = kept
    if banned:
        flat.index_fill_(0, banned.places(), -torch.inf)
    if biased:
        flat[biased.places()] += biased.amounts()
    if repeated:
        places, penalties = repeated.places(), repeated.amounts()
        values = flat[places]
        flat[places] = torch.where(values > 0, values / penalties, values * penalties)
    if counted:
        flat[counted.places()] -= counted.amounts()


def _add_dense_bias(
    logits: Tensor, rows: list[int], rules: SamplingRules, transfers: Transfers
) -> None:
    bias = transfers.send(rules.dense_bias, np.float32)
    if extra := logits.shape[1] - len(bias):  # A head that is wider than the vocabulary.
        fill = -torch.inf if rules.params.allowed_token_ids else 0.0
        bias = torch.nn.functional.pad(bias, (0, extra), value=fill)
    for row in rows:
        logits[row].add_(bias)


class _Cells:
    """A list of (row, token) entries of the logits, with an amount for each."""

    def __init__(self, logits: Tensor, transfers: Transfers) -> None:
        self._width, self._transfers = logits.shape[1], transfers
        self._places: list[np.ndarray] = []
        self._amounts: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, row: int, token_ids: Any, amounts: Any = 0) -> None:
        if len(token_ids):
            self._places.append(np.asarray(token_ids) + row * self._width)
            self._amounts.append(np.broadcast_to(amounts, len(token_ids)))

    def places(self) -> Tensor:
        return self._transfers.send(np.concatenate(self._places))

    def amounts(self) -> Tensor:
        return self._transfers.send(np.concatenate(self._amounts), np.float32)
