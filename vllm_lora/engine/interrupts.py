"""Keep Ctrl-C from landing in the middle of the engine's bookkeeping."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Deliver a Ctrl-C when the block ends. A second one does not wait."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if not callable(handler):
        yield
        return
    is_pending = False

    def defer(number: int, frame: FrameType | None) -> None:
        nonlocal is_pending
        is_pending = not is_pending
        if not is_pending:
            handler(number, frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_pending:
            handler(signal.SIGINT, None)
