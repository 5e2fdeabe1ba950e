"""How many threads a step should use. It waits for its slowest, so each needs a core to itself."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from vllm_lora.host.cgroups import cgroup_folders, read

_WINDOW_SECONDS = 0.2  # The system counts a core's time in hundredths of a second.
_PROBE_SECONDS = 10.0
_NOISE_CORES = 0.15


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer under a cgroup's CPU quota."""
    counts = [len(_affinity())]
    for folder, is_v1 in cgroup_folders("cpu", root):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        words = " ".join(read(folder / name) for name in names).split()
        if len(words) == 2 and all(map(str.isdecimal, words)):  # No quota is "max", or -1.
            counts.append(math.floor(int(words[0]) / int(words[1]) + 0.5))
    return max(min(counts), 1)


def others_seconds() -> float:
    """A running total of the time that other processes have had on this one's cores."""
    cores = _affinity()
    times = (core for number, core in enumerate(psutil.cpu_times(percpu=True)) if number in cores)
    return sum(core.user + core.nice + core.system for core in times) - time.process_time()


class ThreadCount:
    """Gives up the cores that other processes are using, and takes them back once they are free."""

    def __init__(
        self,
        max_threads: int,
        clock: Callable[[], float] = time.monotonic,
        others: Callable[[], float] = others_seconds,
    ) -> None:
        self._max, self._clock, self._others = max_threads, clock, others
        self._count, self._num_cores = max_threads, len(_affinity())
        self._read_at = self._full_at = clock()
        self._total = others()

    def now(self) -> int:
        if self._max == 1 or (now := self._clock()) < self._read_at + _WINDOW_SECONDS:
            return self._count
        total = self._others()
        free = self._num_cores - (total - self._total) / (now - self._read_at)
        self._read_at, self._total = now, total
        # Sharing a core stalls all n threads, and giving it up loses one of them.
        count = math.floor(free + max(1 / self._max, _NOISE_CORES))
        # Others may only have taken what we left, as they do with a lower priority.
        if count >= self._max or now > self._full_at + _PROBE_SECONDS:
            count, self._full_at = self._max, now
        self._count = max(count, 1)
        return self._count


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
