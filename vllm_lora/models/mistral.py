"""Mistral: Llama with a sliding window."""

from typing import Any

from torch import nn

from vllm_lora.layers.attention import Attention, window_of
from vllm_lora.models.llama import LlamaAttention, LlamaBlock, LlamaForCausalLM, LlamaMLP


class MistralForCausalLM(LlamaForCausalLM):
    def block(self, config: Any, layer: int) -> nn.Module:
        attention = Attention(config, layer, window=window_of(config, layer))
        return LlamaBlock(config, LlamaAttention(config, attention), LlamaMLP(config))
