"""Architectures, the layers they are built from, and their files.

The names here are what writing an architecture needs: see docs/adding-a-model.md.
"""

from vllm_lora.models.activation import Activation
from vllm_lora.models.attention import Attention
from vllm_lora.models.batch import Batch
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.layers import Embedding, Head, LayerNorm, Linear, RMSNorm
from vllm_lora.models.registry import register_model
from vllm_lora.models.rotary import Rotary

__all__ = [
    "Activation",
    "Attention",
    "Batch",
    "CausalLM",
    "Embedding",
    "Head",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "Rotary",
    "register_model",
]
