"""Fetch an adapter from the Hugging Face Hub."""

import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora import folder
from vllm_lora.lora.folder import SizeLimit
from vllm_lora.lora.peft_config import read_settings

# A revision may hold slashes, as refs/pr/1 does, so it comes last.
_ID = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?P<subfolder>(/\w[^/\\@]*)*)/?"
    r"(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?",
    re.ASCII,
)


def is_hub_id(path: str) -> bool:
    """Whether it reads as org/name[/subfolder][@revision]. A path that exists wins."""
    return bool(_ID.fullmatch(path)) and not os.path.lexists(path)


def download(hub_id: str, config: ModelConfig, limit: SizeLimit) -> Path:
    """Only the adapter's own files, all from one commit. Returns their folder in the cache."""
    try:
        return _Download(hub_id, config, limit).run()
    except (HfHubHTTPError, huggingface_hub.errors.HFValidationError) as error:
        raise LoRAAdapterNotFoundError(
            "it was not found here, and the Hugging Face Hub did not supply it. Check the path, or "
            "the id and revision; a private or gated adapter needs hf_token. The Hub said: "
            + " ".join(str(error).split())
        ) from error


class _Download:
    def __init__(self, hub_id: str, config: ModelConfig, limit: SizeLimit) -> None:
        found = _ID.fullmatch(hub_id)
        assert found is not None
        self._repository, self._revision = found["repository"], found["revision"]
        self._subfolder = found["subfolder"].strip("/")
        self._cache_dir, self._token, self._limit = config.download_dir, config.hf_token, limit

    def run(self) -> Path:
        top = self._subfolder
        config = self._fetch_adapter(top)
        if config is None and (inner := self._only_subfolder()):
            config = self._fetch_adapter(posixpath.join(top, inner))
        if config is None:
            raise self._missing()
        # Each folder from the one that was named down to the adapter's may hold its tokenizer.
        snapshot = next(parent for parent in config.parents if parent.name == self._revision)
        for parent in config.parents[: config.parents.index(snapshot / top) + 1]:
            self._subfolder = "/".join(parent.relative_to(snapshot).parts)
            if self._fetch_tokenizer():
                break
        return snapshot / top

    def _fetch_adapter(self, subfolder: str) -> Path | None:
        """Returns its config, or None if that or the weights are not there."""
        self._subfolder = subfolder
        if (config := self._fetch(folder.CONFIG_FILE)) is None:
            return None
        self._revision = config.parents[len(PurePosixPath(subfolder).parts)].name
        read_settings(config)  # Refuses another method before the large download.
        if not self._first_of(folder.WEIGHTS_FILES):
            return None
        self._first_of(folder.NEW_EMBEDDINGS_FILES)
        return config

    def _fetch_tokenizer(self) -> bool:
        found = [name for name in folder.TOKENIZER_FILES if self._fetch(name)]
        if folder.TEMPLATE_FILE in found:
            for path in self._listing():
                if path.parent.name == folder.MORE_TEMPLATES and len(path.parts) == 2:
                    self._fetch(str(path))
        return bool(found)

    def _first_of(self, names: Iterable[str]) -> Path | None:
        return next(filter(None, map(self._fetch, names)), None)

    def _fetch(self, name: str) -> Path | None:
        """None only if the file is known not to exist: doing without one would change results."""
        where = self._repository, posixpath.join(self._subfolder, name)
        if name != folder.CONFIG_FILE:  # The revision is a commit by now, so the cache is current.
            known = huggingface_hub.try_to_load_from_cache(*where, self._cache_dir, self._revision)
            if known is not None:
                return Path(known) if isinstance(known, str) else None
            if name.endswith(folder.WEIGHTS_SUFFIXES):
                self._limit.check(name, self._size(where))
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    *where, revision=self._revision, cache_dir=self._cache_dir, token=self._token
                )
            )
        except LocalEntryNotFoundError as error:
            if huggingface_hub.constants.HF_HUB_OFFLINE:
                return None
            raise _no_answer(name) from error
        except EntryNotFoundError:
            return None
        except (OSError, ValueError):
            raise
        except Exception as error:  # The HTTP library's own, which varies with the release.
            raise ValueError(f"the download of {name} failed ({error}). Try again") from error

    def _size(self, where: tuple[str, str]) -> int:
        url = huggingface_hub.hf_hub_url(*where, revision=self._revision)
        try:
            return huggingface_hub.get_hf_file_metadata(url, token=self._token).size or 0
        except Exception:  # The download meets the same fault, and reports it.
            return 0

    def _only_subfolder(self) -> str | None:
        configs = (path for path in self._listing() if path.name == folder.CONFIG_FILE)
        return folder.only_subfolder(path.parent for path in configs)

    def _listing(self) -> list[PurePosixPath]:
        """The files under the subfolder, relative to it."""
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            return []
        try:
            listing = huggingface_hub.model_info(
                self._repository, revision=self._revision, token=self._token, timeout=10
            )
        except Exception as error:  # The HTTP library's own, or the Hub's.
            raise _no_answer("the list of its files") from error
        paths = (PurePosixPath(file.rfilename) for file in listing.siblings or [])
        inside = (path for path in paths if path.is_relative_to(self._subfolder))
        return [path.relative_to(self._subfolder) for path in inside]

    def _missing(self) -> LoRAAdapterNotFoundError:
        where = "that Hub repository"
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            where = "the Hub's cache, and HF_HUB_OFFLINE is set"
        return LoRAAdapterNotFoundError(
            f"it is no folder here, and {folder.CONFIG_FILE} with {folder.WEIGHTS_FILES[0]} was "
            f"not found in {where}"
        )


def _no_answer(wanted: str) -> LoRAAdapterNotFoundError:
    return LoRAAdapterNotFoundError(
        f"it was not found here, and the Hugging Face Hub gave no answer for {wanted}. Check the "
        "path, or the id and the network; HF_HUB_OFFLINE=1 uses the cache as it is"
    )
