"""How kernels are compiled and cached, and how tensors reach them."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]

# Reordered sums and fused multiply-adds are allowed. Assuming finite values is not, because
# NaN is how an overflow gets reported.
_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "nogil": True}

# Numba has no 16-bit floats, so an integer type stands for each.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float32: torch.float32}


def kernel(function: Callable[..., Any]) -> Any:
    """An entry point whose `prange` runs on all threads. Compiled at first use, kept on disk."""
    # Numba checks only the function's own file for changes; the name covers the files it uses.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        return numba.njit(parallel=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No writable cache folder: compile in every process.
        return numba.njit(parallel=True, **_OPTIONS)(function)


def routine(function: Callable[..., Any]) -> Any:
    """A function for kernels to call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's memory, with bf16 as uint16 and fp16 as int16."""
    return tensor.view(_CARRIERS[tensor.dtype]).numpy()
