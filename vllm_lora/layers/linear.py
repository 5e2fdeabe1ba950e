"""The linear layer, where plain LoRA is applied."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from vllm_lora.layers.base import Layer, Part, WeightSource
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.overrides import change_product, changes_to
from vllm_lora_kernels.ops import Ops, Slices


class Linear(Layer):
    """One projection, or several that share their input, named as the checkpoint names them."""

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

    def parts(self, path: str) -> dict[str, Part]:
        parent, dot, own_name = path.rpartition(".")
        widths = {own_name: self._outputs} if isinstance(self._outputs, int) else self._outputs
        parts, first = {}, 0
        for name, width in widths.items():
            fields = self.in_features, width, self._has_bias, first, self._is_transposed
            parts[parent + dot + name] = Part(path, "linear", *fields)
            first += width
        return parts

    def load(self, source: WeightSource, ops: Ops, first_module: int) -> None:
        parts, matrices = self.parts(self.path), []
        for name, part in parts.items():
            share = self.share.within(part.first_output, part.out_features)
            rows, columns = part.weight_shape
            matrix = source.matrix(f"{name}.weight", rows, columns, share, part.is_transposed)
            matrices.append(matrix.T if part.is_transposed else matrix)
        self._weight = ops.pack(torch.cat(matrices).contiguous())
        self._bias = None
        if self._has_bias:
            biases = [source.vector(f"{name}.bias", p.out_features) for name, p in parts.items()]
            if self.share.holds_bias:
                self._bias = self.share.of_outputs(torch.cat(biases)).to(ops.activation_type)
        self._slices = Slices(first_module, np.cumsum([0, *map(len, matrices)]))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        y = batch.ops.project(x, self._weight, self._bias, self._slices, batch.lora_plan)
        if batch.changed:
            for segment, change in changes_to(self.path, batch.changed):
                rows = slice(segment.start, segment.stop)
                own, bias = y[rows], self._bias if change.needs_bare_product else None
                if bias is not None:
                    own.sub_(bias)
                change_product(own, x[rows], bias, change, segment, batch.ops)
        if self.share.inputs:
            self.share.rank.add_up(y)
        return y
