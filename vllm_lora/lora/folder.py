"""Find an adapter's files on disk, and notice when they change."""

import logging
import os
import time
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

from vllm_lora.checks import listed
from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    MODEL_CONFIG_FILE,
    NEW_EMBEDDINGS_FILES,
    WEIGHTS_FILES,
    WEIGHTS_SUFFIXES,
    tokenizer_files_in,
)
from vllm_lora.storage.text import read_text

logger = logging.getLogger(__name__)

_MOST_LISTED = 12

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
        return _first_of(self.folder, NEW_EMBEDDINGS_FILES)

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


def locate(path: str | Path) -> AdapterFiles:
    """Links are not resolved: in the Hub's cache, only a link's name tells a file's format."""
    given, weights = Path(os.path.expanduser(path)).absolute(), None
    if given.is_dir():
        folder = _adapter_folder(given)
    elif not given.is_file():
        raise LoRAAdapterNotFoundError(
            "the folder was not found. Give the folder that PEFT's save_pretrained wrote, a "
            "Hugging Face Hub id such as org/name, or an address such as s3://bucket/folder"
        )
    elif given.name == CONFIG_FILE or given.suffix in WEIGHTS_SUFFIXES:
        folder, weights = given.parent, None if given.name == CONFIG_FILE else given
    else:
        raise ValueError("that file is neither its config nor its weights. Give its folder")
    weights = weights or _first_of(folder, WEIGHTS_FILES)
    if _first_of(folder, [CONFIG_FILE]) is None:
        raise missing(os.listdir(folder), CONFIG_FILE)
    if weights is None:
        raise missing(os.listdir(folder), WEIGHTS_FILES[0])
    parents = tuple(parent for parent in folder.parents if parent.is_relative_to(given))
    return AdapterFiles(folder, weights, parents)


def only_subfolder(candidates: Iterable[PurePath]) -> str | None:
    """Of the relative paths that hold a config. PEFT saves an adapter that has a name in a
    subfolder, also inside a checkpoint."""
    found = list(candidates)
    direct = [path for path in found if len(path.parts) == 1]
    nested = [path for path in found if len(path.parts) == 2 and path.match("checkpoint-*/*")]
    return _only_one(map(str, direct or nested))


def _only_one(candidates: Iterable[str]) -> str | None:
    found = sorted(candidates, key=lambda name: (len(name), name))
    if len(found) > 1:
        raise ValueError(
            f"it holds {len(found)} adapters: {listed(found, _MOST_LISTED)}. Give the path of one"
        )
    return found[0] if found else None


def _adapter_folder(folder: Path) -> Path:
    # A config alone does not count: some trainers write one before they start.
    if _first_of(folder, WEIGHTS_FILES):
        return folder
    if (folder / "snapshots").is_dir():
        return _adapter_folder(_snapshot(folder))
    inner = *folder.glob("*"), *folder.glob("checkpoint-*/*")
    name = only_subfolder(p.relative_to(folder) for p in inner if os.path.isfile(p / CONFIG_FILE))
    if name:
        logger.info("The adapter in %r is %r.", str(folder), name)
    return folder / (name or "")


def _snapshot(cache_root: Path) -> Path:
    """The commit that a repository's folder in the Hub's cache stands for."""
    commits = {path.name for path in (cache_root / "snapshots").iterdir() if path.is_dir()}
    ref = cache_root / "refs" / "main"
    if ref.is_file():
        commits &= {read_text(ref).strip()}
    if name := _only_one(f"snapshots/{commit}" for commit in commits):
        return cache_root / name
    raise LoRAAdapterNotFoundError("the cache's snapshot was not found. Download the adapter again")


def _first_of(folder: Path, names: Iterable[str]) -> Path | None:
    for path in (folder / name for name in names):
        if path.is_file():
            return path
        if path.is_symlink():
            raise LoRAAdapterNotFoundError(
                f"{path.name} is a link whose target was not found. Copy or mount that too; in the "
                "Hub's cache it is under blobs/"
            )
    return None


def missing(names: Iterable[str], name: str) -> LoRAAdapterNotFoundError:
    """For a folder that holds `names`, and lacks `name`."""
    held = sorted(names)
    advice = "Give the folder that PEFT's save_pretrained wrote"
    if MODEL_CONFIG_FILE in held and any(n.startswith(("model", "pytorch_model")) for n in held):
        advice = "That is a full or merged model: pass it as the model, with no adapter"
    contents = listed(held, _MOST_LISTED) or "nothing"
    return LoRAAdapterNotFoundError(f"{name} was not found; the folder holds {contents}. {advice}")
