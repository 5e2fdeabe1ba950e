"""Llama-3-8B's widths with no weights, for the simulator's "meta" device."""

import json

import torch
from safetensors.torch import save_file

from benchmarks.gpu.model import llama_3_8b
from vllm_lora import LLM
from vllm_lora.lora.request import LoRARequest

H100 = {"processors": 132, "total_bytes": 80 * 2**30}


def large_llm(folder, layers=1, **settings):
    llama_3_8b(layers).save_pretrained(folder)
    fixed = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_lora": True}
    return LLM(folder, device="cuda", **fixed | settings)


def large_adapter(folder, rank, module="self_attn.q_proj"):
    """On one square projection of the first layer."""
    folder.mkdir()
    name = f"model.layers.0.{module}"
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 1, "target_modules": [name]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    factors = {"A": torch.rand(rank, 4096), "B": torch.rand(4096, rank)}
    tensors = {f"base_model.model.{name}.lora_{key}.weight": t for key, t in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return LoRARequest(folder.name, 1, folder)
