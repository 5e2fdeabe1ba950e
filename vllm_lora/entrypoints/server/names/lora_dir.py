"""The adapters of `--lora-dir` as they are on disk: each subfolder, under its name."""

import logging
import os
import re
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora.peft_format.files import AdapterFiles, Fingerprint
from vllm_lora.lora.sources.local import locate
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    MORE_TEMPLATES,
    TOKENIZER_FILES,
    WEIGHTS_FILES,
)

logger = logging.getLogger(__name__)

_MAX_DEPTH = 4  # Parts of a name.
_CHECKPOINT = "checkpoint-"
# An adapter's files with anything around their names; a checkpoint's other large files, which may
# be copied before its tokenizer; and what uploaders call an unfinished file.
_UNFINISHED = r"\.(part|partial|filepart|tmp|temp|incomplete|crdownload|uploading)$|^\.tmp"
_UPLOAD = re.compile(
    "|".join(map(re.escape, (CONFIG_FILE, *TOKENIZER_FILES)))
    + rf"|\.(safetensors|bin|pt|pth|distcp)\b|{_UNFINISHED}"
)
_UNFINISHED_UPLOAD = re.compile(rf"{_UNFINISHED}|^\.[^_].*\.\w{{6}}$")  # The last is rsync's.


class Look(NamedTuple):
    """What a name's folder held at one moment: an adapter's files, or the reason for none."""

    folder: Path
    files: AdapterFiles | None = None
    fingerprint: Fingerprint = ()
    fault: Exception | None = None

    @property
    def is_incomplete(self) -> bool:
        return isinstance(self.fault, LoRAAdapterNotFoundError | FileNotFoundError)


class Activity(NamedTuple):
    """The writes in and around an adapter's files."""

    marks: frozenset[tuple[str, int, int, int]]  # They differ after any write.
    idle_seconds: float  # By the timestamps, so below zero if those are in the future.
    is_unfinished: bool  # Whether a file has the name of an upload that is under way.


class LoraDir:
    """A folder of adapters. Every call looks at the disk, so they may come, change and go."""

    def __init__(self, root: str, copies: Path = Path(os.devnull)) -> None:
        """`copies` is the server's own folder of adapters, which may lie in the root."""
        self.root, self._copies = Path(root), Path(os.path.realpath(copies))

    def look(self, name: str) -> Look | None:
        """What a name's folder holds, or None if it has none. Nothing outside the root is read."""
        parts = name.split("/")
        if len(parts) > _MAX_DEPTH or not all(map(_is_visible, parts)):
            return None
        folder = self.root / name
        above = folder.parents[: len(parts) - 1]
        if not (os.path.isdir(folder) and self._are_inside(name, folder, *above)):
            return None
        if above and len({os.path.realpath(p) for p in (self.root, folder, *above)}) <= len(parts):
            return None  # A link leads back up.
        try:
            has_weights = any(os.path.lexists(folder / file) for file in WEIGHTS_FILES)
            others = [] if has_weights else _other_adapters(folder)
            if any(map(_is_visible, others)):
                return None
            if others:
                raise LoRAAdapterNotFoundError("a hidden folder in it has yet to be renamed")
            files = locate(folder)
            if not files.folder.is_relative_to(folder / "snapshots"):
                if files.folder != folder and files.folder.parent != folder:
                    return None  # `run/checkpoint-5/sql` has that name.
                # PEFT saves a named adapter below its tokenizer, also inside a checkpoint.
                nearest = above[: 2 if above and above[0].name.startswith(_CHECKPOINT) else 1]
                files = files._replace(parents=files.parents or tuple(map(str, nearest)))
            read = [files.config, files.weights, files.new_embeddings()]
            if not self._are_inside(name, *filter(None, read), *files.tokenizer_files().values()):
                return None
            return Look(folder, files, files.fingerprint())
        except (ValueError, OSError) as error:
            return Look(folder, fault=error.with_traceback(None))

    def list(self, served: Container[str] = ()) -> dict[str, Path]:
        """The names that hold an adapter, and those of `served` whose folders are being filled."""
        try:
            return dict(self._list_below("", served, has_adapter=False))
        except OSError as error:
            logger.warning("--lora-dir cannot be listed: %s", error)
            return {}

    def look_at_all(self, names: Iterable[str]) -> dict[str, Look | None]:
        return {name: self.look(name) for name in names} if self.is_mounted() else {}

    def is_mounted(self) -> bool:
        """Whether the root holds anything. An empty one says nothing about its folders."""
        with suppress(OSError), os.scandir(self.root) as entries:
            return any(entries)
        return False

    def _list_below(
        self, prefix: str, served: Container[str], has_adapter: bool
    ) -> Iterator[tuple[str, Path]]:
        with os.scandir(self.root / prefix) as entries:
            parts = sorted(entry.name for entry in entries if os.path.isdir(entry))
        for part in filter(_is_visible, parts):
            name = prefix + part
            if has_adapter and part.startswith((_CHECKPOINT, "snapshots")):
                continue
            look = self.look(name)
            if look and (name in served or not look.is_incomplete):
                yield name, look.folder
            if name.count("/") + 1 < _MAX_DEPTH and (look or self._is_plain_folder(name)):
                with suppress(OSError):
                    yield from self._list_below(f"{name}/", served, bool(look and look.files))

    def _is_plain_folder(self, name: str) -> bool:
        """Whether a folder lies inside the root, and is not a link back to one above it."""
        path = self.root / name
        real, parent = Path(os.path.realpath(path)), Path(os.path.realpath(path.parent))
        return real.is_relative_to(os.path.realpath(self.root)) and not parent.is_relative_to(real)

    def _are_inside(self, name: str, *paths: Path) -> bool:
        try:
            root, *targets = (
                Path(os.path.realpath(path, strict=True)) for path in (self.root, *paths)
            )
        except OSError:  # A link went while it was being followed.
            return False
        if targets[0].is_relative_to(self._copies):
            return False
        if all(target.is_relative_to(root) for target in targets):
            return True
        logger.warning("Adapter %r is not served: a link in it leads out of --lora-dir.", name)
        return False


def activity_of(files: AdapterFiles, lost_files: bool) -> Activity:
    """Look at an adapter's files and at uploads beside them, but not at a trainer's logs. A deleted
    file shows only in its folder's time, which counts for a shared parent only if `lost_files`."""
    own = [files.folder, files.folder / MORE_TEMPLATES]
    parents = [Path(parent) for parent in files.parents]
    paths = {files.weights, *files.tokenizer_files().values()}
    for folder in *own, *parents:
        with suppress(OSError):
            paths |= {folder / name for name in os.listdir(folder) if _UPLOAD.search(name)}
    folders = own + parents if lost_files else own
    marks = set()
    for path in paths.union(folders):
        with suppress(OSError):
            stat = path.stat()
            # A folder that was filled and then renamed has a new ctime, and is ready.
            changed_ns = stat.st_mtime_ns if path in folders else stat.st_ctime_ns
            if path in folders and changed_ns > stat.st_ctime_ns:  # Set by a copy that keeps times.
                changed_ns = stat.st_ctime_ns
            marks.add((str(path), stat.st_size, stat.st_mtime_ns, changed_ns))
    now_ns = time.time_ns()
    idle_seconds = (now_ns - max((mark[-1] for mark in marks), default=now_ns)) / 1e9
    is_unfinished = any(_UNFINISHED_UPLOAD.search(path.name) for path in paths)
    return Activity(frozenset(marks), idle_seconds, is_unfinished)


def _is_visible(part: str) -> bool:
    # A name that starts with a dot is hidden, so that a folder can be filled and then renamed.
    return bool(part) and not part.startswith(".") and part.isprintable() and "\\" not in part


def _other_adapters(folder: Path) -> list[str]:
    """The subfolders with an adapter, as in `team/acme`, other than a trainer's checkpoints."""
    others = (name for name in os.listdir(folder) if not name.startswith(_CHECKPOINT))
    return [name for name in others if os.path.lexists(folder / name / CONFIG_FILE)]
