"""Llama. Its relatives subclass it, and assemble their blocks from its parts."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from vllm_lora.layers.activation import Activation
from vllm_lora.layers.attention import Attention
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.embedding import Embedding, Head
from vllm_lora.layers.linear import Linear
from vllm_lora.layers.norm import RMSNorm
from vllm_lora.layers.rotary import Rotary
from vllm_lora.models.causal_lm import CausalLM


class LlamaAttention(nn.Module):
    tensor_parallel = "qkv_proj", "attention", "o_proj"

    def __init__(
        self, config: Any, attention: Attention, *, qkv_bias: bool = False, o_bias: bool = False
    ) -> None:
        super().__init__()
        q_size, kv_size = attention.q_size, attention.kv_size
        widths = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = Linear(config.hidden_size, widths, qkv_bias)
        self.attention = attention
        self.o_proj = Linear(q_size, config.hidden_size, o_bias)

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        return self.o_proj(self.attention(self.qkv_proj(x, batch), cos_sin, batch), batch)


class LlamaMLP(nn.Module):
    tensor_parallel = "gate_up_proj", "activation", "down_proj"

    def __init__(self, config: Any, *, bias: bool = False, activation: str = "hidden_act") -> None:
        super().__init__()
        widths = {"gate_proj": config.intermediate_size, "up_proj": config.intermediate_size}
        self.gate_up_proj = Linear(config.hidden_size, widths, bias)
        self.activation = Activation(config, activation, gated=True)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj(self.activation(self.gate_up_proj(x, batch), batch), batch)


class LlamaBlock(nn.Module):
    def __init__(self, config: Any, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def forward(
        self, residual: Tensor, update: Tensor | None, cos_sin: Tensor, batch: Batch
    ) -> Tensor:
        """Run the block. Each norm adds `update` to `residual`; returns the one still to add."""
        update = self.self_attn(self.input_layernorm(residual, update, batch), cos_sin, batch)
        return self.mlp(self.post_attention_layernorm(residual, update, batch), batch)


class LlamaModel(nn.Module):
    def __init__(
        self,
        config: Any,
        blocks: Iterable[nn.Module],
        *,
        partial_rotary: bool = False,
        embedding_scale: float = 1,
        norm_offset: float = 0,
    ) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, scale=embedding_scale)
        self.rotary = Rotary(config, partial=partial_rotary)
        self.layers = nn.ModuleList(blocks)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, offset=norm_offset)

    def forward(self, batch: Batch) -> Tensor:
        residual, update = self.embed_tokens(batch.token_ids, batch), None
        cos_sin = self.rotary.cos_sin(batch.positions)
        for block in self.layers:
            update = block(residual, update, cos_sin, batch)
        return self.norm(residual, update, batch)


class LlamaForCausalLM(CausalLM):
    default_lora_targets = ("q_proj", "v_proj")

    def __init__(self, config: Any) -> None:
        super().__init__()
        blocks = (self.block(config, layer) for layer in range(config.num_hidden_layers))
        self.model = LlamaModel(config, blocks)
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied=config.tie_word_embeddings)

    def block(self, config: Any, layer: int) -> nn.Module:
        bias = config.attention_bias
        self_attn = LlamaAttention(config, Attention(config, layer), qkv_bias=bias, o_bias=bias)
        return LlamaBlock(config, self_attn, LlamaMLP(config, bias=config.mlp_bias))

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)
