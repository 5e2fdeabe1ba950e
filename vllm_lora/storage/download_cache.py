"""The node's cache of adapters from remote stores: one copy of each content, on bounded disk.

    copies/<content digest>-<bytes>/    Whole, and never changed. Its mtime is its last use.
    partial/<version digest>-<bytes>/   A download, which is renamed into copies/.
    index/<version digest>              A link from a version of an address to its copy.

Each folder has a lock file, which the system releases when a process dies. Readers share a copy's,
and a download has its own alone. The top one is held to add or remove a folder, never to download.
"""

import fcntl
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LOCK = ".lock"
_DEFAULT_BYTES = 100 * 2**30
_MAX_ENTRIES = 2**16  # Of copies, and of links: tiny ones take more disk than their bytes.
_IF_UNUSED = fcntl.LOCK_EX | fcntl.LOCK_NB


def cache_root(download_dir: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm-lora")
    return Path(os.path.expanduser(download_dir or default)).absolute() / "remote"


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class DownloadCache:
    """An LRU cache of folders, shared by threads and processes. One in use is never evicted, so
    the bound yields to those, and nobody waits for room."""

    def __init__(self, download_dir: str | None, max_bytes: int | None) -> None:
        self._root, self._max_bytes = cache_root(download_dir) / "adapters", max_bytes
        self._copies, self._partial = self._root / "copies", self._root / "partial"
        self._index = self._root / "index"

    def owns(self, folder: Path) -> bool:
        return folder.parent == self._copies

    @contextmanager
    def holding(self, copy: Path) -> Iterator[bool]:
        """Keep a copy from eviction, and mark it as used. Gives whether it is there and whole."""
        with _locked(copy, fcntl.LOCK_SH) as lock:
            if is_whole := lock is not None and _is_whole(copy):
                _mark_used(copy)
            yield is_whole

    @contextmanager
    def fetching(
        self, version: str | None, num_bytes: int, fill: Callable[[Path], object]
    ) -> Iterator[Path]:
        """Hold the copy of a version. If there is none, `fill` writes its files into a folder.

        A `version` names the same bytes for ever; with None, they are always fetched.
        """
        link = self._index / short_digest(version or uuid.uuid4().hex)
        draft = self._partial / f"{link.name}-{num_bytes}"
        with ExitStack() as stack:
            while not (copy := self._hold_linked(link, stack)):
                if (lock := self._claim(draft, link, stack)) is not None:
                    fill(draft)
                    copy = self._copies / f"{_seal(draft)}-{num_bytes}"
                    self._publish(draft, lock, copy, link if version else None, stack)
                    break
                with _locked(draft, fcntl.LOCK_SH):  # Wait for the caller that downloads it.
                    pass
            yield copy

    def _hold_linked(self, link: Path, stack: ExitStack) -> Path | None:
        with ExitStack() as attempt:
            if (copy := self._linked(link)) and attempt.enter_context(self.holding(copy)):
                stack.push(attempt.pop_all())
                return copy
        return None

    def _linked(self, link: Path) -> Path | None:
        try:
            return self._copies / os.path.basename(os.readlink(link))
        except OSError:
            return None

    def _claim(self, draft: Path, link: Path, stack: ExitStack) -> int | None:
        """Make room for a download, and return its lock. None if another caller came first."""
        for folder in self._copies, self._partial, self._index:
            folder.mkdir(parents=True, exist_ok=True)
        with _locked(self._root):
            self._remove_abandoned()
            if draft.exists() or ((copy := self._linked(link)) and _is_whole(copy)):
                return None
            limit, advice = self._limit()
            if _size(draft.name) > limit:
                raise ValueError(
                    f"its files hold {_size(draft.name)} bytes, and downloaded adapters may take "
                    f"{limit} in all. {advice}"
                )
            draft.mkdir()
            stack.callback(self._tidy)  # Last, when this caller holds nothing.
            lock = stack.enter_context(_locked(draft))
            self._shrink(limit)
            return lock

    def _publish(
        self, draft: Path, lock: int, copy: Path, link: Path | None, stack: ExitStack
    ) -> None:
        with _locked(self._root):
            if _is_whole(copy):
                stack.enter_context(self.holding(copy))
                self._remove(draft)
            else:
                self._remove(copy)  # What a cleaner left of it.
                draft.rename(copy)
                _mark_used(copy)
            if link:
                with suppress(OSError):  # A file system without links only costs downloads.
                    link.unlink(missing_ok=True)
                    link.symlink_to(f"../{self._copies.name}/{copy.name}")
            fcntl.flock(lock, fcntl.LOCK_SH)  # Those who wait may now read it too.

    def _tidy(self) -> None:
        with suppress(OSError), _locked(self._root):  # The caller's work is done, and stands.
            self._remove_abandoned()
            self._shrink(self._limit()[0])

    def _limit(self) -> tuple[int, str]:
        """The bound on all folders, and how to raise it."""
        room = shutil.disk_usage(self._root).free + sum(map(_size, os.listdir(self._copies)))
        limit = self._max_bytes or min(_DEFAULT_BYTES, room // 2)
        if limit > room:
            return room, "Free some disk, or set download_dir; max_download_bytes allows more"
        return limit, "Raise max_download_bytes"

    def _shrink(self, limit: int) -> None:
        names = set(os.listdir(self._copies))
        num_bytes, num_before = sum(map(_size, [*names, *os.listdir(self._partial)])), len(names)

        def is_over() -> bool:
            return num_bytes > limit or len(names) > _MAX_ENTRIES

        for name in _oldest_first(self._copies) if is_over() else ():
            if self._remove_if_unused(self._copies / name):
                names.discard(name)
                num_bytes -= _size(name)
                if not is_over():
                    break
        if len(names) < num_before or len(os.listdir(self._index)) > _MAX_ENTRIES:
            links = [self._index / name for name in _oldest_first(self._index)]
            kept = set([link for link in links if link.exists()][-_MAX_ENTRIES:])
            for link in set(links) - kept:
                link.unlink(missing_ok=True)

    def _remove_abandoned(self) -> None:
        for draft in list(self._partial.iterdir()):
            self._remove_if_unused(draft)

    def _remove_if_unused(self, folder: Path) -> bool:
        with _locked(folder, _IF_UNUSED) as lock:
            if lock is not None:
                self._remove(folder)
            return lock is not None

    def _remove(self, folder: Path) -> None:
        """Rename first, so that no reader finds a part, and a kill leaves an abandoned draft."""
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(self._partial / f"{uuid.uuid4().hex}-0"), True)


@contextmanager
def _locked(folder: Path, mode: int = fcntl.LOCK_EX) -> Iterator[int | None]:
    """Lock a folder. Gives None if it is gone, or with `_IF_UNUSED` if it is in use."""
    access = os.O_RDONLY if mode == fcntl.LOCK_SH else os.O_RDWR  # As NFS demands.
    while True:
        with ExitStack() as stack:
            try:
                lock = os.open(folder / _LOCK, access | os.O_CREAT, 0o666)
                stack.callback(os.close, lock)
                fcntl.flock(lock, mode)
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A forked child has it open too.
                if not os.path.samestat(os.fstat(lock), os.stat(folder / _LOCK)):
                    continue  # The folder was replaced during the wait.
            except (FileNotFoundError, NotADirectoryError, BlockingIOError):
                break
            yield lock
            return
    yield None


def _size(name: str) -> int:
    size = name.rpartition("-")[2]
    return int(size) if size.isdecimal() else 0


def _files(folder: Path) -> list[str]:
    walk = os.walk(folder)
    return [f"{parent}/{name}" for parent, _, names in walk for name in names if name != _LOCK]


def _is_whole(copy: Path) -> bool:
    """Whether a copy still has all its bytes. People and cleaners delete large files."""
    try:
        return copy.is_dir() and sum(map(os.path.getsize, _files(copy))) == _size(copy.name)
    except FileNotFoundError:
        return False


def _mark_used(copy: Path) -> None:
    """Touch the folder. Its files' times belong to their fingerprint, and must not change."""
    with suppress(OSError):  # It may be another user's, or read-only.
        os.utime(copy, ns=(time.time_ns(),) * 2)


def _oldest_first(folder: Path) -> list[str]:
    return sorted(os.listdir(folder), key=lambda name: os.lstat(f"{folder}/{name}").st_mtime_ns)


def _seal(draft: Path) -> str:
    """Flush a download to the disk, and return a digest of its files' names and bytes."""
    digests = []
    for path in sorted(_files(draft)):
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())  # Or a power cut could keep the name, not the data.
        digests.append((os.path.relpath(path, draft), digest))
    return short_digest(repr(digests))
