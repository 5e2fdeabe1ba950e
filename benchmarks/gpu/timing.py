"""Time device work with the host's launch cost left out."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_lora_kernels.cuda.gpu import Gpu

REPLAYS = 20
BANDWIDTH_BYTES = 2**31  # Far past any cache.


def median_seconds(gpu: Gpu, contenders: list[Callable[[], Tensor]], rounds: int) -> list[float]:
    """Time each contender as a CUDA graph, in interleaved rounds after one warm-up."""
    replays = [gpu.capture(contender) for contender in contenders]
    timings: list[list[float]] = [[] for _ in replays]
    for _ in range(rounds + 1):
        for replay, seconds in zip(replays, timings, strict=True):
            gpu.wait()
            start = time.perf_counter()
            for _ in range(REPLAYS):
                replay()
            gpu.wait()
            seconds.append((time.perf_counter() - start) / REPLAYS)
    return [statistics.median(seconds[1:]) for seconds in timings]


def memory_bandwidth(gpu: Gpu, rounds: int) -> float:
    """Measure bytes a second: the better of a read, and of a copy counted both ways."""
    source = torch.rand(BANDWIDTH_BYTES // 4, device=gpu.device)
    target = torch.empty_like(source)
    read, copy = median_seconds(gpu, [source.sum, lambda: target.copy_(source)], rounds)
    return max(source.nbytes / read, 2 * source.nbytes / copy)
