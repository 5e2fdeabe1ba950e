"""Fetch an adapter from the Hugging Face Hub."""

import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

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
        config = self._fetch(folder.CONFIG_FILE)
        if config is None and (inner := self._only_subfolder()):
            self._subfolder = inner
            config = self._fetch(folder.CONFIG_FILE)
        if config is None:
            raise self._missing(folder.CONFIG_FILE)
        self._revision = config.parents[len(Path(self._subfolder).parts)].name
        read_settings(config)  # Refuses another method before the large download.
        if not self._first_of(folder.WEIGHTS_FILES):
            raise self._missing(folder.WEIGHTS_FILES[0])
        self._first_of(folder.NEW_EMBEDDINGS_FILES)
        for name in folder.TOKENIZER_FILES:
            self._fetch(name)
        return config.parent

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
            raise LoRAAdapterNotFoundError(
                f"it was not found here, and the Hugging Face Hub gave no answer for {name}. Check "
                "the path, or the id and the network; HF_HUB_OFFLINE=1 uses the cache as it is"
            ) from error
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
        try:
            listing = huggingface_hub.model_info(
                self._repository, revision=self._revision, token=self._token, timeout=10
            )
        except Exception:  # Offline, say. The missing config is then what gets reported.
            return None
        names = (posixpath.split(file.rfilename) for file in listing.siblings or [])
        return folder.only_candidate(
            parent
            for parent, name in names
            if name == folder.CONFIG_FILE and parent.startswith(posixpath.join(self._subfolder, ""))
        )

    def _missing(self, name: str) -> LoRAAdapterNotFoundError:
        is_offline = huggingface_hub.constants.HF_HUB_OFFLINE
        where = (
            "the Hub's cache, and HF_HUB_OFFLINE is set" if is_offline else "that Hub repository"
        )
        return LoRAAdapterNotFoundError(
            f"it is no folder here, and {name} was not found in {where}"
        )
