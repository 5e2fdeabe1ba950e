"""A key's allowance a minute: of requests, tokens or CPU time."""

import threading
import time
from collections.abc import Callable


class Rate:
    """A token bucket that holds a minute's allowance, and refills evenly. Any thread may use it.

    Tokens are counted as they are generated, so it can go into debt, which later requests wait out.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit: int | None = None
        self._clock, self._lock = clock, threading.Lock()
        self._used, self._counted_at = 0.0, clock()

    def set_limit(self, limit: int | None) -> None:
        """Change the allowance. What has been used stays used."""
        with self._lock:
            self._refill()
            self.limit = limit

    def seconds_until(self, amount: int) -> float:
        """How long until so much is left."""
        with self._lock:
            self._refill()
            return max(self._used + amount - self.limit, 0) * 60 / self.limit if self.limit else 0

    def use(self, amount: float) -> None:
        if self.limit:
            with self._lock:
                self._refill()
                self._used += amount

    def _refill(self) -> None:
        before, self._counted_at = self._counted_at, self._clock()
        refill = (self._counted_at - before) * self.limit / 60 if self.limit else self._used
        self._used = max(self._used - refill, 0)
