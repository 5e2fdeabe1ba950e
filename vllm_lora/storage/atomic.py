"""Folders of a cache, which appear whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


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
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Or a power cut could keep the name, not the data.
        if folder.is_dir() and not is_whole():
            shutil.rmtree(folder, ignore_errors=True)
        try:
            draft.rename(folder)
        except OSError:
            if not is_whole():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def has_files(folder: Path, sizes: Mapping[str, int]) -> bool:
    """Whether the folder has each file at its size. People and cleaners delete large files."""
    try:
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError:
        return False
