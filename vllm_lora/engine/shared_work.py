"""Slow work that many coroutines may want at once."""

import asyncio
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_Caller = tuple[Callable[[], Any], "Future[Any]"]


class SharedWork:
    """The work for a key takes one thread at a time. Callers who come before a run begins share it,
    so no result is older than its call, and a run whose callers have all left is skipped."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(num_threads, name)
        self._lock = threading.RLock()  # The garbage collector may `close` it on any thread.
        self._waiting: dict[Hashable, list[_Caller]] = {}
        self._running: dict[Hashable, list[_Caller]] = {}
        self._refusal: Callable[[], Exception] | None = None

    async def run(self, key: Hashable, work: Callable[[], T]) -> T:
        """From any event loop. Of the callers who share a run, one's `work` is called."""
        own: Future[T] = Future()
        with self._lock:
            if self._refusal:
                raise self._refusal()
            if key not in self._waiting and key not in self._running:
                self._pool.submit(self._take_turn, key)
            self._waiting.setdefault(key, []).append((work, own))
        return await asyncio.wrap_future(own)

    def close(self, refusal: Callable[[], Exception]) -> None:
        """Callers get this error at once, now and later."""
        with self._lock:
            self._refusal = refusal
            for callers in *self._waiting.values(), *self._running.values():
                _answer(callers, None, refusal())
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _take_turn(self, key: Hashable) -> None:
        with self._lock:
            callers = [caller for caller in self._waiting.pop(key) if not caller[1].done()]
            self._running[key] = callers
        try:
            if callers:
                _answer(callers, callers[0][0](), None)
        except BaseException as error:
            _answer(callers, None, error)
        with self._lock:
            del self._running[key]
            if key in self._waiting and not self._refusal:
                self._pool.submit(self._take_turn, key)


def _answer(callers: list[_Caller], result: Any, error: BaseException | None) -> None:
    for _, future in callers:
        with suppress(InvalidStateError):  # It has left, or was refused.
            future.set_result(result) if error is None else future.set_exception(error)
