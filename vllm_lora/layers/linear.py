"""The linear layer, where plain LoRA is applied."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from vllm_lora.layers.base import Layer, ModuleSpec, WeightSource
from vllm_lora.layers.batch import Batch, in_torch
from vllm_lora.layers.overrides import override_product, overrides_of
from vllm_lora_kernels.ops import Ops, Slices


class Linear(Layer):
    """A linear layer: one projection, or several fused, under the checkpoint's names."""

    def __init__(
        self,
        in_features: int,
        outputs: int | Mapping[str, int],
        bias: bool,
        *,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self._outputs = in_features, outputs
        self._has_bias, self._is_transposed = bias, transposed

    def module_specs(self, path: str) -> dict[str, ModuleSpec]:
        parent, dot, own_name = path.rpartition(".")
        widths = {own_name: self._outputs} if isinstance(self._outputs, int) else self._outputs
        specs, first = {}, 0
        for name, width in widths.items():
            specs[parent + dot + name] = ModuleSpec(
                path, "linear", self.in_features, width, self._has_bias, first, self._is_transposed
            )
            first += width
        return specs

    def load(self, source: WeightSource, ops: Ops, first_module: int) -> None:
        specs, matrices = self.module_specs(self.path), []
        for name, spec in specs.items():
            shard = self.shard.within(spec.first_output, spec.out_features)
            rows, columns = spec.weight_shape
            matrix = source.matrix(f"{name}.weight", rows, columns, shard, spec.is_transposed)
            matrices.append(matrix.T if spec.is_transposed else matrix)
        self._weight = ops.pack(torch.cat(matrices).contiguous())
        self._bias = None
        if self._has_bias:
            biases = [source.vector(f"{name}.bias", s.out_features) for name, s in specs.items()]
            if self.shard.holds_bias:
                self._bias = self.shard.of_outputs(torch.cat(biases)).to(ops.activation_type)
        self._slices = Slices(first_module, np.cumsum([0, *map(len, matrices)]))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        y = batch.ops.project(x, self._weight, self._bias, self._slices, batch.lora_plan)
        if batch.has_own_matrices:
            in_torch(self._apply_own_matrices, y, x, batch)
        if batch.has_own_vectors:
            batch.ops.apply_vectors(y, self._bias, self.number, batch.vector_plan)
        if self.shard.inputs:
            in_torch(self.shard.group.all_reduce, y)
        return y

    def _apply_own_matrices(self, y: Tensor, x: Tensor, batch: Batch) -> None:
        for segment, override in overrides_of(self.path, batch.overridden):
            rows = slice(segment.start, segment.stop)
            bias = self._bias if override.rows else None  # Replaced outputs would lose it.
            if bias is not None:
                y[rows].sub_(bias)
            override_product(y[rows], x[rows], override, segment, batch.ops)
            if bias is not None:
                y[rows].add_(bias)
