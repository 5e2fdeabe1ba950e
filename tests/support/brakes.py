"""Hold work that runs on another thread, so that a test needs no luck with timing."""

import threading
import time

from tests.support.internals import worker_of

SECONDS = 60  # Only a test that fails waits this long.


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return result


class Brake:
    """While entered, each call of `owner.name` for which `applies` waits for a permit."""

    def __init__(self, owner, name, applies=lambda *_: True):
        self._owner, self._name, self._applies = owner, name, applies
        self._permits, self._is_on = threading.Semaphore(0), True
        self.num_reached = 0

    def __enter__(self):
        self._original = getattr(self._owner, self._name)
        setattr(self._owner, self._name, lambda *given, **named: self._call(*given, **named))
        return self

    def __exit__(self, *_):
        setattr(self._owner, self._name, self._original)
        self._is_on = False
        self._permits.release(1000)

    def wait(self, count=1):
        wait_until(lambda: self.num_reached >= count)

    def allow(self, count=1):
        """Let this many calls through, and wait for the one after them."""
        self.wait()
        target = self.num_reached + count
        self._permits.release(count)
        self.wait(target)

    def _call(self, *arguments, **options):
        if self._is_on and self._applies(*arguments):
            self.num_reached += 1
            assert self._permits.acquire(timeout=SECONDS)
        return self._original(*arguments, **options)


def held_steps(engine, on_step=lambda _: None):
    return Brake(worker_of(engine), "execute", lambda step: on_step(step) or True)
