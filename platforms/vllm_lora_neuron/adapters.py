"""The preregistered adapters: checked and converted before the compile, then staged for NxDI."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm_lora.config import EngineConfig
from vllm_lora.lora.loader import AdapterLoader, naming_the_adapter, readable_limit
from vllm_lora.lora.packing.derive import resized
from vllm_lora.lora.peft_format.tokenizers import AdapterTokenizers
from vllm_lora.lora.request import LoRARequest
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.request import Adapter
from vllm_lora.storage.file_names import CONFIG_FILE, WEIGHTS_FILES
from vllm_lora_neuron.conversion import Converted, Converter, Factors

logger = logging.getLogger(__name__)

_RANK_STEP = 8  # NxDI cannot load rank 1, and round sizes suit the compiler.


class RegisteredAdapters:
    """Neuron's adapter resolver. Names with equal content share a digest and a device slot."""

    def __init__(self, config: EngineConfig, model: ModelInfo, dtype: torch.dtype) -> None:
        assert config.lora is not None
        self.by_name: dict[str, Adapter] = {}
        self._converted: dict[str, Converted] = {}
        loader = AdapterLoader(model, config.model, config.lora, readable_limit())
        tokenizers = AdapterTokenizers(model)
        converter = Converter(loader.base, dtype, config.lora.max_rank)
        first_names: dict[str, str] = {}  # By path, so that each is read once.
        for name, path in config.lora.modules:
            if (first := first_names.setdefault(path, name)) != name:
                self.by_name[name] = self.by_name[first]
                continue
            with (
                naming_the_adapter(name, path),
                torch.autocast("cpu", enabled=False),
                loader.locate(path) as files,
            ):
                fingerprint, checked = files.fingerprint(), loader.read(files)
                key, tokenizer = tokenizers.load(files, checked.vocab_size) or (None, None)
                files.require_unchanged(fingerprint)
                if checked.digest not in self._converted:
                    self._converted[checked.digest] = converter.convert(checked)
            self.by_name[name] = Adapter(
                digest=checked.digest,
                num_bytes=0,  # The scheduler has no memory to manage here.
                folder=str(files.folder),
                weights_file=files.weights.name,
                vocab_size=checked.vocab_size,
                tokenizer=tokenizer,
                tokenizer_key=key,
            )
        if not self.by_name:
            logger.warning("lora_modules is empty, so on Neuron only the base model is served.")

    def resolve(self, lora_request: LoRARequest) -> Adapter:
        return self.by_name[lora_request.name]  # The engine has refused any other name.

    def name_of(self, digest: str) -> str:
        return next(name for name, adapter in self.by_name.items() if adapter.digest == digest)

    def hand_over(self) -> dict[str, Converted]:
        """Return the converted weights by digest, and drop them: they are too large to keep."""
        converted, self._converted = self._converted, {}
        return converted


def stage_adapter(folder: Path, factors: Mapping[str, Factors]) -> int:
    """Write a PEFT folder that holds nothing which NxDI would misread, and return its rank.

    All modules get one rank, equal to lora_alpha, so that the scale which NxDI derives is 1.
    """
    rank = -(-max(len(a) for a, _ in factors.values()) // _RANK_STEP) * _RANK_STEP
    tensors = {}
    for name, (a, b) in factors.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = resized(a, rank).contiguous()
        tensors[f"base_model.model.{name}.lora_B.weight"] = resized(b.T, rank).T.contiguous()
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": target_modules(factors),
    }
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_FILES[0], metadata={"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(settings))
    return rank


def target_modules(*adapters: Mapping[str, Factors]) -> list[str]:
    return sorted({name.rpartition(".")[2] for factors in adapters for name in factors})
