"""Find an adapter's files on disk."""

import logging
import os
from pathlib import Path

from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora.peft_format.files import AdapterFiles
from vllm_lora.lora.sources.search import find_adapter, only_one
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    NEW_EMBEDDINGS_FILES,
    WEIGHTS_FILES,
    WEIGHTS_SUFFIXES,
)
from vllm_lora.storage.text import read_text
from vllm_lora.storage.tree import LocalTree

logger = logging.getLogger(__name__)


def locate(path: str | Path) -> AdapterFiles:
    """The files of the adapter that a folder or a file stands for.

    Links are not resolved: in the Hub's cache, only a link's name tells a file's format.
    """
    top, file_name, tree = Path(os.path.expanduser(path)).absolute(), None, LocalTree()
    if top.is_dir():
        if os.path.isdir(f"{top}/snapshots") and not tree.first_of(str(top), WEIGHTS_FILES):
            top = _snapshot(top)
    elif not top.is_file():
        raise LoRAAdapterNotFoundError(
            "the folder was not found. Give the folder that PEFT's save_pretrained wrote, a "
            "Hugging Face Hub id such as org/name, or an address such as s3://bucket/folder"
        )
    elif top.name == CONFIG_FILE or top.suffix in WEIGHTS_SUFFIXES:
        top, file_name = top.parent, top.name
    else:
        raise ValueError("that file is neither its config nor its weights. Give its folder")
    found = find_adapter(tree, str(top), file_name)
    added = tree.first_of(found.folder, NEW_EMBEDDINGS_FILES)
    for name in filter(None, (found.weights, CONFIG_FILE, added)):
        if not os.path.exists(f"{found.folder}/{name}"):
            raise LoRAAdapterNotFoundError(
                f"{name} is a link whose target was not found. Copy or mount that too; in the "
                "Hub's cache it is under blobs/"
            )
    if found.parents:
        logger.info("The adapter in %r is %r.", str(top), os.path.relpath(found.folder, top))
        top = Path(found.folder)
    return AdapterFiles(top, top / found.weights, found.parents)


def _snapshot(cache_root: Path) -> Path:
    """The commit that a repository's folder in the Hub's cache stands for."""
    commits = {path.name for path in (cache_root / "snapshots").iterdir() if path.is_dir()}
    ref = cache_root / "refs" / "main"
    if ref.is_file():
        commits &= {read_text(ref).strip()}
    if name := only_one(f"snapshots/{commit}" for commit in commits):
        return cache_root / name
    raise LoRAAdapterNotFoundError("the cache's snapshot was not found. Download the adapter again")
