"""Host memory that kernels stream through.

It comes from NumPy, which asks Linux for huge pages from 4 MiB up; torch does not. Those spare
the processor most of its page walks, which are slow in a virtual machine.
"""

import math

import numpy as np
import torch
from torch import Tensor

_ALIGN_BYTES = 256
_ARENA_BYTES = 2**26


def allocate(num_bytes: int) -> Tensor:
    """Allocate aligned, uninitialised bytes."""
    memory = np.empty(num_bytes + _ALIGN_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGN_BYTES
    return torch.from_numpy(memory[start : start + num_bytes])


class Arena:
    """Allocates tensors side by side: small ones share huge pages, and are freed together."""

    def __init__(self) -> None:
        self._left = allocate(0)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if num_bytes > len(self._left):
            if num_bytes > _ARENA_BYTES // 4:
                return allocate(num_bytes).view(dtype).view(shape)
            self._left = allocate(_ARENA_BYTES)
        taken = self._left[:num_bytes]
        self._left = self._left[num_bytes + -num_bytes % _ALIGN_BYTES :]
        return taken.view(dtype).view(shape)
