"""The layers that architectures are built from. Adapters are applied here and nowhere else.

A layer is built with shapes only; `load` fills it. Its place in the module tree is its name in
the checkpoint.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from vllm_lora.models.batch import Batch
from vllm_lora_kernels.ops import Ops, Slices


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        """In the serving type. It may be a view of a file: copy it."""

    def vector(self, name: str, size: int) -> Tensor:
        """In fp32, on the device."""


class LinearShape(NamedTuple):
    in_features: int
    out_features: int


class Linear(nn.Module):
    """One projection, or several that share their input, named as the checkpoint names them."""

    def __init__(self, in_features: int, outputs: int | Mapping[str, int], bias: bool) -> None:
        super().__init__()
        self._in_features, self._outputs, self._has_bias = in_features, outputs, bias

    def parts(self, path: str) -> dict[str, LinearShape]:
        """The checkpoint's modules that this layer, found at `path`, stands for."""
        if isinstance(self._outputs, int):
            return {path: LinearShape(self._in_features, self._outputs)}
        parent = path.rpartition(".")[0]
        return {
            f"{parent}.{name}": LinearShape(self._in_features, width)
            for name, width in self._outputs.items()
        }

    def load(self, path: str, source: WeightSource, ops: Ops, first_module: int) -> None:
        widths = {name: shape.out_features for name, shape in self.parts(path).items()}
        matrices = [
            source.matrix(f"{name}.weight", n, self._in_features) for name, n in widths.items()
        ]
        self._weight = ops.pack(torch.cat(matrices))
        self._bias = None
        if self._has_bias:
            biases = [source.vector(f"{name}.bias", n) for name, n in widths.items()]
            self._bias = torch.cat(biases).to(ops.activation_type)
        self._slices = Slices(first_module, np.cumsum([0, *widths.values()]))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return batch.ops.project(x, self._weight, self._bias, self._slices, batch.lora_plan)


class Embedding(nn.Module):
    weight: Any

    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.shape = vocab_size, hidden_size

    def forward(self, batch: Batch) -> Tensor:
        return batch.ops.embed(batch.token_ids, self.weight)


class Head(nn.Module):
    weight: Any

    def __init__(self, tied: bool) -> None:
        super().__init__()
        self.tied = tied

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return batch.ops.linear(hidden, self.weight, None)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self._size, self._eps = size, eps

    def load(self, path: str, source: WeightSource) -> None:
        self._weight = source.vector(f"{path}.weight", self._size)

    def forward(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Adds `update` to `residual` in place, and normalises the sum."""
        return batch.ops.rms_norm(residual, update, self._weight, self._eps)


class Attention(nn.Module):
    """Rotary, causal, grouped-query attention over this layer's part of the paged cache."""

    def __init__(self, layer: int, num_kv_heads: int, head_size: int) -> None:
        super().__init__()
        self._layer, self.num_kv_heads, self.head_size = layer, num_kv_heads, head_size

    def forward(self, qkv: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        ops, cache = batch.ops, batch.kv_caches[self._layer]
        ops.write_kv(qkv, cos_sin, cache, batch.attention_plan)
        return ops.attention(qkv, cache, batch.attention_plan, self.head_size**-0.5)


class CausalLM(nn.Module):
    """An architecture: built from a transformers config, `forward(batch)` gives [T, hidden]."""

    default_lora_targets: ClassVar[tuple[str, ...]]  # PEFT's, for a config that names none.
    lm_head: Head

    def layers_of(self, kind: type[Any]) -> dict[str, Any]:
        return {path: layer for path, layer in self.named_modules() if isinstance(layer, kind)}

    def linear_modules(self) -> dict[str, LinearShape]:
        """What an adapter can target. A module's place in this order is its index in kernels."""
        return {
            name: shape
            for path, layer in self.layers_of(Linear).items()
            for name, shape in layer.parts(path).items()
        }

    def load(self, source: WeightSource, ops: Ops) -> None:
        self._load_embedding_and_head(source, ops)
        first_module = 0
        for path, linear in self.layers_of(Linear).items():
            linear.load(path, source, ops, first_module)
            first_module += len(linear.parts(path))
        for path, norm in self.layers_of(RMSNorm).items():
            norm.load(path, source)

    def _load_embedding_and_head(self, source: WeightSource, ops: Ops) -> None:
        [(path, embedding)] = self.layers_of(Embedding).items()
        names = [f"{path}.weight", "lm_head.weight"]
        if self.lm_head.tied:  # Either name may hold the shared matrix.
            names = [name for name in names if name in source] or names[:1]
        tables = [source.matrix(name, *embedding.shape) for name in names]
        embedding.weight = self.lm_head.weight = ops.pack(tables[0])
        # As in transformers, a head that was saved with its own values is not tied.
        if len(tables) == 2 and not (self.lm_head.tied and torch.equal(*tables)):
            self.lm_head.weight = ops.pack(tables[1])
