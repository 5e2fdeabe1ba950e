"""The files of one adapter on disk, and whether they have changed."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    NEW_EMBEDDINGS_FILES,
    tokenizer_files_in,
)

Fingerprint = tuple[tuple[str, int, int, int, int], ...]


class SizeLimit(NamedTuple):
    """The most that one of an adapter's files may hold, and the argument that would raise it."""

    num_bytes: int
    setting: str

    def check(self, file_name: str, num_bytes: int) -> None:
        if num_bytes > self.num_bytes:
            raise ValueError(
                f"{file_name} holds {num_bytes} bytes, and the memory for adapters allows files of "
                f"{self.num_bytes}. Raise {self.setting}"
            )


class AdapterFiles(NamedTuple):
    folder: Path
    weights: Path
    parents: tuple[Path, ...] = ()  # Those that were searched to find it, nearest first.

    @property
    def config(self) -> Path:
        return self.folder / CONFIG_FILE

    def new_embeddings(self) -> Path | None:
        return first_of(self.folder, NEW_EMBEDDINGS_FILES)

    def tokenizer_files(self) -> dict[str, Path]:
        """By name. An adapter that has a name is saved in a subfolder, below its tokenizer."""
        return next(filter(None, map(tokenizer_files_in, (self.folder, *self.parents))), {})

    def fingerprint(self) -> Fingerprint:
        """Changes whenever a file that matters is rewritten, replaced, added or removed."""
        paths = self.config, self.weights, self.new_embeddings(), *self.tokenizer_files().values()
        stats = ((path.name, path.stat()) for path in filter(None, paths))
        return tuple((n, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats)

    def require_unchanged(self, fingerprint: Fingerprint) -> None:
        if self.fingerprint() != fingerprint:
            raise ValueError("its files changed while they were read. Try again once it is saved")


def is_settled(files: Fingerprint) -> bool:
    """Whether the file clock has ticked since the last write, so that another would show."""
    changed_ns = max(entry[-1] for entry in files)
    counts_whole_seconds = changed_ns % 10**9 == 0
    return abs(time.time_ns() - changed_ns) > (2e9 if counts_whole_seconds else 2e7)


def first_of(folder: Path, names: Iterable[str]) -> Path | None:
    for path in (folder / name for name in names):
        if path.is_file():
            return path
        if path.is_symlink():
            raise LoRAAdapterNotFoundError(
                f"{path.name} is a link whose target was not found. Copy or mount that too; in the "
                "Hub's cache it is under blobs/"
            )
    return None
