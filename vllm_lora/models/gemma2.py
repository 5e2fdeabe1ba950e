"""Gemma 2: a norm on both sides of attention and of the MLP, soft caps, and a window in every
other layer. Its norms store their weights less one."""

from typing import Any

from torch import Tensor, nn

from vllm_lora import checks
from vllm_lora.layers.attention import Attention, window_of
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.embedding import Head
from vllm_lora.layers.norm import RMSNorm
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.llama import LlamaAttention, LlamaMLP, LlamaModel


class Gemma2Block(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        attention = Attention(
            config,
            layer,
            scale=checks.positive("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5,
            window=window_of(config, layer),
            soft_cap=config.attn_logit_softcapping,
        )
        size, eps, bias = config.hidden_size, config.rms_norm_eps, config.attention_bias
        self.input_layernorm = RMSNorm(size, eps, offset=1)
        self.self_attn = LlamaAttention(config, attention, qkv_bias=bias, o_bias=bias)
        self.post_attention_layernorm = RMSNorm(size, eps, offset=1)
        self.pre_feedforward_layernorm = RMSNorm(size, eps, offset=1)
        self.mlp = LlamaMLP(config, activation="hidden_activation")
        self.post_feedforward_layernorm = RMSNorm(size, eps, offset=1)

    def forward(
        self, residual: Tensor, update: Tensor | None, cos_sin: Tensor, batch: Batch
    ) -> Tensor:
        update = self.self_attn(self.input_layernorm(residual, update, batch), cos_sin, batch)
        update = self.post_attention_layernorm(update, None, batch)
        update = self.mlp(self.pre_feedforward_layernorm(residual, update, batch), batch)
        return self.post_feedforward_layernorm(update, None, batch)


class Gemma2ForCausalLM(CausalLM):
    default_lora_targets = ("q_proj", "v_proj")

    def __init__(self, config: Any) -> None:
        super().__init__()
        if getattr(config, "use_bidirectional_attention", False):
            checks.unsupported(
                "use_bidirectional_attention", "Only causal attention is implemented."
            )
        size, tied = config.hidden_size, config.tie_word_embeddings
        blocks = (Gemma2Block(config, layer) for layer in range(config.num_hidden_layers))
        self.model = LlamaModel(config, blocks, embedding_scale=size**0.5, norm_offset=1)
        self.lm_head = Head(
            size, config.vocab_size, tied=tied, soft_cap=config.final_logit_softcapping
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)
