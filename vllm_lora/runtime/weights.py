"""Where a model's weights come from: safetensors files, or a seeded random generator."""

import logging
import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vllm_lora.config import ModelConfig
from vllm_lora.models.files import ModelFiles, explain_bad_safetensors, read_json_object
from vllm_lora.models.info import ModelInfo
from vllm_lora.models.layers import CausalLM
from vllm_lora_kernels.ops import Ops

logger = logging.getLogger(__name__)

_FILE_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def serving_type(info: ModelInfo, config: ModelConfig) -> torch.dtype:
    """The type that the model's matrices are held in: the one asked for, or the checkpoint's."""
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if config.dummy_weights:
        return info.hf_config.dtype or torch.float32
    sizes: Counter[torch.dtype] = Counter()
    for stored in _list_tensors(info.files).values():
        sizes[stored.dtype] += stored.size
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def load_model(
    info: ModelInfo, config: ModelConfig, dtype: torch.dtype, ops: Ops, device: torch.device
) -> CausalLM:
    """The model, ready to run on `ops`."""
    model = info.build().to(device)
    if config.dummy_weights:
        model.load(RandomWeights(dtype, device, config.seed), ops)
        return model
    checkpoint = Checkpoint(info.files, dtype, device)
    model.load(checkpoint, ops)
    # Older checkpoints store the rotary frequencies, which follow from the config.
    if unused := sorted(name for name in checkpoint.unread if not name.endswith(".inv_freq")):
        logger.warning(
            "config.json has no place for %d tensors, such as %r.", len(unused), unused[0]
        )
    return model


class Checkpoint:
    """One safetensors file or its shards."""

    def __init__(self, files: ModelFiles, dtype: torch.dtype, device: torch.device) -> None:
        self._files, self._dtype, self._device = files, dtype, device
        self._paths = {name: stored.path for name, stored in _list_tensors(files).items()}
        self.unread = set(self._paths)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        stored = self._read(name, (rows, columns))
        converted = stored.to(self._dtype)
        if converted is not stored and converted.isinf().any():
            raise self._files.error(f"{name} overflows {self._dtype}. Use dtype='auto'")
        return converted

    def vector(self, name: str, size: int) -> Tensor:
        return self._read(name, (size,)).to(self._device, torch.float32, copy=True)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._paths:
            raise self._files.error(f"the checkpoint has no tensor {name}")
        # Opened for each tensor, so that the file's pages leave resident memory as we go.
        with safe_open(self._paths[name], "pt") as file:
            tensor = file.get_tensor(name)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise self._files.error(
                f"{name} is {tensor.dtype}; quantised weights are not supported"
            )
        if tensor.shape != shape:
            actual = tuple(tensor.shape)
            raise self._files.error(f"{name} has shape {actual}, but config.json implies {shape}")
        self.unread.discard(name)
        return tensor


class RandomWeights:
    """For `load_format="dummy"`: sized so that activations stay near 1."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        self._dtype, self._device = dtype, device
        self._generator = torch.Generator(device).manual_seed(seed % 2**63)

    def __contains__(self, name: str) -> bool:
        return False

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        bound = math.sqrt(3 / columns)
        matrix = torch.empty(rows, columns, dtype=self._dtype, device=self._device)
        return matrix.uniform_(-bound, bound, generator=self._generator)

    def vector(self, name: str, size: int) -> Tensor:
        return torch.full((size,), float(name.endswith(".weight")), device=self._device).float()


class _StoredTensor(NamedTuple):
    path: Path
    dtype: torch.dtype
    size: int


def _list_tensors(files: ModelFiles) -> dict[str, _StoredTensor]:
    found = {}
    for path in _weight_files(files):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(name)
                    dtype = _FILE_TYPES.get(tensor.get_dtype(), torch.float32)
                    found[name] = _StoredTensor(path, dtype, math.prod(tensor.get_shape()))
        except SafetensorError as error:
            raise files.error(explain_bad_safetensors(path, error)) from error
    return found


def _weight_files(files: ModelFiles) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    index = files.find("model.safetensors.index.json")
    if index is None:
        advice = "Only safetensors weights are read: save the model again with transformers"
        return [files.require("model.safetensors", advice)]
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict):
        raise files.error(f"{index.name} has no weight_map")
    return [files.require(name) for name in sorted(set(map(str, shards.values())))]
