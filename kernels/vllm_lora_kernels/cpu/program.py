"""Record a run of kernel calls once, and replay it on other rows without Python."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_lora_kernels.cpu import CpuOps, rowwise
from vllm_lora_kernels.cpu.jit import Kernel, as_array, cached
from vllm_lora_kernels.cpu.threads import CALL_WORDS, find_openmp, run_calls
from vllm_lora_kernels.memory import allocate

# Scratch memory grows by this many rows, so with the default token budget it is taken only once.
_SCRATCH_ROWS = 512
_ALIGN_VALUES = 64


class Placeholder:
    """Stands for a value that differs between steps. It is no tensor, so code that uses it as one
    or asks what it is would do something else in a real step. Either spoils the recording."""

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` reads this if the type does not match.
        self.recorder.is_spoiled = True
        return type(self)

    def __getattr__(self, name: str) -> Any:
        self.recorder.is_spoiled = True
        raise AttributeError(f"a placeholder has no {name}")


class Rows(Placeholder):
    """Stands for a [T, width] activation. It can be added to another, and scaled by a number."""

    def __init__(self, recorder: "Recorder", width: int) -> None:
        super().__init__(recorder)
        self.shape = None, width

    def add_(self, other: "Rows", *, alpha: float = 1) -> "Rows":
        return self.recorder.combine(self, self, 1, other, alpha)

    def mul_(self, factor: float) -> "Rows":
        return self.recorder.combine(self, self, factor, self, 0)

    def __add__(self, other: "Rows") -> "Rows":
        return self.recorder.combine(None, self, 1, other, 1)

    def __mul__(self, factor: float) -> "Rows":
        return self.recorder.combine(None, self, factor, self, 0)

    __iadd__, __imul__, __rmul__ = add_, mul_, __mul__


class _Launch(NamedTuple):
    entry: int
    is_rowwise: bool
    arguments: list[Any]


class _PythonCall(NamedTuple):
    function: Callable[..., Any]
    has_result: bool
    arguments: list[Any]  # The last is for the result, if there is one.
    is_rowwise: bool = False


class Recorder(CpuOps):
    """`CpuOps` that records its launches. Only the arrays in `tables` may vary between steps."""

    def __init__(self, inputs: Sequence[Tensor], tables: list[np.ndarray]) -> None:
        self._tables, self.is_spoiled = tables, False
        self.inputs = [Rows(self, tensor.shape[1]) for tensor in inputs]
        self._calls: list[_Launch | _PythonCall] = []

    def finish(self, output: Any, others: list[Any]) -> "Program":
        """`others` are the arguments of Python calls that each run replaces, apart from rows."""
        if self.is_spoiled:
            raise TypeError("it uses or inspects an activation as a tensor")
        if not isinstance(output, Rows) or output in self.inputs:
            raise TypeError("the result is not that of a kernel")
        return Program(self._calls, [*self.inputs, output, *self._tables], output, others)

    def defer(self, function: Callable[..., Any], arguments: Sequence[Any], width: int) -> Any:
        """Have each run call `function` in Python. It returns `width` columns, or nothing for 0."""
        result = [Rows(self, width)] if width else []
        self._calls.append(_PythonCall(function, bool(width), [*arguments, *result]))
        return result[0] if result else None

    def combine(self, out: Rows | None, x: Rows, a: float, y: Rows, b: float) -> Rows:
        if not (isinstance(y, Rows) and y.shape == x.shape and {type(a), type(b)} <= {int, float}):
            raise TypeError("only equal shapes can be added, and only numbers can scale them")
        out = out or Rows(self, x.shape[1])
        self._launch(rowwise.combine, out, x, float(a), y, float(b), is_rowwise=True)
        return out

    def _empty(self, like: Any, width: int) -> Any:
        return Rows(self, width)

    def _launch(self, kernel: Kernel, *arguments: Any, is_rowwise: bool = False) -> None:
        is_tensor = [issubclass(type(argument), Tensor) for argument in arguments]
        if any(own and a.ndim == 2 for a, own in zip(arguments, is_tensor, strict=True)):
            raise TypeError("an activation is neither an input nor the result of a kernel")
        listed = [as_array(a) if own else a for a, own in zip(arguments, is_tensor, strict=True)]
        typed = [np.empty((1, 1), np.float32) if isinstance(a, Rows) else a for a in listed]
        self._calls.append(_Launch(kernel(0, *typed), is_rowwise, listed))


class Scratch:
    """The memory for intermediate activations, which programs take in turn."""

    def __init__(self) -> None:
        self._memory = allocate(0)

    def take(self, num_rows: int, row_bytes: int) -> Tensor:
        if num_rows * row_bytes > len(self._memory):
            self._memory = allocate(_round_up(num_rows, _SCRATCH_ROWS) * row_bytes)
        return self._memory


class Program:
    """Recorded calls. Launches are in the form that `threads` describes,
    and each stretch of them between Python calls is one native call."""

    def __init__(
        self, calls: list[_Launch | _PythonCall], given: list[Any], output: Rows, others: list[Any]
    ) -> None:
        self._openmp, self._output_width = find_openmp(), output.shape[1]
        self._given = [np.zeros(1 + len(value.shape), np.int64) for value in given]
        words = {id(value): own for value, own in zip(given, self._given, strict=True)}
        self._scratch = _share_scratch(calls, words)
        self._words, self._others = words, others
        self._kept: list[Any] = [calls, given]  # Whatever the stages point to.
        stages: list[Any] = []
        for before, call in pairwise([calls[0], *calls]):
            if isinstance(call, _PythonCall):
                stages.append(call)
                continue
            own = [words[id(a)] if id(a) in words else self._constant(a) for a in call.arguments]
            pointers = np.array([each.ctypes.data for each in own])
            self._kept.append(pointers)
            if not (stages and isinstance(stages[-1], list)):
                stages.append([])
            # From one row-wise kernel to the next, a thread keeps its rows, and need not wait.
            waits = bool(stages[-1]) and not (call.is_rowwise and before.is_rowwise)
            stages[-1].append([call.entry, pointers.ctypes.data, waits, *[0] * (CALL_WORDS - 3)])
        self._stages = [np.array(stage) if isinstance(stage, list) else stage for stage in stages]

    def run(
        self,
        num_rows: int,
        inputs: Sequence[Tensor],
        tables: list[np.ndarray],
        others: list[Any],
        num_threads: int,
        scratch: Scratch,
    ) -> Tensor:
        output = torch.empty(num_rows, self._output_width, dtype=torch.float32, device="cpu")
        tensors = [*inputs, output]
        for words, array in zip(self._given, [*map(as_array, tensors), *tables], strict=True):
            assert array.flags.c_contiguous
            words[:] = array.ctypes.data, *array.shape
        memory = self._place_scratch(num_rows, scratch)
        values = dict(zip(map(id, self._others), others, strict=True))
        values |= zip(map(id, self._given), tensors, strict=False)
        for stage in self._stages:
            if isinstance(stage, _PythonCall):
                self._call(stage, values, memory)
            else:
                _replay(self._openmp, num_threads, stage)
        return output

    def _call(self, call: _PythonCall, values: dict[int, Any], memory: Tensor) -> None:
        def value_of(argument: Any) -> Any:
            if not isinstance(argument, Rows):
                return values.get(id(argument), argument)
            if id(words := self._words[id(argument)]) not in values:
                address, rows, width = words.tolist()
                start = address - memory.data_ptr()
                own = memory[start : start + 4 * rows * width]
                values[id(words)] = own.view(torch.float32).view(rows, width)
            return values[id(words)]

        arguments = list(map(value_of, call.arguments))
        if call.has_result:
            arguments.pop().copy_(call.function(*arguments))
        else:
            call.function(*arguments)

    def _place_scratch(self, num_rows: int, scratch: Scratch) -> Tensor:
        row_bytes = [4 * _round_up(int(words[2]), _ALIGN_VALUES) for words in self._scratch]
        memory = scratch.take(num_rows, sum(row_bytes))
        address = memory.data_ptr()
        for words, size in zip(self._scratch, row_bytes, strict=True):
            words[:2] = address, num_rows
            address += num_rows * size
        return memory

    def _constant(self, value: Any) -> np.ndarray:
        is_array = isinstance(value, np.ndarray)
        words = np.array([value.ctypes.data, *value.shape] if is_array else [value])
        self._kept += value, words
        return words


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _share_scratch(calls: list[Any], words: dict[int, np.ndarray]) -> list[np.ndarray]:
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
def _replay(openmp: int, num_threads: int, calls: np.ndarray) -> None:
    run_calls(openmp, num_threads, calls.ctypes.data, len(calls))
