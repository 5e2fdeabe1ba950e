"""Memory that kernels stream through."""

import math
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2**21


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)
