"""A model's files, in a folder or on the Hugging Face Hub."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

from vllm_lora.config import ModelConfig
from vllm_lora.exceptions import VLLMValidationError

LFS_POINTER = b"version https://git-lfs"  # How a file starts that Git LFS has not fetched.


class StoredTensor(NamedTuple):
    path: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    version: tuple[int, int]  # Of the file.


class ModelFiles:
    """Hub files are fetched when asked for, all from the commit that supplied config.json."""

    def __init__(self, config: ModelConfig) -> None:
        self.name = config.model
        self._config = config
        folder = Path(config.model).expanduser()
        self._folder = folder.absolute() if folder.is_dir() else None
        self.revision = config.revision
        if self._folder is None and (folder.is_absolute() or config.model.startswith((".", "~"))):
            raise self.error("there is no such folder")
        self.config_path = self.require("config.json")
        if self._folder is None:
            self.revision = self.config_path.parent.name

    def find(self, file_name: str) -> Path | None:
        if self._folder is not None:
            path = self._folder / file_name
            return path if path.is_file() else None
        try:
            return Path(
                hf_hub_download(
                    self.name,
                    file_name,
                    revision=self.revision,
                    cache_dir=self._config.download_dir,
                    token=self._config.hf_token,
                )
            )
        except (EntryNotFoundError, LocalEntryNotFoundError):
            return None
        except (OSError, ValueError) as error:
            cause = f"it is not a folder here, and the Hugging Face Hub did not supply it ({error})"
            raise self.error(cause) from error

    def require(self, file_name: str, advice: str = "") -> Path:
        if path := self.find(file_name):
            return path
        if self._folder is not None:
            cause = f"the folder has no {file_name}"
            if self.find("adapter_config.json"):
                advice = "It holds an adapter: pass its base model here, and it as a LoRARequest"
        elif constants.HF_HUB_OFFLINE:
            cause = f"{file_name} is not in the local cache, and HF_HUB_OFFLINE is set"
        else:
            cause = f"it is not a folder here, and the Hugging Face Hub gave no {file_name} for it"
        raise self.error(f"{cause}. {advice}" if advice else cause)

    def error(self, cause: str) -> VLLMValidationError:
        return VLLMValidationError(f"Cannot load model {self.name!r}: {cause}.", parameter="model")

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
        if single := self.find("model.safetensors"):
            return [single]
        index = self.find("model.safetensors.index.json")
        if index is None:
            advice = "Only safetensors weights are read: save the model again with transformers"
            return [self.require("model.safetensors", advice)]
        shards = read_json_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise self.error(f"{index.name} has no weight_map")
        return [self.require(name) for name in sorted(set(map(str, shards.values())))]


def version_of(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def read_json_object(path: Path) -> dict[str, Any]:
    """Parse from bytes, so that a byte-order mark or UTF-16 is no obstacle."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise VLLMValidationError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise VLLMValidationError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


def explain_bad_weights(path: Path, error: object) -> str:
    with path.open("rb") as file:
        if file.read(64).startswith(LFS_POINTER):
            return f"{path.name} is a Git LFS pointer, not the weights. Run `git lfs pull`"
    return (
        f"{path.name} ({path.stat().st_size} bytes) is truncated or is not a weights file "
        f"({error}). Download or save it again"
    )
