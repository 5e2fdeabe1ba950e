"""Model architectures and their registry.

The names here are what writing an architecture needs: see docs/adding-a-model.md.
"""

from vllm_lora.layers.activation import Activation
from vllm_lora.layers.attention import Attention
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.embedding import Embedding, Head
from vllm_lora.layers.linear import Linear
from vllm_lora.layers.norm import LayerNorm, RMSNorm
from vllm_lora.layers.rotary import Rotary
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.registry import register_model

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
