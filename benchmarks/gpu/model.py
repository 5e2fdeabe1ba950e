"""Llama-3-8B's shape, and the same random weights for transformers as the engine makes."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from vllm_lora.model_loader.weights import RandomWeights
from vllm_lora.models.llama import LlamaForCausalLM
from vllm_lora_kernels.reference import ReferenceOps


def llama_3_8b(layers: int = 32) -> Any:
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rope_theta=500000.0,
        rms_norm_eps=1e-5,
        dtype=torch.bfloat16,
    )


def transformers_twin(config: Any, device: torch.device) -> Any:
    """A transformers model with the weights that `load_format="dummy"` gives at seed 0."""
    weights: dict[str, Tensor] = {}

    class Kept(RandomWeights):
        def matrix(self, name: str, rows: int, columns: int, *shard: Any) -> Tensor:
            return weights.setdefault(name, super().matrix(name, rows, columns, *shard))

        def vector(self, name: str, size: int) -> Tensor:
            return weights.setdefault(name, super().vector(name, size).to(config.dtype))

    LlamaForCausalLM(config).load(Kept(config.dtype, device, seed=0), ReferenceOps("meta"))
    with torch.device("meta"):
        twin = AutoModelForCausalLM.from_config(config)
    twin.load_state_dict(weights, assign=True)
    twin.model.rotary_emb = type(twin.model.rotary_emb)(config).to(device)
    return twin.eval()
