"""Folders that take minutes to make, kept on disk under a digest of all that shapes them."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.storage.atomic import atomic_folder, has_files
from vllm_lora.storage.text import read_json_object

_ROOT_VARIABLE = "NEURON_COMPILED_ARTIFACTS"
_MANIFEST = "manifest.json"
_LAYOUT = 1  # Raise it when the same description would lead to other files.


class Cache:
    """The compile cache. An entry appears whole or not at all, so processes may share it."""

    def __init__(self) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm-lora", "neuron")
        self.root = Path(os.path.expanduser(os.environ.get(_ROOT_VARIABLE) or default)).absolute()
        self._digests: dict[Path, str] = {}

    def entry(self, description: Any, build: Callable[[Path], None]) -> Path:
        """The folder for `description`. Unless it is there and whole, `build` fills it anew."""
        text = json.dumps([_LAYOUT, description], sort_keys=True, default=_as_json)
        folder = self.root / hashlib.sha256(text.encode()).hexdigest()[:32]
        if _is_whole(folder):
            return folder
        with atomic_folder(folder, draft := self._new_draft(), lambda: _is_whole(folder)):
            build(draft)
            files = filter(Path.is_file, draft.rglob("*"))
            sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
            (draft / _MANIFEST).write_text(json.dumps(sizes))
        return folder

    def digests(self, paths: Iterable[Path]) -> list[str]:
        """The SHA-256 of each file, by which a copy on another machine finds the same entries."""
        paths = list(paths)
        new = [path for path in paths if path not in self._digests]
        with ThreadPoolExecutor() as pool:
            self._digests.update(zip(new, pool.map(_digest, new), strict=True))
        return [self._digests[path] for path in paths]

    def _new_draft(self) -> Path:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="partial-", dir=self.root))
        except OSError as error:
            raise VLLMValidationError(
                f"Cannot write to the cache of compiled models ({error}). Set {_ROOT_VARIABLE} to "
                "a folder that can be written.",
                parameter=_ROOT_VARIABLE,
            ) from error


def _digest(path: Path) -> str:
    real = path.resolve()
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name  # The Hub's cache names a large file by this very digest.
    with real.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_whole(folder: Path) -> bool:
    try:
        return has_files(folder, read_json_object(folder / _MANIFEST))
    except ValueError:
        return False


def _as_json(value: Any) -> Any:
    """A JSON form for other values, such as the SDK's own config objects among the overrides."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    is_plain_object = hasattr(value, "__dict__") and type(value).__repr__ is object.__repr__
    return [type(value).__name__, vars(value)] if is_plain_object else repr(value)
