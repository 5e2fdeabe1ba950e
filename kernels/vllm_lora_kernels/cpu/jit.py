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

from vllm_lora_kernels.cpu.cache import enable_caching
from vllm_lora_kernels.cpu.linking import RoutineCompiler
from vllm_lora_kernels.cpu.threads import describe, entry_of, find_openmp, run_partitions
from vllm_lora_kernels.cpu.vectors import INT16_RECORD

_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]

# Reordered sums and fused multiply-adds are allowed. Assuming finite values is not, because
# NaN is how an overflow gets reported.
_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "nogil": True}

_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


Kernel = Callable[..., int]


def kernel(function: Callable[..., None]) -> Kernel:
    """Compile `function(partition, *arguments)` as a kernel, and return its launcher.

    `launch(num_threads, *arguments)` runs a partition on each thread, if any, and returns the
    kernel's entry. Arguments are contiguous arrays, integers and floats."""
    # The routine goes in as a global, because Numba cannot cache a closure over one.
    launch = FunctionType(_launch.__code__, globals() | {"_entry": entry_of(routine(function))})
    launch.__qualname__ = function.__name__
    return functools.partial(cached(launch), find_openmp())


def _launch(openmp: int, num_threads: int, *arguments: Any) -> int:
    entry = _entry(arguments)  # type: ignore[name-defined]  # noqa: F821
    if num_threads:
        run_partitions(openmp, num_threads, entry, describe(arguments))
    return entry


def cached(function: Callable[..., Any]) -> Any:
    """Compile a function for Python to call: at first use, and kept on disk."""
    # Numba checks only the function's own file for changes; the name covers the rest.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    enable_caching(dispatcher)
    return dispatcher


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function for kernels to call."""
    return numba.njit(
        no_cpython_wrapper=True, no_cfunc_wrapper=True, pipeline_class=RoutineCompiler, **_OPTIONS
    )(function)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's memory. A 16-bit type becomes the one that stands for it in `vectors`."""
    if tensor.dtype == torch.int16:
        return tensor.numpy().view(INT16_RECORD)
    carrier = _CARRIERS.get(tensor.dtype)
    return (tensor.view(carrier) if carrier else tensor).numpy()
