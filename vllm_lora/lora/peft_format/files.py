"""The files of one adapter on disk, and whether they have changed."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from vllm_lora.storage.file_names import CONFIG_FILE, NEW_EMBEDDINGS_FILES
from vllm_lora.storage.tree import LocalTree

Fingerprint = tuple[tuple[str, int, int, int, int], ...]


class SizeLimit(NamedTuple):
    """The size limit for each of an adapter's files, and the argument that would raise it."""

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
    parents: tuple[str, ...] = ()  # Those that were searched to find it, nearest first.

    @property
    def config(self) -> Path:
        return self.folder / CONFIG_FILE

    def new_embeddings(self) -> Path | None:
        name = LocalTree().first_of(str(self.folder), NEW_EMBEDDINGS_FILES)
        return self.folder / name if name else None

    def tokenizer_files(self) -> dict[str, Path]:
        """The tokenizer's files, by name. A named adapter is saved in a subfolder below them."""
        paths = LocalTree().tokenizer_files(str(self.folder), *self.parents)
        return {name: Path(path) for name, path in paths.items()}

    def fingerprint(self) -> Fingerprint:
        """A value that changes whenever one of the files is rewritten, added or removed."""
        tokenizer = LocalTree().tokenizer_files(str(self.folder), *self.parents)
        paths = self.config, self.weights, self.new_embeddings(), *tokenizer.values()
        stats = ((os.path.basename(path), os.stat(path)) for path in paths if path)
        return tuple((n, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats)

    def require_unchanged(self, fingerprint: Fingerprint) -> None:
        if self.fingerprint() != fingerprint:
            raise ValueError("its files changed while they were read. Try again once it is saved")


class Source(NamedTuple):
    """The files that an adapter was read from, and how they looked before that read."""

    files: AdapterFiles
    fingerprint: Fingerprint
    was_settled: bool


def is_settled(files: Fingerprint) -> bool:
    """Whether the files' timestamps are old enough that another write would change them."""
    changed_ns = max(entry[-1] for entry in files)
    counts_whole_seconds = changed_ns % 10**9 == 0
    return abs(time.time_ns() - changed_ns) > (2e9 if counts_whole_seconds else 2e7)
