"""Lay a step's sequences out as rows."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from vllm_lora.step import SequenceStep
from vllm_lora_kernels.ops import PagedLayout, Segment


def group_by_adapter(sequences: list[SequenceStep]) -> list[SequenceStep]:
    """Sort sequences by adapter, so that each adapter is read once in a layer."""
    return sorted(sequences, key=_adapter_and_scale)


def flat_token_ids(sequences: list[SequenceStep]) -> list[int]:
    return [token for s in sequences for token in s.token_ids[s.start : s.stop]]


def paged_layout(sequences: list[SequenceStep], block_size: int) -> PagedLayout:
    counts = np.array([sequence.stop - sequence.start for sequence in sequences])
    query_starts = np.concatenate([[0], np.cumsum(counts)])
    owners = np.repeat(np.arange(len(sequences)), counts)
    shifts = np.array([sequence.start for sequence in sequences]) - query_starts[:-1]
    positions = np.arange(len(owners)) + shifts[owners]
    tables = np.zeros((len(sequences), max(len(s.block_table) for s in sequences)), np.int64)
    for table, sequence in zip(tables, sequences, strict=True):
        table[: len(sequence.block_table)] = sequence.block_table
    slots = tables[owners, positions // block_size] * block_size + positions % block_size
    return PagedLayout(query_starts, positions, slots, tables)


def lora_segments(
    sequences: list[SequenceStep], adapters: Mapping[str, Any], rows_each: int | None = None
) -> list[Segment]:
    """The rows of each adapter. A sequence has one for each scheduled token, or `rows_each`."""
    segments, start = [], 0
    for (digest, scale), members in groupby(sequences, key=_adapter_and_scale):
        stop = start + sum(rows_each or member.stop - member.start for member in members)
        if digest:
            segments.append(Segment(start, stop, adapters[digest], scale))
        start = stop
    return segments


def _adapter_and_scale(sequence: SequenceStep) -> tuple[str, float]:
    return sequence.adapter or "", sequence.lora_scale
