"""What both stand-ins share: reading a checkpoint, and a decoder with a KV cache for each slot."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
ATTENTION = *QKV, "self_attn.o_proj"
MLP = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"


def require(condition, message, error=ValueError):
    if not condition:
        raise error(message)


def check_integers(name, tensor, shape, limit):
    require(tensor.dtype in (torch.int32, torch.int64), f"{name} has dtype {tensor.dtype}")
    require(tensor.shape == shape, f"{name} has shape {tuple(tensor.shape)}, not {tuple(shape)}")
    require(tensor.min() >= 0 and tensor.max() < limit, f"{name} is outside [0, {limit})")


def check_batch(input_ids, positions, slots, vocab_size, max_length, num_slots):
    require(input_ids.ndim == 2 and input_ids.numel(), "input_ids must have rows and columns")
    check_integers("input_ids", input_ids, input_ids.shape, vocab_size)
    check_integers("a position", positions, input_ids.shape, max_length)
    check_integers("a slot", slots, input_ids.shape[:1], num_slots)
    require(len(slots.unique()) == len(slots), "a slot is repeated")


def snapshot(**tensors):
    return {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}


def config_fields(hf_config):
    """As Transformers 4 spells them, since that is what the SDK is written for."""
    fields = hf_config.to_dict()
    if rope := dict(fields.pop("rope_parameters", None) or {}):
        fields["rope_theta"] = rope.pop("rope_theta")
        fields["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
    return fields


def rope_type(scaling):
    return scaling.get("rope_type", scaling.get("type")) if scaling else "default"


def read_tensors(path):
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=True)


def read_checkpoint(folder):
    for name in "model.safetensors", "pytorch_model.bin":
        index = Path(folder, f"{name}.index.json")
        if Path(folder, name).is_file():
            files = [name]
        elif index.is_file():
            files = set(json.loads(index.read_text())["weight_map"].values())
        else:
            continue
        tensors = {}
        for file in files:
            shard = read_tensors(Path(folder, file))
            require(not shard.keys() & tensors.keys(), f"{file} repeats a tensor of another shard")
            tensors |= shard
        return {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
    raise FileNotFoundError(f"{folder} holds no checkpoint")


@dataclass
class Architecture:
    """All that a graph takes from a model's config. Whatever else is there has no effect."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    hidden_act: str
    head_dim: int
    rope_scaling: dict | None = None
    window: int | None = None
    biased: tuple = ()
    normalises_heads: bool = False

    @classmethod
    def of(cls, config, **choices):
        choices.setdefault("head_dim", config.hidden_size // config.num_attention_heads)
        require(choices["head_dim"] is not None, "head_dim is None", TypeError)
        always_read = [name for name in cls.__annotations__ if not hasattr(cls, name)]
        read = {name: getattr(config, name) for name in always_read if name not in choices}
        return cls(**read, **choices)

    def shapes(self):
        hidden, inner = self.hidden_size, self.intermediate_size
        q, kv = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        sizes = [(q, hidden), (kv, hidden), (kv, hidden), (hidden, q)]
        sizes += [(inner, hidden), (inner, hidden), (hidden, inner)]
        linears = dict(zip(ATTENTION + MLP, sizes, strict=True))
        norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,))
        if self.normalises_heads:
            norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (self.head_dim,))
        layer = {f"{name}.weight": shape for name, shape in (linears | norms).items()}
        layer |= {f"{name}.bias": linears[name][:1] for name in self.biased}
        shapes = dict.fromkeys(["embed_tokens.weight", "lm_head.weight"], (self.vocab_size, hidden))
        for index in range(self.num_hidden_layers):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes | {"norm.weight": (hidden,)}

    def select(self, tensors, dtype):
        """The tensors that the graph has a place for, rounded to `dtype`."""
        shapes = self.shapes()
        for name, shape in shapes.items():
            require(name in tensors, f"the checkpoint lacks {name}", RuntimeError)
            require(tensors[name].shape == shape, f"{name} is not of shape {shape}", RuntimeError)
        return {name: tensors[name].to(dtype, copy=True) for name in shapes}

    def rotation(self):
        """The angle per position of each pair, and the factor on sines and cosines."""
        if rope_type(self.rope_scaling) == "default":
            return self.rope_theta ** -(torch.arange(0, self.head_dim, 2) / self.head_dim), 1.0
        config = LlamaConfig(
            hidden_size=self.head_dim,
            num_attention_heads=1,
            max_position_embeddings=self.max_position_embeddings,
            rope_theta=self.rope_theta,
            rope_scaling=dict(self.rope_scaling),
        )
        return ROPE_INIT_FUNCTIONS[rope_type(self.rope_scaling)](config, "cpu")


class Decoder:
    """`weights` may hold `<module>.lora_A` and `<module>.lora_B`, stacked by adapter index."""

    def __init__(self, architecture, weights, max_length):
        self.architecture = a = architecture
        self.caches = {}  # By slot. One that was never used holds nothing that could be spoiled.
        self._cache_shape = a.num_hidden_layers, 2, a.num_key_value_heads, max_length, a.head_dim
        self._weights = {name: tensor.float() for name, tensor in weights.items()}
        self._frequencies, self._amplitude = a.rotation()
        self._activation = ACT2FN[a.hidden_act]

    def prefill(self, slot, tokens, positions, adapter=None, window=None):
        self.caches.pop(slot, None)
        return self._run(slot, tokens, positions, 0, adapter, window or self.architecture.window)

    def decode(self, slot, token, position, adapter=None, column=None):
        column = position if column is None else column
        return self._run(slot, [token], [position], column, adapter, self.architecture.window)

    def _run(self, slot, tokens, positions, start, adapter, window):
        """Fills the slot's columns from `start` on, and returns the last token's logits."""
        a, stop = self.architecture, start + len(tokens)
        if slot not in self.caches:
            self.caches[slot] = torch.zeros(self._cache_shape)
        distance = torch.arange(start, stop)[:, None] - torch.arange(stop)
        visible = (distance >= 0) & (distance < (window or stop))
        angles = (torch.tensor(positions)[:, None] * self._frequencies).repeat(1, 2)
        cos, sin = angles.cos() * self._amplitude, angles.sin() * self._amplitude

        def linear(x, name):
            y = F.linear(x, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))
            if adapter is None or f"{name}.lora_A" not in self._weights:
                return y
            down, up = (self._weights[f"{name}.lora_{half}"][adapter] for half in "AB")
            return y + x @ down.T @ up.T

        def norm(x, name):
            return F.rms_norm(x, x.shape[-1:], self._weights[f"{name}.weight"], a.rms_norm_eps)

        def rotate(x):
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

        x = self._weights["embed_tokens.weight"][torch.tensor(tokens)]
        for index, (keys, values) in enumerate(self.caches[slot]):
            at = f"layers.{index}."
            h = norm(x, at + "input_layernorm")
            q, k, v = (linear(h, at + n).unflatten(1, (-1, a.head_dim)).swapaxes(0, 1) for n in QKV)
            if a.normalises_heads:
                q, k = norm(q, at + "self_attn.q_norm"), norm(k, at + "self_attn.k_norm")
            keys[:, start:stop], values[:, start:stop] = rotate(k), v
            h = F.scaled_dot_product_attention(
                rotate(q)[None],
                keys[None, :, :stop],
                values[None, :, :stop],
                visible,
                enable_gqa=True,
            )
            x = x + linear(h[0].swapaxes(0, 1).flatten(1), at + "self_attn.o_proj")
            h = norm(x, at + "post_attention_layernorm")
            h = self._activation(linear(h, at + "mlp.gate_proj")) * linear(h, at + "mlp.up_proj")
            x = x + linear(h, at + "mlp.down_proj")
        return linear(norm(x[-1], "norm"), "lm_head")
