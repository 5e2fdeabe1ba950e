"""Download the adapters that are not on this machine: Hub ids, and addresses such as `s3://`."""

import os
import posixpath
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from huggingface_hub import constants

from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import LoRAAdapterNotFoundError, SourceUnavailableError
from vllm_lora.lora.peft_format.files import SizeLimit
from vllm_lora.lora.peft_format.peft_config import read_settings
from vllm_lora.lora.sources.search import find_adapter
from vllm_lora.storage.download_cache import DownloadCache
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    MODEL_CONFIG_FILE,
    WEIGHTS_FILES,
    WEIGHTS_SUFFIXES,
)
from vllm_lora.storage.hub import HubRepository
from vllm_lora.storage.remote import Download, RemoteStore, is_remote

# org/name[/subfolder][@revision]. A revision may hold slashes, as refs/pr/1 does, so it comes last.
_HUB_ID = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?P<subfolder>(/\w[^/\\@]*)*)/?"
    r"(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?",
    re.ASCII,
)
_MAX_SEARCHED = 128  # Subfolders in a store. Each costs a request.


def is_downloaded(path: str) -> bool:
    """Whether a path is a remote address or a Hub id. A local path that exists wins over an id."""
    return is_remote(path) or (bool(_HUB_ID.fullmatch(path)) and not os.path.lexists(path))


def download(path: str, config: ModelConfig, limit: SizeLimit) -> AbstractContextManager[Path]:
    """Fetch the latest version of an adapter's own files. Their folder stays while in the block.

    Another method than LoRA, or a file over the limit, is refused before the large download.
    """
    if hub_id := _HUB_ID.fullmatch(path):
        repository = HubRepository(hub_id["repository"], hub_id["revision"], config)
        return nullcontext(_from_hub(repository, hub_id["subfolder"].strip("/"), limit))
    files = Download(
        path,
        choose=lambda store: _choose_in_store(store, limit),
        check=lambda file: file.name == CONFIG_FILE and read_settings(file),
    )
    cache = DownloadCache(config.download_dir, config.max_download_bytes)
    return cache.fetching(files.version, sum(files.sizes.values()), files.write_to)


def _from_hub(repository: HubRepository, top: str, limit: SizeLimit) -> Path:
    try:
        # The first file fixes the commit, so the search that counts comes after one.
        if not repository.find(posixpath.join(top, CONFIG_FILE)):
            repository.find(posixpath.join(find_adapter(repository, top).folder, CONFIG_FILE))
        paths = find_adapter(repository, top).paths(repository)
    except LoRAAdapterNotFoundError as error:
        where = "the Hub's cache (HF_HUB_OFFLINE is set)" if constants.HF_HUB_OFFLINE else "the Hub"
        raise LoRAAdapterNotFoundError(f"it is no folder here. In {where}, {error}") from error
    if not (repository.find(paths[CONFIG_FILE]) and repository.snapshot):
        raise LoRAAdapterNotFoundError(f"the Hub lists its {CONFIG_FILE}, but did not supply it")
    read_settings(repository.snapshot / paths[CONFIG_FILE])
    for name, path in paths.items():
        limit.check(name, repository.size_to_fetch(path))
    if optional := paths.pop(MODEL_CONFIG_FILE, None):
        with suppress(SourceUnavailableError, FileNotFoundError):  # It only serves a warning.
            repository.find(optional)
    repository.fetch(paths.values())
    return repository.snapshot / top


def _choose_in_store(store: RemoteStore, limit: SizeLimit) -> dict[str, str]:
    top, file_name = store.root, None
    if not any(store.ls(top)):  # No folder, so perhaps a file.
        top, file_name = posixpath.split(top)
        is_own = top and (file_name == CONFIG_FILE or file_name.endswith(WEIGHTS_SUFFIXES))
        if not (is_own and store.holds(store.root)):
            raise LoRAAdapterNotFoundError(
                "the folder was not found in that store. Check the bucket and the path, which must "
                "be those of the folder that PEFT's save_pretrained wrote"
            )
    elif "snapshots" in store.ls(top).folders and not store.first_of(top, WEIGHTS_FILES):
        raise ValueError("it is a copy of the Hub's cache. Give the address of one snapshot")
    paths = find_adapter(store, top, file_name, _MAX_SEARCHED).paths(store)
    for name, path in paths.items():
        limit.check(name, store.files[path].size)
    return paths
