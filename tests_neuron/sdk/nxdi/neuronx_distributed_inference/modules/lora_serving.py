import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from neuronx_distributed_inference import _is_before

from tests_neuron.sdk.decoder import ATTENTION, MLP, QKV, read_tensors, require

WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt"


@dataclass
class LoraServingConfig:
    max_loras: int = 1
    max_lora_rank: int = 16
    max_cpu_loras: int = 100
    batch_size: int = 1
    target_modules: list | None = None
    lora_bias: str = "none"
    lora_ckpt_paths: dict | list | None = None
    lora_ckpt_paths_cpu: dict | list | None = None
    lora_ckpt_json: str | None = None
    lora_memory_transpose: bool = True
    lora_shard_linear_layer: bool = True
    is_context_encoding: bool = False
    dynamic_multi_lora: bool = False
    eviction_policy: str = "lru"
    lfu_decay_period: int = 128
    base_model_quantized: bool = False
    enable_base_model_only: bool | None = None  # None tells that the keyword was left out.

    def __post_init__(self):
        if _is_before(0, 9) and self.enable_base_model_only is not None:
            raise TypeError("unexpected keyword argument 'enable_base_model_only'")
        if self.dynamic_multi_lora or self.lora_ckpt_json:
            raise NotImplementedError("the stand-in has no dynamic_multi_lora or lora_ckpt_json")
        paths = self.lora_ckpt_paths or {}
        pairs = paths.items() if isinstance(paths, dict) else [p.split(":")[:2] for p in paths]
        self.lora_ckpt_paths, self.lora_ckpt_paths_cpu = dict(pairs), {}
        require(len(self.lora_ckpt_paths) == len(paths), "an adapter's name is repeated")
        settings = [_read_settings(Path(path)) for path in self.lora_ckpt_paths.values()]
        reserved = bool(self.enable_base_model_only)
        self.max_cpu_loras += reserved
        self.max_loras += reserved
        self._grow("max_loras", len(paths) + reserved)
        self._grow("max_lora_rank", max((s["r"] for s in settings if s), default=0))
        # A regular expression falls apart into its characters here.
        union = {name for s in settings if s for name in s["target_modules"]}
        if self.target_modules is None or not union <= set(self.target_modules):
            self.target_modules = list(union)

    def _grow(self, name, needed):
        if getattr(self, name) < needed:
            logging.warning("%s grows to %d", name, needed)
            setattr(self, name, needed)


class LoraModelManager:
    def __init__(self, config):
        self.lora_config = config
        numbered = enumerate(config.lora_ckpt_paths, bool(config.enable_base_model_only))
        self.lora_adapter_id_mapping = {name: index for index, name in numbered}

    def convert_adapter_id_to_index(self, adapter_ids):
        return self.lora_adapter_id_mapping[adapter_ids]


def _read_settings(path):
    if path.is_dir():
        return json.loads((path / "adapter_config.json").read_text())
    is_weights = path.is_file() and path.suffix in WEIGHT_SUFFIXES
    require(is_weights, f"{path} is no adapter", FileNotFoundError)
    return read_tensors(path).get("lora_config")


def _read_weights(path):
    files = path.iterdir() if path.is_dir() else [path]
    files = [file for file in files if file.suffix in WEIGHT_SUFFIXES]
    require(files, f"{path} holds no weights")
    # The SDK keeps whichever file the folder lists last, so take the worst order.
    files.sort(key=lambda file: (file.stem != "adapter_model", file.name))
    return [read_tensors(file) for file in files][-1]


def _wrapped_modules(architecture, neuron_config):
    """The modules of the checkpoint whose output LoRA changes."""
    nc, targets = neuron_config, neuron_config.lora_config.target_modules

    def is_target(key):
        if isinstance(targets, str):
            return re.fullmatch(targets, key)
        return any(f".{key}".endswith(f".{target}") for target in targets)

    # Targets are matched with the graph's names, which nest the attention's layers more deeply.
    nested = {name: name.replace(".", ".qkv_proj.") for name in QKV}
    nested["self_attn.o_proj"] = "self_attn.o_proj.o_proj"
    bypassed = ()
    if nc.fused_qkv or nc.qkv_kernel_enabled or nc.qkv_nki_kernel_enabled:
        bypassed += QKV
    if nc.mlp_kernel_enabled or nc.mlp_tkg_nki_kernel_enabled or nc.quantized_mlp_kernel_enabled:
        bypassed += MLP
    modules = [
        f"layers.{index}.{name}"
        for index in range(architecture.num_hidden_layers)
        for name in ATTENTION + MLP
        if name not in bypassed and is_target(f"layers.{index}.{nested.get(name, name)}")
    ]
    require(not is_target("lm_head"), "lm_head is called without adapter_ids", TypeError)
    require(modules or is_target("embed_tokens"), f"no module matches {targets}")
    return modules


def _stack_adapters(config, modules, weights, dtype):
    """Each module's A and B for every index, with zeros wherever no adapter has a value."""
    stacks, count, rank = {}, config.max_loras, config.max_lora_rank
    for module in modules:
        if _is_before(0, 8) and f"{module}.bias" in weights:
            raise RuntimeError(f"the checkpoint lacks {module}.base_layer.bias")
        num_out, num_in = weights[f"{module}.weight"].shape
        stacks[f"{module}.lora_A"] = torch.zeros(count, rank, num_in, dtype=dtype)
        stacks[f"{module}.lora_B"] = torch.zeros(count, num_out, rank, dtype=dtype)
    paths = map(Path, config.lora_ckpt_paths.values())
    for index, path in enumerate(paths, bool(config.enable_base_model_only)):
        settings, found = _read_settings(path) or {}, {}
        for key, tensor in _read_weights(path).items():
            if name := re.search(r"layers\.\d+\.\w+\.\w+\.lora_[AB]", key):
                found.setdefault(name[0], tensor)
        for name in found.keys() & stacks.keys():
            tensor = found[name]
            require(tensor.squeeze().ndim == 2, f"{name} has one axis once squeezed", IndexError)
            if name.endswith("A") and (alpha := settings.get("lora_alpha")):
                # In the file's own dtype, which rounds.
                tensor = tensor * (
                    alpha / len(tensor) ** (0.5 if settings.get("use_rslora") else 1)
                )
            stacks[name][index, : tensor.shape[0], : tensor.shape[1]] = tensor
    return stacks
