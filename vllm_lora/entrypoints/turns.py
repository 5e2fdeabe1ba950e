"""A thread pool at which callers take turns, so that no tenant holds all of it."""

import asyncio
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakValueDictionary


class Turns:
    """Runs slow work on threads of its own. Use it from one event loop."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(num_threads, name)
        self._gates: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def run[T](
        self, shares: Mapping[Hashable, int], work: Callable[..., T], *arguments: Any
    ) -> T:
        """Run work once each key of `shares` has fewer jobs in the pool than its value. A caller
        that is cancelled leaves no job behind, but one that has begun keeps its turn to the end."""
        loop = asyncio.get_running_loop()
        with ExitStack() as taken:
            for key, share in shares.items():
                gate = self._gates.setdefault(key, asyncio.Semaphore(share))
                await gate.acquire()
                taken.callback(gate.release)
            future = self._pool.submit(work, *arguments)
            held = taken.pop_all()

        def release(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(held.close)

        future.add_done_callback(release)
        return await asyncio.wrap_future(future)
