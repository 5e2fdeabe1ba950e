"""Shorten the imports of torch and transformers, which take most of the time to a first token."""

import gc
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

_ACTIVATIONS = "transformers.activations"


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


def import_config_validators() -> None:
    """Import the validators that Llama's config needs, but not yet their table of activations. That
    brings in transformers' modelling code, torch's distributed tensors and SymPy: half a second."""
    if _ACTIVATIONS in sys.modules or threading.active_count() > 1:  # Another might import it now.
        return
    sys.modules[_ACTIVATIONS] = SimpleNamespace(ACT2FN=_Activations())  # type: ignore[assignment]
    try:
        with suppress(ImportError):  # In other releases, the config imports what it needs.
            import_module("transformers.utils.type_validators")
    finally:
        del sys.modules[_ACTIVATIONS]


class _Activations(Mapping[str, Any]):
    """transformers' `ACT2FN`, imported when it is first read."""

    def __getitem__(self, name: str) -> Any:
        return import_module(_ACTIVATIONS).ACT2FN[name]

    def __iter__(self) -> Iterator[str]:
        return iter(import_module(_ACTIVATIONS).ACT2FN)

    def __len__(self) -> int:
        return len(import_module(_ACTIVATIONS).ACT2FN)
