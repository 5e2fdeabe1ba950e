"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import SourceUnavailableError, VLLMValidationError
from vllm_lora.storage.file_names import (
    CONFIG_FILE,
    MODEL_CONFIG_FILE,
    MODEL_INDEX_FILE,
    MODEL_WEIGHTS_FILE,
    WEIGHTS_FILES,
)
from vllm_lora.storage.hub import HubRepository
from vllm_lora.storage.text import read_json_object

LFS_POINTER = b"version https://git-lfs"  # How a file starts that Git LFS has not fetched.


class StoredTensor(NamedTuple):
    path: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    version: tuple[int, int]  # Of the file.


class Span(NamedTuple):
    """Where a tensor's bytes are in its file."""

    name: str
    shape: list[int]
    start: int
    stop: int


class ModelFiles:
    """A base model's files. From the Hub they come on demand, all from config.json's commit."""

    def __init__(self, config: ModelConfig) -> None:
        self.name = config.model
        folder = Path(os.path.expanduser(config.model))
        self._folder, self.repository = folder.absolute(), None
        if not os.path.isdir(folder):
            if folder.is_absolute() or config.model.startswith((".", "~")):
                raise self.error("there is no such folder")
            self.repository = HubRepository(config.model, config.revision, config)
        config_path = self.find(MODEL_CONFIG_FILE)
        self._refuse_adapter(has_config=config_path is not None)
        self.config_path = config_path or self.require(MODEL_CONFIG_FILE)

    def find(self, file_name: str) -> Path | None:
        """The file, or None if it is known not to exist."""
        if self.repository is not None:
            return self._from_hub(self.repository.find, file_name)
        path = self._folder / file_name
        return path if path.is_file() else None

    def holds(self, file_name: str) -> bool:
        """Whether the file exists, which on the Hub needs no download."""
        if self.repository is not None:
            return self._from_hub(self.repository.holds, file_name)
        return self.find(file_name) is not None

    @property
    def has_weights(self) -> bool:
        return self.holds(MODEL_WEIGHTS_FILE) or self.holds(MODEL_INDEX_FILE)

    def require(self, file_name: str, advice: str = "") -> Path:
        if path := self.find(file_name):
            return path
        if self.repository is None:
            cause = f"the folder has no {file_name}"
        elif constants.HF_HUB_OFFLINE:
            cause = f"{file_name} is not in the local cache, and HF_HUB_OFFLINE is set"
        else:
            cause = f"it is not a folder here, and the Hugging Face Hub has no {file_name} for it"
        raise self.error(f"{cause}. {advice}" if advice else cause)

    def error(
        self, cause: str, kind: type[VLLMValidationError] = VLLMValidationError
    ) -> VLLMValidationError:
        return kind(f"Cannot load model {self.name!r}: {cause}.", parameter="model")

    def _from_hub[T](self, ask: Callable[[str], T], file_name: str) -> T:
        try:
            return ask(file_name)
        except SourceUnavailableError as error:
            raise self.error(str(error), SourceUnavailableError) from error
        except FileNotFoundError as error:
            raise self.error(str(error)) from error

    def _refuse_adapter(self, has_config: bool) -> None:
        """Refuse a folder with an adapter, which transformers would apply even over merged weights.
        A config with no tensors is only what a merge left behind."""
        if not self.holds(CONFIG_FILE) or (has_config and not any(map(self.holds, WEIGHTS_FILES))):
            return
        if not (has_config and self.has_weights):
            advice = "pass its base model here, and it as a LoRARequest"
            raise self.error(f"it holds an adapter, and no whole model: {advice}")
        raise self.error(
            f"it holds both a model's weights and an adapter ({CONFIG_FILE}), and it is not clear "
            "which is meant. To serve the adapter, pass its base model here, or a copy of this "
            "one without the adapter_* files, and this one as a LoRARequest or in --lora-modules. "
            "If the weights have the adapter merged in, or you want them bare, pass such a copy "
            "alone"
        )

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The checkpoint's headers, by tensor name. The first use fetches the weights."""
        found = {}
        for path in self._weight_files():
            version = version_of(path)
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        tensor = file.get_slice(name)
                        shape = tuple(tensor.get_shape())
                        found[name] = StoredTensor(path, tensor.get_dtype(), shape, version)
            except SafetensorError as error:
                raise self.error(explain_bad_weights(path, error)) from error
        return found

    def _weight_files(self) -> list[Path]:
        if single := self.find(MODEL_WEIGHTS_FILE):
            return [single]
        index = self.find(MODEL_INDEX_FILE)
        if index is None:
            advice = "Only safetensors weights are read: save the model again with transformers"
            return [self.require(MODEL_WEIGHTS_FILE, advice)]
        shards = read_json_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise self.error(f"{index.name} has no weight_map")
        return [self.require(name) for name in sorted(set(map(str, shards.values())))]


def tensor_spans(path: Path) -> list[Span]:
    """The tensors of a safetensors file that has been checked, in the order of their bytes."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, path.stat().st_size)))
    spans = (
        Span(name, entry["shape"], *(8 + length + offset for offset in entry["data_offsets"]))
        for name, entry in header.items()
        if name != "__metadata__"
    )
    return sorted(spans, key=lambda span: (span.start, span.stop))


def version_of(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def explain_bad_weights(path: Path, error: object) -> str:
    with path.open("rb") as file:
        if file.read(64).startswith(LFS_POINTER):
            return f"{path.name} is a Git LFS pointer, not the weights. Run `git lfs pull`"
    return (
        f"{path.name} ({path.stat().st_size} bytes) is truncated or is not a weights file "
        f"({error}). Download or save it again"
    )
