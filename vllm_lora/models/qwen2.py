"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and a window in some layers."""

from typing import Any

from torch import nn

from vllm_lora.layers.attention import Attention, window_of
from vllm_lora.models.llama import LlamaAttention, LlamaBlock, LlamaForCausalLM, LlamaMLP


class Qwen2ForCausalLM(LlamaForCausalLM):
    def block(self, config: Any, layer: int) -> nn.Module:
        # The config derives layer_types from use_sliding_window and max_window_layers.
        attention = Attention(config, layer, window=window_of(config, layer))
        self_attn = LlamaAttention(config, attention, qkv_bias=True)
        return LlamaBlock(config, self_attn, LlamaMLP(config))
