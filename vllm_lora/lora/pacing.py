"""Spread a load over many steps, so that it holds up none of them for long.

A step on a CPU uses every core, and waits for whichever thread a load has displaced. A low priority
would not help: the step would then wait for the load to give up Python's lock.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_WORK_SECONDS, _REST_SECONDS = 0.0007, 0.007
_PATIENCE_SECONDS = 1.0  # A load that has taken this long goes on at full speed.
_QUEUED_SECONDS = 0.02  # One that begins so soon after another's work has been waiting for it.

_pace: ContextVar[Callable[[Iterable[Any]], Iterator[Any]]] = ContextVar("pace", default=iter)


def paced[T](items: Iterable[T]) -> Iterator[T]:
    """Iterate over one of a load's long loops. Inside `Pacer.pacing`, it may rest between items."""
    return _pace.get()(items)


class Pacer:
    """Makes loads rest, but only while somebody is reading tokens as they come."""

    def __init__(self) -> None:
        self._is_quiet = threading.Event()
        self._is_quiet.set()
        self._turn = threading.Lock()  # Loads rest in turn, so together they take the share of one.
        self._deadline = self._worked_at = -math.inf

    def set_streaming(self, is_streaming: bool) -> None:
        if is_streaming:
            self._is_quiet.clear()
        else:
            self._is_quiet.set()

    @contextmanager
    def pacing(self) -> Iterator[None]:
        """Pace the load that runs in this block. A queue of loads has the patience of one."""
        if (now := time.monotonic()) > self._worked_at + _QUEUED_SECONDS:
            self._deadline = now + _PATIENCE_SECONDS
        deadline, rested_at = self._deadline, time.thread_time()

        def pace(items: Iterable[Any]) -> Iterator[Any]:
            nonlocal rested_at
            for item in items:
                self._worked_at = time.monotonic()
                is_due = not self._is_quiet.is_set() and self._worked_at < deadline
                if is_due and time.thread_time() - rested_at >= _WORK_SECONDS:
                    with self._turn:
                        self._is_quiet.wait(_REST_SECONDS)
                    rested_at = time.thread_time()
                yield item

        token = _pace.set(pace)
        try:
            yield
        finally:
            _pace.reset(token)
