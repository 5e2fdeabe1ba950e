"""How kernels are compiled and cached, and how tensors reach them."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch

from vllm_lora_kernels.cpu.threads import find_openmp, in_parallel

_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]

# Reordered sums and fused multiply-adds are allowed. Assuming finite values is not, because
# NaN is how an overflow gets reported.
_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "nogil": True}

# Numba has no 16-bit floats, so an integer type stands for each.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float32: torch.float32}


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Turn `function(part, *arguments)` into `launch(num_threads, *arguments)`, which runs one part
    for each thread. It is compiled at first use and kept on disk."""
    # The routine goes in as a global, because Numba cannot cache a closure over one.
    scope = {"__name__": __name__, "_run": in_parallel(routine(function))}
    launch = FunctionType(_launch.__code__, scope)
    # Numba checks only this file for changes; the name covers the rest.
    launch.__qualname__ = f"{function.__name__}_{_SOURCE_DIGEST}"
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(launch)
    except RuntimeError:  # No writable cache folder: compile in every process.
        compiled = numba.njit(**_OPTIONS)(launch)
    return functools.partial(compiled, find_openmp())


def _launch(openmp: int, num_threads: int, *arguments: Any) -> None:
    _run(openmp, num_threads, arguments)  # type: ignore[name-defined]  # noqa: F821


def routine(function: Callable[..., Any]) -> Any:
    """A function for kernels to call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's memory, with bf16 as uint16 and fp16 as int16."""
    return tensor.view(_CARRIERS[tensor.dtype]).numpy()
