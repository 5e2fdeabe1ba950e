"""Files and folders that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_SUFFIX = ".draft"


@contextmanager
def atomic_folder(folder: Path, draft: Path, is_whole: Callable[[], bool]) -> Iterator[None]:
    """Make `draft` an empty folder, and rename it to `folder` once the block has filled it.

    No other process may use `draft`. If one has made a whole `folder` meanwhile, that is kept.
    """
    shutil.rmtree(draft, ignore_errors=True)  # What a killed process left.
    draft.mkdir()
    try:
        yield
        for path in filter(Path.is_file, draft.rglob("*")):
            sync(path)  # Or a power cut could keep the name, not the data.
        if folder.is_dir() and not is_whole():
            shutil.rmtree(folder, ignore_errors=True)
        try:
            draft.rename(folder)
        except OSError:
            if not is_whole():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def replace_durably(path: Path, content: bytes | None) -> None:
    """Write a small file, or with None delete it, so that a power cut cannot undo it.

    A crash leaves the old content or the new, and an `OSError` the old. One writer at a time.
    """
    try:
        old = path.read_bytes()
    except FileNotFoundError:
        old = None
    except OSError:  # Unreadable it stays, should it have to be put back.
        old = b""
    _replace(path, content)
    try:
        sync(path.parent)
    except OSError:
        with suppress(OSError):
            _replace(path, old)
        raise


def sync(path: Path) -> None:
    """Wait until a file's data, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _replace(path: Path, content: bytes | None) -> None:
    if content is None:
        return path.unlink(missing_ok=True)
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def has_files(folder: Path, sizes: Mapping[str, int]) -> bool:
    """Whether the folder has each file at its size. People and cleaners delete large files."""
    try:
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError:
        return False
