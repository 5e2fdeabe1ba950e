"""The processor's peak float32 rate: multiply-adds on registers alone, on every core."""

import time
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from vllm_lora_kernels.cpu.jit import kernel
from vllm_lora_kernels.cpu.primitives import pointer
from vllm_lora_kernels.cpu.target import TARGET
from vllm_lora_kernels.cpu.threads import Partition
from vllm_lora_kernels.cpu.vectors import Emitter

_CHAINS = TARGET.registers * 3 // 4  # More than the latency of every port together.
_WIDTH = _CHAINS * TARGET.lanes
_REPEATS = 2_000_000


def peak_flops(num_threads: int) -> float:
    sums, timings = np.zeros((num_threads, _WIDTH + TARGET.lanes), np.float32), []
    for _ in range(20):
        start = time.perf_counter()
        _multiply_on_each_thread(num_threads, sums, _REPEATS)
        timings.append(time.perf_counter() - start)
    return 2 * num_threads * _WIDTH * _REPEATS / min(timings)


@kernel
def _multiply_on_each_thread(part: Partition, sums: np.ndarray, repeats: int) -> None:
    _multiply(pointer(sums, part[0] * sums.shape[1]), repeats)


@intrinsic
def _multiply(_: Any, sums: Any, repeats: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit, lanes = Emitter(builder), TARGET.lanes
        *places, last = (emit.at(arguments[0], i * lanes) for i in range(_CHAINS + 1))
        factor = emit.load(last, lanes)
        totals = [emit.accumulator(emit.load(place, lanes)) for place in places]
        with emit.loop(0, arguments[1]):
            for total in totals:
                emit.multiply_add(total, factor, factor)
        for place, total in zip(places, totals, strict=True):
            emit.store(place, emit.value(total))

    return types.void(sums, types.int64), generate
