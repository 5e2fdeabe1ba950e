"""Fetch an adapter from `s3://` or another fsspec store, as `folder` would find it in a copy."""

import posixpath
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora.peft_format.files import SizeLimit
from vllm_lora.lora.peft_format.peft_config import read_settings
from vllm_lora.lora.sources import local
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    MODEL_CONFIG_FILE,
    NEW_EMBEDDINGS_FILES,
    TOKENIZER_FILES,
    WEIGHTS_FILES,
    WEIGHTS_SUFFIXES,
)
from vllm_lora.storage.remote import (
    Choice,
    Listing,
    RemoteFile,
    RemoteStore,
    download_folder,
    named_templates,
)

_MAX_SEARCHED = 128  # Subfolders. Each costs a request.


def download(url: str, config: ModelConfig, limit: SizeLimit) -> Path:
    """Only the adapter's own files, side by side under their usual names. Returns their folder."""

    def choose(store: RemoteStore) -> Choice:
        files = _Search(store).run()
        for name, file in files.items():
            limit.check(name, file.size)
        return files

    def check(path: Path) -> None:
        if path.name == CONFIG_FILE:
            read_settings(path)  # Refuses another method before the large download.

    return download_folder(url, config.download_dir, choose, check)


class _Search:
    """Folders are named relative to `_top`."""

    def __init__(self, store: RemoteStore) -> None:
        self._store, self._top = store, store.root
        self._listings: dict[PurePosixPath, Listing] = {}

    def run(self) -> dict[str, RemoteFile]:
        """The config comes first."""
        where, named = PurePosixPath(), None
        if any(self._list(where)):
            where = self._adapter_folder()
        else:
            named = self._step_up_from_file()
        listing = self._list(where)
        held, names = listing.files, [*listing.files, *listing.folders]
        weights = {named: held[named]} if named else _first_of(held, WEIGHTS_FILES)
        if CONFIG_FILE not in held or not weights:
            raise local.missing(names, WEIGHTS_FILES[0] if CONFIG_FILE in held else CONFIG_FILE)
        [(name, file)] = weights.items()
        return {
            CONFIG_FILE: held[CONFIG_FILE],
            WEIGHTS_FILES[0 if name.endswith(".safetensors") else 1]: file,
            **_first_of(held, NEW_EMBEDDINGS_FILES),
            **_first_of(held, [MODEL_CONFIG_FILE]),
            **next(filter(None, map(self._tokenizer_files, (where, *where.parents))), {}),
        }

    def _step_up_from_file(self) -> str | None:
        """For an address that is no folder. Returns its name if it is a weights file."""
        self._top, name = posixpath.split(self._top)
        self._listings.clear()
        is_own = self._top and (name == CONFIG_FILE or name.endswith(WEIGHTS_SUFFIXES))
        if not (is_own and name in self._list(PurePosixPath()).files):
            raise LoRAAdapterNotFoundError(
                "the folder was not found in that store. Check the bucket and the path, which must "
                "be those of the folder that PEFT's save_pretrained wrote"
            )
        return None if name == CONFIG_FILE else name

    def _adapter_folder(self) -> PurePosixPath:
        top = PurePosixPath()
        if _first_of(self._list(top).files, WEIGHTS_FILES):
            return top
        if "snapshots" in self._list(top).folders:
            raise ValueError("it is a copy of the Hub's cache. Give the address of one snapshot")
        direct = self._subfolders(top)
        checkpoints = (path for path in direct if path.match("checkpoint-*"))
        nested = (inner for path in checkpoints for inner in self._subfolders(path))
        name = self._only_adapter(direct) or self._only_adapter(list(nested))
        return PurePosixPath(name or "")

    def _only_adapter(self, paths: list[PurePosixPath]) -> str | None:
        if len(paths) > _MAX_SEARCHED:
            raise ValueError(
                f"it holds {len(paths)} folders, too many to search. Give the path of one adapter"
            )
        return local.only_subfolder(p for p in paths if CONFIG_FILE in self._list(p).files)

    def _tokenizer_files(self, where: PurePosixPath) -> dict[str, RemoteFile]:
        listing = self._list(where)
        files = {n: listing.files[n] for n in TOKENIZER_FILES if n in listing.files}
        return files | named_templates(self._store, self._path(where), listing)

    def _subfolders(self, where: PurePosixPath) -> list[PurePosixPath]:
        return [where / name for name in self._list(where).folders]

    def _list(self, where: PurePosixPath) -> Listing:
        if where not in self._listings:
            self._listings[where] = self._store.list(self._path(where))
        return self._listings[where]

    def _path(self, where: PurePosixPath) -> str:
        return posixpath.join(self._top, *where.parts)


def _first_of(held: dict[str, RemoteFile], names: Iterable[str]) -> dict[str, RemoteFile]:
    return next(({name: held[name]} for name in names if name in held), {})
