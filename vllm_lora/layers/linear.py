"""The linear layer, where plain LoRA is applied."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from vllm_lora.layers.base import Layer, ModuleSpec, WeightSource
from vllm_lora.layers.batch import Batch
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
        if batch.overridden:
            for segment, override in overrides_of(self.path, batch.overridden):
                rows = slice(segment.start, segment.stop)
                own, bias = y[rows], self._bias if override.needs_bare_product else None
                if bias is not None:
                    own.sub_(bias)
                override_product(own, x[rows], bias, override, segment, batch.ops)
        if self.shard.inputs:
            self.shard.group.all_reduce(y)
        return y
