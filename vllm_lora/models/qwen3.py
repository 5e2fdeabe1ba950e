"""Qwen3: Llama with each query and key head normalised, and a window in some layers."""

from typing import Any

from torch import Tensor, nn

from vllm_lora.layers.attention import Attention, window_of
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.norm import RMSNorm
from vllm_lora.models.llama import LlamaAttention, LlamaBlock, LlamaForCausalLM, LlamaMLP


class Qwen3Attention(LlamaAttention):
    tensor_parallel = "qkv_proj", "attention", "o_proj"

    def __init__(self, config: Any, layer: int) -> None:
        attention = Attention(config, layer, window=window_of(config, layer))
        bias = config.attention_bias
        super().__init__(config, attention, qkv_bias=bias, o_bias=bias)
        self.q_norm = RMSNorm(attention.head_size, config.rms_norm_eps)
        self.k_norm = RMSNorm(attention.head_size, config.rms_norm_eps)

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv_proj(x, batch)
        self.attention.normalise_heads(qkv, self.q_norm, self.k_norm, batch)
        return self.o_proj(self.attention(qkv, cos_sin, batch), batch)


class Qwen3ForCausalLM(LlamaForCausalLM):
    def block(self, config: Any, layer: int) -> nn.Module:
        return LlamaBlock(config, Qwen3Attention(config, layer), LlamaMLP(config))
