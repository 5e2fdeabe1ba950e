"""Keep the garbage collector out of the imports of torch and transformers."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pause the collector while importing. Those imports make about half a million lasting objects,
    and searching them again and again as they grow is a tenth of the time to the first token."""
    if not gc.isenabled():
        yield
        return
    num_modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # This moves them to the oldest generation unsearched, but would thaw a caller's own.
        if len(sys.modules) > num_modules and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()
