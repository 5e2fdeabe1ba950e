"""Numba's cache on disk, made so that a fault in it costs a compile and nothing else."""

import functools
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.runtime import rtsys

from vllm_lora_kernels.cache_files import write_atomically

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def enable_caching(dispatcher: Any) -> None:
    """Turn on Numba's `cache=True`, with checksummed files in the folder that Numba would use."""
    try:
        dispatcher._cache = _FunctionCache(dispatcher.py_func)
    except (RuntimeError, OSError):  # None of Numba's folders is writable.
        _warn_once()


class _FunctionCache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = numba.__version__, self._impl.locator.get_source_stamp()
        self._cache_file = _Entries(Path(self.cache_path), self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba's own method first imports all that a compile needs: a fifth of a second.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception as error:  # Unpickling can raise anything. The save replaces the file.
            logger.debug("Compiling %s: %r", self._impl.filename_base, error)
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:
            _warn_once()


class _Entries:
    """A function's cached code: for each signature, one file that starts with its checksum.

    Numba's own store writes an index before the numbered file that it names. A failed write, or
    two processes at once, can then leave it naming the code for other argument types.
    """

    def __init__(self, folder: Path, name: str, stamp: Any) -> None:
        self._folder, self._name, self._stamp = folder, name, stamp

    def load(self, key: Any) -> Any:
        path = self._path(key)
        content = path.read_bytes()
        checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        # Damaged machine code can unpickle well, and then crash or compute something else.
        if checksum != _checksum(path, data):
            raise ValueError(f"{path} is damaged")
        return pickle.loads(data)

    def save(self, key: Any, compiled: Any) -> None:
        path, data = self._path(key), serialize.dumps(compiled)
        write_atomically(path, _checksum(path, data) + data)

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((self._stamp, key)).encode()).hexdigest()
        return self._folder / f"{self._name}.{digest[:32]}.nbc"


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


@functools.cache
def _warn_once() -> None:
    """Log the error being handled, which every other kernel is about to meet too."""
    logger.warning(
        "Compiled kernels cannot be saved, so the next start compiles them again (%s). Set "
        "NUMBA_CACHE_DIR to a writable folder with free space.",
        sys.exception(),
    )
