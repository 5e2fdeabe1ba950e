"""Phi-1, Phi-1.5 and Phi-2: attention and the MLP side by side, biases throughout, and partial
rotary embedding. Their attention scores can pass fp16's range, and every kernel keeps them in fp32.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor, nn

from vllm_lora import checks
from vllm_lora.layers.activation import Activation
from vllm_lora.layers.attention import Attention
from vllm_lora.layers.base import WeightSource
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.embedding import Embedding, Head
from vllm_lora.layers.linear import Linear
from vllm_lora.layers.norm import LayerNorm
from vllm_lora.layers.rotary import Rotary
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora_kernels.ops import Ops


class PhiAttention(nn.Module):
    tensor_parallel = "qkv_proj", "attention", "dense"

    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.attention = attention = Attention(config, layer)
        q_size, kv_size = attention.q_size, attention.kv_size
        widths = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = Linear(config.hidden_size, widths, True)
        self.dense = Linear(q_size, config.hidden_size, True)
        self._normalises_heads = config.qk_layernorm
        if config.qk_layernorm:
            self.q_layernorm = LayerNorm(attention.head_size, config.layer_norm_eps)
            self.k_layernorm = LayerNorm(attention.head_size, config.layer_norm_eps)

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv_proj(x, batch)
        if self._normalises_heads:
            self.attention.normalise_heads(qkv, self.q_layernorm, self.k_layernorm, batch)
        return self.dense(self.attention(qkv, cos_sin, batch), batch)


class PhiMLP(nn.Module):
    tensor_parallel = "fc1", "activation", "fc2"

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.fc1 = Linear(config.hidden_size, config.intermediate_size, True)
        self.activation = Activation(config, "hidden_act")
        self.fc2 = Linear(config.intermediate_size, config.hidden_size, True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.fc2(self.activation(self.fc1(x, batch), batch), batch)


class PhiBlock(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.input_layernorm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = PhiAttention(config, layer)
        self.mlp = PhiMLP(config)

    def forward(
        self, residual: Tensor, update: Tensor | None, cos_sin: Tensor, batch: Batch
    ) -> Tensor:
        x = self.input_layernorm(residual, update, batch)
        return self.self_attn(x, cos_sin, batch).add_(self.mlp(x, batch))


class PhiModel(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.rotary = Rotary(config, partial=True)
        self.layers = nn.ModuleList(PhiBlock(config, i) for i in range(config.num_hidden_layers))
        self.final_layernorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, batch: Batch) -> Tensor:
        residual, update = self.embed_tokens(batch.token_ids, batch), None
        cos_sin = self.rotary.cos_sin(batch.positions)
        for block in self.layers:
            update = block(residual, update, cos_sin, batch)
        return self.final_layernorm(residual, update, batch)


class PhiForCausalLM(CausalLM):
    default_lora_targets = ("q_proj", "v_proj", "fc1", "fc2")

    def __init__(self, config: Any) -> None:
        super().__init__()
        if config.model_type in ("phi-msft", "mixformer-sequential"):
            _refuse_older_release(f"model_type {config.model_type!r}, with layers named Wqkv")
        self.model = PhiModel(config)
        tied = config.tie_word_embeddings
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied=tied, bias=True)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)

    def load(self, source: WeightSource, ops: Ops) -> None:
        if any(f"{block}.mixer.Wqkv.weight" in source for block in ("transformer.h.0", "layers.1")):
            _refuse_older_release("tensors named Wqkv")
        super().load(source, ops)

    def older_names(self) -> list[Mapping[str, tuple[str, ...]]]:
        layers = range(len(self.model.layers))
        return [
            _names("transformer.embd", [f"transformer.h.{i}" for i in layers], "lm_head"),
            # The first release numbered the embedding and the head as layers too.
            _names("layers.0", [f"layers.{i + 1}" for i in layers], f"layers.{len(layers) + 1}"),
        ]


def _names(embedding: str, blocks: list[str], head: str) -> dict[str, tuple[str, ...]]:
    names: dict[str, tuple[str, ...]] = {
        f"{embedding}.wte": ("model.embed_tokens",),
        f"{head}.ln": ("model.final_layernorm",),
        f"{head}.linear": ("lm_head",),
    }
    in_block = {
        "ln": ["input_layernorm"],
        # Its rows are all the queries, then all the keys, then all the values.
        "mixer.Wqkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "mixer.out_proj": ["self_attn.dense"],
        "mlp.fc1": ["mlp.fc1"],
        "mlp.fc2": ["mlp.fc2"],
    }
    for index, block in enumerate(blocks):
        for older, current in in_block.items():
            names[f"{block}.{older}"] = tuple(f"model.layers.{index}.{name}" for name in current)
    return names


def _refuse_older_release(evidence: str) -> NoReturn:
    checks.unsupported(
        f"A checkpoint from Phi's older release ({evidence})",
        "Use the model's current revision, which also serves adapters made on the older one.",
    )
