"""Fetch an adapter from the Hugging Face Hub."""

import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import constants

from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import LoRAAdapterNotFoundError, SourceUnavailableError
from vllm_lora.lora.peft_format.files import SizeLimit
from vllm_lora.lora.peft_format.peft_config import read_settings
from vllm_lora.lora.sources.local import only_subfolder
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    MODEL_CONFIG_FILE,
    NEW_EMBEDDINGS_FILES,
    TOKENIZER_FILES,
    WEIGHTS_FILES,
)
from vllm_lora.storage.hub import HubRepository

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
    found = _ID.fullmatch(hub_id)
    assert found is not None
    repository = HubRepository(found["repository"], found["revision"], config)
    top = subfolder = found["subfolder"].strip("/")
    if not _fetch_adapter(repository, top, limit):
        inner = _only_subfolder(repository, top)
        subfolder = posixpath.join(top, inner or "")
        if not (inner and _fetch_adapter(repository, subfolder, limit)):
            raise _missing()
    # Each folder from the adapter's up to the one that was named may hold its tokenizer.
    while not repository.fetch_tokenizer(subfolder, TOKENIZER_FILES) and subfolder != top:
        subfolder = posixpath.dirname(subfolder)
    assert repository.snapshot is not None
    return repository.snapshot / top


def _fetch_adapter(repository: HubRepository, subfolder: str, limit: SizeLimit) -> bool:
    """Returns whether its config and its weights are there."""

    def first_of(names: Iterable[str]) -> bool:
        for name in names:
            path = posixpath.join(subfolder, name)
            limit.check(name, repository.size_to_fetch(path) or 0)
            if repository.find(path):
                return True
        return False

    if (config := repository.find(posixpath.join(subfolder, CONFIG_FILE))) is None:
        return False
    read_settings(config)  # Refuses another method before the large download.
    if not first_of(WEIGHTS_FILES):
        return False
    first_of(NEW_EMBEDDINGS_FILES)
    if posixpath.join(subfolder, MODEL_CONFIG_FILE) in (repository.listing() or ()):
        with suppress(SourceUnavailableError, FileNotFoundError):  # It only serves a warning.
            first_of([MODEL_CONFIG_FILE])
    return True


def _only_subfolder(repository: HubRepository, top: str) -> str | None:
    paths = map(PurePosixPath, repository.require_listing())
    configs = (path for path in paths if path.name == CONFIG_FILE and path.is_relative_to(top))
    return only_subfolder(path.parent.relative_to(top) for path in configs)


def _missing() -> LoRAAdapterNotFoundError:
    where = "that Hub repository"
    if constants.HF_HUB_OFFLINE:
        where = "the Hub's cache, and HF_HUB_OFFLINE is set"
    return LoRAAdapterNotFoundError(
        f"it is no folder here, and {CONFIG_FILE} with {WEIGHTS_FILES[0]} was not found in {where}"
    )
