"""Where a model's weights come from: safetensors files, or a seeded random generator."""

import logging
import math
from collections import Counter

import torch
from torch import Tensor

from vllm_lora.config import ModelConfig
from vllm_lora.layers.shard import SINGLE_RANK, WHOLE, Shard, TPGroup
from vllm_lora.model_loader.checkpoint import Checkpoint
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.tensor_parallel import shard_model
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
    for stored in info.files.tensors.values():
        sizes[_FILE_TYPES.get(stored.dtype, torch.float32)] += math.prod(stored.shape)
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def load_model(
    info: ModelInfo,
    config: ModelConfig,
    dtype: torch.dtype,
    ops: Ops,
    device: torch.device,
    group: TPGroup = SINGLE_RANK,
) -> CausalLM:
    """Load this rank's shard of the model, ready to run on `ops`."""
    model = shard_model(info.build(), group).to(device)
    if config.dummy_weights:
        model.load(RandomWeights(dtype, device, config.seed), ops)
        return model
    checkpoint = Checkpoint(info.files, model.backbone)
    model.load(StoredWeights(checkpoint, dtype, device), ops)
    if group.rank == 0 and (unused := checkpoint.unread()):
        logger.warning(
            "config.json has no place for %d tensors, such as %r.", len(unused), unused[0]
        )
    return model


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        self._checkpoint, self._dtype, self._device = checkpoint, dtype, device

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint

    def matrix(
        self, name: str, rows: int, columns: int, shard: Shard = WHOLE, is_transposed: bool = False
    ) -> Tensor:
        stored = shard.of_matrix(self._checkpoint.read(name, (rows, columns)), is_transposed)
        converted = stored.to(self._dtype)
        if converted is not stored and converted.isinf().any():
            raise self._checkpoint.files.error(f"{name} overflows {self._dtype}. Use dtype='auto'")
        return converted

    def vector(self, name: str, size: int) -> Tensor:
        return self._checkpoint.read(name, (size,)).to(self._device, torch.float32, copy=True)


class RandomWeights:
    """Random weights for `load_format="dummy"`, scaled so that activations stay near 1."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        self._dtype, self._device = dtype, device
        self._generator = torch.Generator(device).manual_seed(seed % 2**63)

    def __contains__(self, name: str) -> bool:
        return False

    def matrix(
        self, name: str, rows: int, columns: int, shard: Shard = WHOLE, is_transposed: bool = False
    ) -> Tensor:
        bound = math.sqrt(3 / columns)
        matrix = torch.empty(rows, columns, dtype=self._dtype, device=self._device)
        matrix.uniform_(-bound, bound, generator=self._generator)
        return shard.of_matrix(matrix, is_transposed)

    def vector(self, name: str, size: int) -> Tensor:
        return torch.full((size,), float(name.endswith(".weight")), device=self._device).float()
