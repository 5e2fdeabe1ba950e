"""The server's own copies of adapters' files, each under the hash of its content."""

import hashlib
import os
import shutil
import threading
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from vllm_lora.lora.pacing import paced
from vllm_lora.lora.peft_format.files import AdapterFiles, Fingerprint
from vllm_lora.storage.atomic import DRAFT_SUFFIX, sync
from vllm_lora.storage.file_names import CONFIG_FILE, MODEL_CONFIG_FILE, WEIGHTS_FILES
from vllm_lora.storage.text import MAX_TEXT_BYTES

_CHUNK_BYTES = 2**19


class NoRoomError(OSError):
    """A copy would take the others past their bound, by `excess` bytes."""

    def __init__(self, num_bytes: int, num_used: int, max_bytes: int) -> None:
        super().__init__(f"it takes {num_bytes} bytes, and {num_used} of {max_bytes} are in use")
        self.num_bytes, self.excess = num_bytes, num_used + num_bytes - max_bytes


class FilesChangedError(ValueError):
    def __init__(self) -> None:
        super().__init__("its files changed while they were read. Try again once it is saved")


class Copies:
    """A bounded folder of copies. One that is held is never deleted, and `tidy` deletes the rest.

    Any thread may call it. Only `hold` and `release` never wait for the disk.
    """

    def __init__(self, folder: Path, max_bytes: int | None, is_durable: bool) -> None:
        self.folder, self._is_durable = folder, is_durable
        self.sizes = {path.name: _size_of(path) for path in folder.glob("*")}  # By hash.
        self._num_bytes = sum(self.sizes.values())
        if max_bytes is None:
            max_bytes = (shutil.disk_usage(folder).free + self._num_bytes) // 2
        self.max_bytes = max_bytes
        self._holds: Counter[str] = Counter()
        self._unheld = set(self.sizes)
        self._lock = threading.RLock()  # The garbage collector may release on any thread.
        self._deleting = threading.Lock()
        self._writing: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def hold(self, key: str) -> None:
        with self._lock:
            self._holds[key] += 1
            self._unheld.discard(key)

    def release(self, key: str) -> bool:
        """End a hold, and return whether it was the last."""
        with self._lock:
            self._holds[key] -= 1
            if is_last := not self._holds[key]:
                del self._holds[key]
                self._unheld.add(key)
            return is_last

    def add(self, files: AdapterFiles, fingerprint: Fingerprint) -> str:
        """Copy the files as they were at `fingerprint`, and return their hash, which is then held.

        Raises `FilesChangedError`, or `OSError` if the copy cannot be written.
        """
        try:
            paths = _paths(files)
            key, num_bytes = _hash(paths), sum(path.stat().st_size for path in paths.values())
            files.require_unchanged(fingerprint)
        except (OSError, ValueError) as error:
            raise FilesChangedError from error
        self.hold(key)
        try:
            with self._deleting, self._lock:  # Its deletion may have begun before the hold.
                writing = self._writing.setdefault(key, threading.Lock())
            with writing:
                if not self._is_intact(key):
                    self._reserve(key, num_bytes)
                    self._write(key, paths)
                if self._is_durable:
                    sync(self.folder)
        except BaseException:
            self.release(key)
            raise
        return key

    def verified(self, key: str) -> AdapterFiles | None:
        """A held copy's files, or None if they are missing or do not have their hash."""
        files = self.files(key, WEIGHTS_FILES[not (self.folder / key / WEIGHTS_FILES[0]).exists()])
        with suppress(FileNotFoundError, NotADirectoryError):
            return files if hash_of(files) == key else None
        return None

    def files(self, key: str, weights_file: str) -> AdapterFiles:
        return AdapterFiles(self.folder / key, self.folder / key / _usual_name(weights_file))

    def tidy(self) -> None:
        """Delete the copies that nothing holds."""
        while True:
            with self._deleting:
                with self._lock:
                    if not self._unheld:
                        return
                    key = self._unheld.pop()
                    self._num_bytes -= self.sizes.pop(key, 0)
                shutil.rmtree(self.folder / key, ignore_errors=True)

    def _is_intact(self, key: str) -> bool:
        with suppress(OSError):
            return self.verified(key) is not None
        return False

    def _reserve(self, key: str, num_bytes: int) -> None:
        if self._num_bytes + num_bytes > self.max_bytes:
            self.tidy()
        with self._lock:
            num_used = self._num_bytes - self.sizes.get(key, 0)
            if num_used + num_bytes > self.max_bytes:
                raise NoRoomError(num_bytes, num_used, self.max_bytes)
            self.sizes[key], self._num_bytes = num_bytes, num_used + num_bytes

    def _write(self, key: str, paths: Mapping[str, Path]) -> None:
        draft = self.folder / (uuid.uuid4().hex + DRAFT_SUFFIX)
        try:
            draft.mkdir()
            try:
                if _hash(paths, copy_to=draft) != key:
                    raise FilesChangedError
            except FileNotFoundError as error:
                raise FilesChangedError from error
            for path in (*draft.rglob("*"), draft) if self._is_durable else ():
                sync(path)
            shutil.rmtree(self.folder / key, ignore_errors=True)  # A damaged one.
            draft.rename(self.folder / key)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def hash_of(files: AdapterFiles) -> str:
    """The hash under which these files would be copied. It is part of stored format 1."""
    return _hash(_paths(files))


def _paths(files: AdapterFiles) -> dict[str, Path]:
    """All of an adapter's files, by their names in a copy."""
    paths = {CONFIG_FILE: files.config, _usual_name(files.weights.name): files.weights}
    if added := files.new_embeddings():
        paths[added.name] = added
    optional = files.folder / MODEL_CONFIG_FILE  # No check reads it, so it may be anything.
    is_readable = optional.is_file() and os.access(optional, os.R_OK)
    if is_readable and optional.stat().st_size <= MAX_TEXT_BYTES:
        paths[MODEL_CONFIG_FILE] = optional
    return paths | files.tokenizer_files()


def _usual_name(weights_file: str) -> str:
    return WEIGHTS_FILES[not weights_file.endswith(".safetensors")]


def _hash(paths: Mapping[str, Path], copy_to: Path | None = None) -> str:
    whole = hashlib.sha256()
    for name in sorted(paths):
        own = hashlib.sha256()
        with ExitStack() as opened:
            source, copy = opened.enter_context(paths[name].open("rb")), None
            if copy_to:
                (copy_to / name).parent.mkdir(exist_ok=True)
                copy = opened.enter_context((copy_to / name).open("wb"))
            for chunk in paced(iter(partial(source.read, _CHUNK_BYTES), b"")):
                own.update(chunk)
                if copy:
                    copy.write(chunk)
        whole.update(os.fsencode(f"{own.hexdigest()}  {name}\n"))  # A line of sha256sum's.
    return whole.hexdigest()


def _size_of(folder: Path) -> int:
    walk = os.walk(folder)
    return sum(os.lstat(f"{top}/{name}").st_size for top, _, names in walk for name in names)
