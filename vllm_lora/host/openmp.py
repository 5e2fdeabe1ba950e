"""Keep one OpenMP team in the process: that of the thread which runs steps.

GNU OpenMP keeps a team for every thread that has ever run a parallel torch operation. Once their
members outnumber the cores, all teams sleep between kernels instead of spinning, and decoding on a
CPU is half as fast. Other OpenMP libraries are left alone: there, ending a team ends every team.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_PAUSE_SOFT = 1


def release_team() -> None:
    """End the calling thread's team. Its next parallel operation starts a new one."""
    if (gomp := _gnu_openmp()) is not None:
        gomp.omp_pause_resource_all(_PAUSE_SOFT)


def beside_steps[T](work: Callable[..., T], *arguments: Any) -> T:
    """Call `work` on a helper thread, which takes one core from the steps and keeps no team."""
    import torch

    torch.get_num_threads()  # A thread's first call into torch would undo the next setting.
    if (gomp := _gnu_openmp()) is not None:
        gomp.omp_set_num_threads(1)  # Unlike torch's, this concerns the calling thread only.
    try:
        return work(*arguments)
    finally:
        release_team()  # BLAS has a thread count of its own.


@contextmanager
def at_most(num_threads: int) -> Iterator[None]:
    """Hold torch's operations on the calling thread to so many threads."""
    import torch

    before = torch.get_num_threads()
    if before <= num_threads or (gomp := _gnu_openmp()) is None:
        yield
        return
    gomp.omp_set_num_threads(num_threads)
    try:
        yield
    finally:
        gomp.omp_set_num_threads(before)


@functools.cache
def _gnu_openmp() -> ctypes.CDLL | None:
    import torch

    try:
        library = ctypes.CDLL(torch._C.__file__)
    except OSError:
        return None
    is_gnu = hasattr(library, "GOMP_parallel") and not hasattr(library, "__kmpc_fork_call")
    if not (is_gnu and hasattr(library, "omp_pause_resource_all")):
        return None
    os.register_at_fork(before=release_team)  # A child would wait for the team's lost threads.
    return library
