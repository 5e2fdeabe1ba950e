"""Record a run of kernel calls once, and replay it on other rows without Python."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_lora_kernels.cpu import PARALLEL_VALUES, CpuOps
from vllm_lora_kernels.cpu.jit import Kernel, as_array, cached
from vllm_lora_kernels.cpu.threads import find_openmp, run_partitions
from vllm_lora_kernels.memory import allocate

# Scratch memory grows by this many rows, so with the default token budget it is taken only once.
_SCRATCH_ROWS = 512
_ALIGN_VALUES = 64


class Rows:
    """A placeholder for a [T, width] activation. It is no tensor, so torch refuses it."""

    __slots__ = ("shape",)

    def __init__(self, width: int) -> None:
        self.shape = None, width


class _Call(NamedTuple):
    entry: int
    values_per_row: int
    arguments: list[Any]


class Recorder(CpuOps):
    """`CpuOps` that records its launches. Only the arrays in `tables` may vary between steps."""

    def __init__(self, ops: Any, inputs: Sequence[Tensor], tables: list[np.ndarray]) -> None:
        self._num_threads, self._tables = ops._num_threads, tables
        self.inputs = [Rows(tensor.shape[1]) for tensor in inputs]
        self._calls: list[_Call] = []

    def finish(self, output: Any) -> "Program":
        if not isinstance(output, Rows) or output in self.inputs:
            raise TypeError("the result is not that of a kernel")
        given = [*self.inputs, output, *self._tables]
        return Program(self._calls, given, output, self._num_threads)

    def _empty(self, like: Any, width: int) -> Any:
        return Rows(width)

    def _launch(self, kernel: Kernel, values_per_row: int, *arguments: Any) -> None:
        if any(isinstance(a, Tensor) and a.ndim == 2 for a in arguments):  # No constant has rows.
            raise TypeError("an activation is neither an input nor the result of a kernel")
        listed = [as_array(a) if isinstance(a, Tensor) else a for a in arguments]
        typed = [np.empty((1, 1), np.float32) if isinstance(a, Rows) else a for a in listed]
        self._calls.append(_Call(kernel(0, *typed), values_per_row, listed))


class Program:
    """Recorded kernel calls, in the form that `threads` describes, and their scratch memory."""

    def __init__(self, calls: list[_Call], given: list[Any], output: Rows, threads: int) -> None:
        self._launcher, self._output_width = (find_openmp(), threads), output.shape[1]
        self._given = [np.zeros(1 + len(value.shape), np.int64) for value in given]
        words = {id(value): own for value, own in zip(given, self._given, strict=True)}
        self._scratch = _share_scratch(calls, words)
        self._memory = allocate(0)
        self._kept: list[Any] = []  # Whatever the table points to.
        rows = []
        for entry, values_per_row, arguments in calls:
            own = [words[id(a)] if id(a) in words else self._constant(a) for a in arguments]
            pointers = np.array([each.ctypes.data for each in own])
            self._kept.append(pointers)
            rows.append((entry, pointers.ctypes.data, values_per_row))
        self._calls = np.array(rows)

    def run(self, inputs: Sequence[Tensor], tables: list[np.ndarray]) -> Tensor:
        num_rows = len(inputs[0])
        output = torch.empty(num_rows, self._output_width, dtype=torch.float32, device="cpu")
        arrays = [*map(as_array, inputs), output.numpy(), *tables]
        for words, array in zip(self._given, arrays, strict=True):
            assert array.flags.c_contiguous
            words[:] = array.ctypes.data, *array.shape
        self._place_scratch(num_rows)
        _replay(*self._launcher, self._calls, num_rows)
        return output

    def _place_scratch(self, num_rows: int) -> None:
        row_bytes = [4 * _round_up(int(words[2]), _ALIGN_VALUES) for words in self._scratch]
        if num_rows * sum(row_bytes) > len(self._memory):
            self._memory = allocate(_round_up(num_rows, _SCRATCH_ROWS) * sum(row_bytes))
        address = self._memory.data_ptr()
        for words, size in zip(self._scratch, row_bytes, strict=True):
            words[:2] = address, num_rows
            address += num_rows * size

    def _constant(self, value: Any) -> np.ndarray:
        is_array = isinstance(value, np.ndarray)
        words = np.array([value.ctypes.data, *value.shape] if is_array else [value])
        self._kept += value, words
        return words


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _share_scratch(calls: list[_Call], words: dict[int, np.ndarray]) -> list[np.ndarray]:
    """Add scratch memory for each intermediate activation to `words`, and return the places. After
    one's last read, a later one of its width takes its place, which is then still in the cache."""
    last_use = {
        rows: index
        for index, call in enumerate(calls)
        for rows in call.arguments
        if isinstance(rows, Rows) and id(rows) not in words
    }
    places: list[np.ndarray] = []
    free: dict[int, list[np.ndarray]] = defaultdict(list)
    for index, call in enumerate(calls):
        used = dict.fromkeys(a for a in call.arguments if isinstance(a, Rows) and a in last_use)
        for rows in used:
            if id(rows) not in words:
                width = rows.shape[1]
                if not free[width]:
                    places.append(np.array([0, 0, width]))
                    free[width].append(places[-1])
                words[id(rows)] = free[width].pop()
        for rows in used:
            if last_use[rows] == index:
                free[rows.shape[1]].append(words[id(rows)])
    return places


@cached
def _replay(openmp: int, num_threads: int, calls: np.ndarray, num_rows: int) -> None:
    for call in range(len(calls)):
        count = num_threads if num_rows * calls[call, 2] >= PARALLEL_VALUES else 1
        run_partitions(openmp, count, calls[call, 0], calls[call, 1])
