"""Read an adapter's tensors and check them against its config and the model."""

import hashlib
import logging
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vllm_lora.config import LoraConfig
from vllm_lora.lora.folder import CONFIG_FILE, WEIGHTS_FILE
from vllm_lora.lora.peft_config import PeftConfig
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.files import explain_bad_safetensors, read_json_object
from vllm_lora.models.layers import Embedding, Head
from vllm_lora_kernels.ops import LoraWeights

logger = logging.getLogger(__name__)

_KEY = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")
# For each type that kernels read: an integer type of its size, and the bits of its infinity.
_FLOAT_FORMATS = {
    torch.float32: (torch.int32, 0x7F800000),
    torch.float16: (torch.int16, 0x7C00),
    torch.bfloat16: (torch.int16, 0x7F80),
}


class LoadedAdapter(NamedTuple):
    digest: str
    weights: LoraWeights


class AdapterReader:
    """Every tensor in the file is used, or the read fails naming it."""

    def __init__(self, model: CausalLM, config: LoraConfig) -> None:
        self._modules = model.linear_modules()
        self._vocabulary_modules = [*model.layers_of(Embedding), *model.layers_of(Head)]
        self._default_targets = model.default_lora_targets
        self._config = config

    def read(self, folder: Path) -> LoadedAdapter:
        peft = PeftConfig(read_json_object(folder / CONFIG_FILE), self._default_targets)
        for module in self._vocabulary_modules:
            if peft.targets(module, is_inner_linear=False):
                raise ValueError(f"LoRA on the embedding or the head ({module}) is not supported")
        tensors = _read_tensors(folder / WEIGHTS_FILE)
        targeted = {name: shape for name, shape in self._modules.items() if peft.targets(name)}
        for key in tensors:
            self._check_key(key, targeted, peft)
        for module, shape in targeted.items():
            self._check_factors(module, shape, tensors, peft)
        weights = self._flatten(tensors, peft, targeted, folder)
        digest = hashlib.sha256(str(weights.data.dtype).encode())
        for part in (weights.ranks, weights.scales, _bits(weights.data)):
            digest.update(part.data)
        return LoadedAdapter(digest.hexdigest(), weights)

    def _check_key(self, key: str, targeted: dict[str, tuple[int, int]], peft: PeftConfig) -> None:
        found = _KEY.fullmatch(key)
        if found is None:
            raise ValueError(
                f"tensor {key!r} is not supported. Only plain LoRA factors are, named as PEFT "
                "saves them: base_model.model.<module>.lora_A.weight and .lora_B.weight"
            )
        if found["module"] not in self._modules:
            raise ValueError(
                f"the model has no linear module for tensor {key!r}. {_ask_base(peft)}"
            )
        if found["module"] not in targeted:
            raise ValueError(
                f"{CONFIG_FILE} does not target tensor {key!r}: the config and the weights do not "
                "belong together"
            )

    def _check_factors(
        self, module: str, shape: tuple[int, int], tensors: dict[str, Tensor], peft: PeftConfig
    ) -> None:
        rank = peft.rank(module)
        expected = (rank, shape[0]), (shape[1], rank)
        for rank_axis, (key, wanted) in enumerate(zip(_keys(module), expected, strict=True)):
            if key not in tensors:
                raise ValueError(f"{module} is targeted, but tensor {key!r} is missing")
            actual = tuple(tensors[key].shape)
            if not tensors[key].is_floating_point():
                raise ValueError(f"tensor {key!r} is {tensors[key].dtype}, not floating-point")
            if len(actual) != 2 or 0 in actual:
                raise ValueError(
                    f"tensor {key!r} has shape {actual}. Was it saved under ZeRO-3 or FSDP "
                    "without gathering the shards?"
                )
            if actual[rank_axis] != rank:
                raise ValueError(
                    f"tensor {key!r} has rank {actual[rank_axis]}, but {CONFIG_FILE} gives {rank}: "
                    "the config and the weights do not belong together"
                )
            if actual != wanted:
                raise ValueError(
                    f"tensor {key!r} has shape {actual}, but the model needs {wanted}. "
                    + _ask_base(peft)
                )
        if self._config.max_rank is not None and rank > self._config.max_rank:
            raise ValueError(
                f"{module} has rank {rank}, above max_lora_rank={self._config.max_rank}. Raise "
                "max_lora_rank or leave it unset"
            )

    def _flatten(
        self,
        tensors: dict[str, Tensor],
        peft: PeftConfig,
        targeted: dict[str, tuple[int, int]],
        folder: Path,
    ) -> LoraWeights:
        ranks = np.array([peft.rank(name) if name in targeted else 0 for name in self._modules])
        scales = [peft.scale(name) if name in targeted else 0 for name in self._modules]
        sizes = ranks * [sum(shape) for shape in self._modules.values()]
        dtype = self._storage_type({tensor.dtype for tensor in tensors.values()})
        data = torch.empty(int(sizes.sum()), dtype=dtype, device="cpu")
        # NumPy does the copying: on a loading thread, torch would start a second pool of threads
        # and slow the one that runs the model.
        bits, infinity, start, is_trained = _bits(data), _FLOAT_FORMATS[dtype][1], 0, False
        for module in targeted:
            for is_b, key in enumerate(_keys(module)):
                factor = _bits(tensors[key].to(dtype))
                if (factor & infinity).max() == infinity:
                    raise ValueError(f"tensor {key!r} holds NaN or infinity as {dtype}")
                if is_b:
                    factor = factor.T
                    is_trained = is_trained or bool((factor << 1).any())  # Without the sign bit.
                bits[start : start + factor.size].reshape(factor.shape)[...] = factor
                start += factor.size
        if not is_trained:
            logger.warning("Every lora_B in %r is zero: the adapter changes nothing.", str(folder))
        return LoraWeights(data, np.cumsum(sizes) - sizes, ranks, np.array(scales, np.float32))

    def _storage_type(self, found: set[torch.dtype]) -> torch.dtype:
        if self._config.dtype != "auto":
            return getattr(torch, self._config.dtype)
        return found.pop() if len(found) == 1 and found <= _FLOAT_FORMATS.keys() else torch.float32


def _read_tensors(path: Path) -> dict[str, Tensor]:
    # Read, not mapped: a trainer that rewrites a mapped file would crash this process.
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(explain_bad_safetensors(path, error)) from error
    if not tensors:
        raise ValueError(f"{path.name} holds no tensors. Save the adapter again")
    return tensors


def _keys(module: str) -> tuple[str, str]:
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def _bits(tensor: Tensor) -> np.ndarray:
    return tensor.view(_FLOAT_FORMATS[tensor.dtype][0]).numpy()


def _ask_base(peft: PeftConfig) -> str:
    return f"It seems made for another base model (base_model_name_or_path: {peft.base_model!r})"
