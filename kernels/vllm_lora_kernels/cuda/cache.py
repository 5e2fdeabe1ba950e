"""Triton's cache on disk, made so that a fault in it costs a compile and nothing else."""

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from vllm_lora_kernels.cache_files import write_atomically

logger = logging.getLogger(__name__)


def use_checked_cache() -> None:
    """Make `CheckedCacheManager` the process's cache manager, unless the user has chosen one."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = CheckedCacheManager


class CheckedCacheManager(FileCacheManager):
    """Triton's folders, with a checksum beside each file. A file that fails it counts as absent."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._is_override = override  # People write those files, without checksums.
        with contextlib.suppress(OSError):  # Making the folder, which `put` tries again.
            super().__init__(key, override, dump)

    def get_file(self, filename: str) -> str | None:
        if self._is_override:
            return super().get_file(filename)
        path = Path(self.cache_dir, filename)
        with contextlib.suppress(OSError):
            if Path(f"{path}.sha256").read_bytes() == _checksum(path.read_bytes()):
                return str(path)
        return None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        path = Path(self.cache_dir, filename)
        try:
            write_atomically(path, content)
            write_atomically(Path(f"{path}.sha256"), _checksum(content))
        except OSError:  # Triton reads what it has compiled back from a file.
            path = _temporary_folder() / self.key / filename
            write_atomically(path, content)
        return str(path)

    def get_group(self, filename: str) -> dict[str, str] | None:
        listing = self.get_file(f"{filename}.group")
        names = json.loads(Path(listing).read_bytes()) if listing else []
        group = {name: path for name in names if (path := self.get_file(name))}
        return group if names and len(group) == len(names) else None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps(list(group)), f"{filename}.group")


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


@functools.cache
def _temporary_folder() -> Path:
    """The cache's stand-in until the process ends. The first call logs the error being handled."""
    logger.warning(
        "Compiled kernels cannot be saved, so the next start compiles them again (%s). Set "
        "TRITON_CACHE_DIR to a writable folder with free space.",
        sys.exception(),
    )
    folder = tempfile.mkdtemp(prefix="vllm-lora-triton-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
