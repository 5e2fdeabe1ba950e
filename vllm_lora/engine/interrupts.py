"""Keep Ctrl-C from landing in the middle of the engine's bookkeeping."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass
class Deferral:
    is_pending: bool = False
    is_breakable: bool = False  # While set, a second Ctrl-C does not wait.


@contextmanager
def deferred_interrupt() -> Iterator[Deferral]:
    """Deliver a Ctrl-C when the block ends."""
    deferral = Deferral()
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if not callable(handler):
        yield deferral
        return

    def defer(number: int, frame: FrameType | None) -> None:
        if deferral.is_pending and deferral.is_breakable:
            deferral.is_pending = deferral.is_breakable = False
            handler(number, frame)
        else:
            deferral.is_pending = True

    signal.signal(signal.SIGINT, defer)
    try:
        yield deferral
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferral.is_pending:
            handler(signal.SIGINT, None)
