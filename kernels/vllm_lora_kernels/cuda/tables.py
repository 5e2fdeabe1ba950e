"""Send a step's integer tables to the device in one copy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_lora_kernels.transfers import Transfers

# Triton compiles a kernel again for a pointer that is not on a 16-byte boundary.
_ALIGN = 4


class Fixed(NamedTuple):
    """The buffer of a plan that a CUDA graph can replay: for any step of up to `rows` decoding
    rows, its tables are at the same places in `buffer` and its launches have the same grids."""

    rows: int
    buffer: Tensor  # int32


def buffer_size(*table_sizes: int) -> int:
    return sum(-(-size // _ALIGN) * _ALIGN for size in table_sizes)


def send_tables(
    transfers: Transfers,
    tables: Sequence[list[int] | np.ndarray],
    lengths: Sequence[int],
    fixed: Fixed | None,
) -> Sequence[Tensor]:
    """Copy flat tables to the device as int32. All but the last are filled up with zeros to
    `lengths`, which is how a fixed plan keeps each at the same place in every step."""
    sizes = [buffer_size(length) for length in (*lengths, len(tables[-1]))]
    joined, start = np.zeros(sum(sizes), np.int32), 0
    for table, size in zip(tables, sizes, strict=True):
        assert len(table) <= size
        joined[start : start + len(table)] = table
        start += size
    if fixed is None:
        return transfers.send(joined, np.int32).split_with_sizes(sizes)
    transfers.send_into(fixed.buffer, torch.from_numpy(joined))
    return fixed.buffer.split_with_sizes([*sizes[:-1], len(fixed.buffer) - sum(sizes[:-1])])
