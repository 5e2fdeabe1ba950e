"""Find an adapter's files on disk, and notice when they change."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path, PurePath

from vllm_lora.checks import listed
from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora.peft_format.files import AdapterFiles, first_of
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    MODEL_CONFIG_FILE,
    WEIGHTS_FILES,
    WEIGHTS_SUFFIXES,
)
from vllm_lora.storage.text import read_text

logger = logging.getLogger(__name__)

_MAX_LISTED = 12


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
    weights = weights or first_of(folder, WEIGHTS_FILES)
    if first_of(folder, [CONFIG_FILE]) is None:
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
            f"it holds {len(found)} adapters: {listed(found, _MAX_LISTED)}. Give the path of one"
        )
    return found[0] if found else None


def _adapter_folder(folder: Path) -> Path:
    # A config alone does not count: some trainers write one before they start.
    if first_of(folder, WEIGHTS_FILES):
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


def missing(names: Iterable[str], name: str) -> LoRAAdapterNotFoundError:
    """For a folder that holds `names`, and lacks `name`."""
    held = sorted(names)
    advice = "Give the folder that PEFT's save_pretrained wrote"
    if MODEL_CONFIG_FILE in held and any(n.startswith(("model", "pytorch_model")) for n in held):
        advice = "That is a full or merged model: pass it as the model, with no adapter"
    contents = listed(held, _MAX_LISTED) or "nothing"
    return LoRAAdapterNotFoundError(f"{name} was not found; the folder holds {contents}. {advice}")
