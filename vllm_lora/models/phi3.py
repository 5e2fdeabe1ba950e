"""Phi-3 and Phi-4: Llama with a sliding window and partial rotary embedding. The checkpoint
itself fuses `qkv_proj` and `gate_up_proj`, so an adapter has one pair of factors for each."""

from typing import Any

from torch import Tensor

from vllm_lora.layers.attention import Attention
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.embedding import Head
from vllm_lora.layers.linear import Linear
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.llama import LlamaAttention, LlamaBlock, LlamaMLP, LlamaModel


class Phi3Attention(LlamaAttention):
    def __init__(self, config: Any, layer: int) -> None:
        attention = Attention(config, layer, window=config.sliding_window)
        super().__init__(config, attention)
        self.qkv_proj = Linear(config.hidden_size, attention.q_size + 2 * attention.kv_size, False)


class Phi3MLP(LlamaMLP):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gate_up_proj = Linear(config.hidden_size, 2 * config.intermediate_size, False)


class Phi3ForCausalLM(CausalLM):
    default_lora_targets = ()  # PEFT has none.

    def __init__(self, config: Any) -> None:
        super().__init__()
        blocks = (
            LlamaBlock(config, Phi3Attention(config, layer), Phi3MLP(config))
            for layer in range(config.num_hidden_layers)
        )
        self.model = LlamaModel(config, blocks, partial_rotary=True)
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)
