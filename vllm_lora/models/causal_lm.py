"""The base class of every architecture: its modules by name, and weight loading."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from vllm_lora.layers.base import Layer, ModuleSpec, WeightSource
from vllm_lora.layers.embedding import Embedding, Head
from vllm_lora.layers.linear import Linear
from vllm_lora.layers.norm import Norm
from vllm_lora.layers.overrides import HEAD
from vllm_lora_kernels.ops import Ops


class CausalLM(nn.Module):
    """A decoder-only model, built from a transformers config. `forward(batch)` gives [T, hidden].

    Its first `Embedding` is that of the tokens.
    """

    default_lora_targets: ClassVar[tuple[str, ...]] = ()  # PEFT's, for a config that names none.
    lm_head: Head

    def older_names(self) -> list[Mapping[str, tuple[str, ...]]]:
        """The module names of the architecture's earlier releases, for adapters made on them. Each
        maps to the modules here whose outputs, side by side, are its own."""
        return []

    @property
    def token_embedding(self) -> str:
        return next(iter(self.layers_of(Embedding)))

    @property
    def backbone(self) -> str:
        """The prefix, such as "model.", that names lack if they were saved without the head."""
        outermost, dot, _ = self.token_embedding.partition(".")
        return outermost + dot if dot else ""

    def layers_of(self, kind: type[Any]) -> dict[str, Any]:
        return {path: layer for path, layer in self.named_modules() if isinstance(layer, kind)}

    def module_specs(self) -> dict[str, ModuleSpec]:
        """Every module of the checkpoint that has weights."""
        layers = self.layers_of(Layer).items()
        return {
            name: spec for path, layer in layers for name, spec in layer.module_specs(path).items()
        }

    def linear_modules(self) -> dict[str, tuple[int, int]]:
        """This rank's (in, out) of each module that the LoRA kernels serve, in their order."""
        shapes = {}
        for path, layer in self.layers_of(Linear).items():
            for name, spec in layer.module_specs(path).items():
                shard, width = layer.shard, spec.out_features
                outputs = shard.within(spec.first_output, width).count_outputs(width)
                shapes[name] = shard.count_inputs(spec.in_features), outputs
        return shapes

    def load(self, source: WeightSource, ops: Ops) -> None:
        for number, (path, layer) in enumerate(self.layers_of(Layer).items()):
            layer.path, layer.number = path, number
        (path, tokens), *others = self.layers_of(Embedding).items()
        self._load_embedding_and_head(path, tokens, source, ops)
        for path, embedding in others:
            embedding.weight = ops.pack(source.matrix(f"{path}.weight", *embedding.shape))
        first_module = 0
        for linear in self.layers_of(Linear).values():
            linear.load(source, ops, first_module)
            first_module += len(linear.module_specs(linear.path))
        for norm in self.layers_of(Norm).values():
            norm.load(source)

    def _load_embedding_and_head(
        self, path: str, embedding: Embedding, source: WeightSource, ops: Ops
    ) -> None:
        head, names = self.lm_head, [f"{path}.weight", f"{HEAD}.weight"]
        if head.tied:  # Either name may hold the shared matrix.
            names = [name for name in names if name in source] or names[:1]
        tables = [source.matrix(name, *embedding.shape, embedding.shard, True) for name in names]
        embedding.weight = head.weight = ops.pack(tables[0])
        # As in transformers, a head that was saved with its own values is not tied.
        if len(tables) == 2 and not (head.tied and torch.equal(*tables)):
            head.weight = ops.pack(tables[1])
        if head.spec.has_bias:
            bias = source.vector(f"{HEAD}.bias", head.spec.out_features)
            head.bias = bias if head.shard.holds_bias else None
