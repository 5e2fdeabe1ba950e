"""GPT-2: learned positions, layer norms, and weights stored as [in, out]."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from vllm_lora import checks
from vllm_lora.layers.activation import Activation
from vllm_lora.layers.attention import Attention
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.embedding import Embedding, Head
from vllm_lora.layers.linear import Linear
from vllm_lora.layers.norm import LayerNorm
from vllm_lora.models.causal_lm import CausalLM


class GPT2Attention(nn.Module):
    tensor_parallel = "c_attn", "attention", "c_proj"

    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        size = config.n_embd
        if size % config.n_head:
            checks.invalid("n_head", config.n_head, f"a divisor of n_embd, {size}")
        scale = (size // config.n_head) ** -0.5 if config.scale_attn_weights else 1
        if config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        self.c_attn = Linear(size, 3 * size, True, transposed=True)
        # Not the config whole: transformers' GPT-2 ignores head_dim and num_key_value_heads.
        heads = SimpleNamespace(hidden_size=size, num_attention_heads=config.n_head)
        self.attention = Attention(heads, layer, scale=scale)
        self.c_proj = Linear(size, size, True, transposed=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.c_proj(self.attention(self.c_attn(x, batch), None, batch), batch)


class GPT2MLP(nn.Module):
    tensor_parallel = "c_fc", "activation", "c_proj"

    def __init__(self, config: Any) -> None:
        super().__init__()
        inner_size = config.n_inner or 4 * config.n_embd
        self.c_fc = Linear(config.n_embd, inner_size, True, transposed=True)
        self.activation = Activation(config, "activation_function")
        self.c_proj = Linear(inner_size, config.n_embd, True, transposed=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.c_proj(self.activation(self.c_fc(x, batch), batch), batch)


class GPT2Block(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.ln_1 = LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = GPT2Attention(config, layer)
        self.ln_2 = LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = GPT2MLP(config)

    def forward(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        update = self.attn(self.ln_1(residual, update, batch), batch)
        return self.mlp(self.ln_2(residual, update, batch), batch)


class GPT2Model(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.wte = Embedding(config.vocab_size, config.n_embd)
        self.wpe = Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(GPT2Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, batch: Batch) -> Tensor:
        residual = self.wte(batch.token_ids, batch).add_(self.wpe(batch.positions, batch))
        update = None
        for block in self.h:
            update = block(residual, update, batch)
        return self.ln_f(residual, update, batch)


class GPT2LMHeadModel(CausalLM):
    default_lora_targets = ("c_attn",)

    def __init__(self, config: Any) -> None:
        super().__init__()
        if getattr(config, "add_cross_attention", False):
            checks.unsupported("add_cross_attention", "There is no encoder to attend to.")
        self.transformer = GPT2Model(config)
        self.lm_head = Head(config.n_embd, config.vocab_size, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        return self.transformer(batch)
