"""Find an adapter in a folder, by the same rules on a disk, on the Hub and in a remote store."""

import math
from collections.abc import Iterable
from contextlib import suppress
from posixpath import dirname, join
from typing import NamedTuple

from vllm_lora.checks import listed
from vllm_lora.exceptions import LoRAAdapterNotFoundError, SourceUnavailableError
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    MODEL_CONFIG_FILE,
    NEW_EMBEDDINGS_FILES,
    WEIGHTS_FILES,
)
from vllm_lora.storage.tree import FileTree

_MAX_LISTED = 12


class Found(NamedTuple):
    """Where an adapter is in a `FileTree`."""

    folder: str
    weights: str  # The file's name.
    parents: tuple[str, ...]  # Those that were searched to find it, nearest first.

    def paths(self, tree: FileTree) -> dict[str, str]:
        """The paths of all the adapter's files, by their usual names. The config comes first."""
        weights = WEIGHTS_FILES[0 if self.weights.endswith(".safetensors") else 1]
        names = {CONFIG_FILE: CONFIG_FILE, weights: self.weights}
        if name := tree.first_of(self.folder, NEW_EMBEDDINGS_FILES):
            names[name] = name
        with suppress(SourceUnavailableError):  # It only serves a warning.
            if MODEL_CONFIG_FILE in tree.ls(self.folder).files:
                names[MODEL_CONFIG_FILE] = MODEL_CONFIG_FILE
        paths = {usual: join(self.folder, name) for usual, name in names.items()}
        return paths | tree.tokenizer_files(self.folder, *self.parents)


def find_adapter(
    tree: FileTree, top: str, file_name: str | None = None, max_searched: float = math.inf
) -> Found:
    """The adapter whose weights are in `top`, or else the only one in a subfolder.

    `file_name` is its config or its weights in `top`, if the user's path led to one.
    """
    folder, parents = top, tuple[str, ...]()
    weights = tree.first_of(top, WEIGHTS_FILES) if file_name in (None, CONFIG_FILE) else file_name
    # A config alone does not count: some trainers write one before they start.
    if not (weights or file_name) and (inner := _only_subfolder(tree, top, max_searched)):
        folder = join(top, inner)
        parents = (dirname(folder), top) if "/" in inner else (top,)
        weights = tree.first_of(folder, WEIGHTS_FILES)
    if not tree.holds(join(folder, CONFIG_FILE)):
        raise _missing(tree, folder, CONFIG_FILE)
    if weights is None:
        raise _missing(tree, folder, WEIGHTS_FILES[0])
    return Found(folder, weights, parents)


def only_one(adapters: Iterable[str]) -> str | None:
    found = sorted(adapters, key=lambda name: (len(name), name))
    if len(found) > 1:
        raise ValueError(
            f"it holds {len(found)} adapters: {listed(found, _MAX_LISTED)}. Give the path of one"
        )
    return found[0] if found else None


def _only_subfolder(tree: FileTree, top: str, max_searched: float) -> str | None:
    """The subfolder with a config. PEFT saves a named adapter in one, also inside a checkpoint."""

    def among(names: list[str]) -> str | None:
        if len(names) > max_searched:
            raise ValueError(
                f"it holds {len(names)} folders, too many to search. Give the path of one adapter"
            )
        return only_one(name for name in names if tree.holds(join(top, name, CONFIG_FILE)))

    direct = list(tree.ls(top).folders)
    checkpoints = (name for name in direct if name.startswith("checkpoint-"))
    nested = (join(name, one) for name in checkpoints for one in tree.ls(join(top, name)).folders)
    return among(direct) or among(list(nested))


def _missing(tree: FileTree, folder: str, name: str) -> LoRAAdapterNotFoundError:
    held = sorted(one for names in tree.ls(folder) for one in names)
    advice = "Give the folder that PEFT's save_pretrained wrote"
    if MODEL_CONFIG_FILE in held and any(n.startswith(("model", "pytorch_model")) for n in held):
        advice = "That is a full or merged model: pass it as the model, with no adapter"
    contents = f"holds {listed(held, _MAX_LISTED)}" if held else "lists nothing"
    return LoRAAdapterNotFoundError(f"{name} was not found; the folder {contents}. {advice}")
