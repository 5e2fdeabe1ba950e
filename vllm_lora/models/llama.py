"""Llama, and the models that share its architecture."""

from typing import Any

from torch import Tensor, nn

from vllm_lora import checks
from vllm_lora.models.attention import Attention
from vllm_lora.models.batch import Batch
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.layers import Embedding, Head, Linear, RMSNorm
from vllm_lora.models.rotary import Rotary


class LlamaAttention(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % kv_heads:
            checks.reject("num_key_value_heads", kv_heads, f"a divisor of the {heads} heads")
        q_size, kv_size = heads * config.head_dim, kv_heads * config.head_dim
        parts = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = Linear(config.hidden_size, parts, config.attention_bias)
        self.attention = Attention(layer, kv_heads, config.head_dim)
        self.o_proj = Linear(q_size, config.hidden_size, config.attention_bias)

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        return self.o_proj(self.attention(self.qkv_proj(x, batch), cos_sin, batch), batch)


class LlamaMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        checks.choice("hidden_act", config.hidden_act, ("silu", "swish"))
        parts = {"gate_proj": config.intermediate_size, "up_proj": config.intermediate_size}
        self.gate_up_proj = Linear(config.hidden_size, parts, config.mlp_bias)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj(batch.ops.silu_and_mul(self.gate_up_proj(x, batch)), batch)


class LlamaBlock(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = LlamaAttention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = LlamaMLP(config)

    def forward(
        self, residual: Tensor, update: Tensor | None, cos_sin: Tensor, batch: Batch
    ) -> Tensor:
        """Each norm adds the previous update to `residual`; returns the update still to add."""
        update = self.self_attn(self.input_layernorm(residual, update, batch), cos_sin, batch)
        return self.mlp(self.post_attention_layernorm(residual, update, batch), batch)


class LlamaModel(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.rotary = Rotary(config, config.head_dim)
        self.layers = nn.ModuleList(LlamaBlock(config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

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
        self.model = LlamaModel(config)
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)
