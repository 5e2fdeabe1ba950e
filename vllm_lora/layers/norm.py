"""RMSNorm and LayerNorm, each fused with the residual add."""

from typing import Any

from torch import Tensor

from vllm_lora.layers.base import Layer, ModuleSpec, WeightSource
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.overrides import overrides_of, own_or
from vllm_lora_kernels.ops import Ops


class Norm(Layer):
    _bias: Tensor | None = None

    def __init__(self, size: int, eps: float, has_bias: bool, offset: float) -> None:
        super().__init__()
        self._size, self._eps, self._has_bias, self._offset = size, eps, has_bias, offset

    def module_specs(self, path: str) -> dict[str, ModuleSpec]:
        spec = ModuleSpec(path, "norm", self._size, self._size, self._has_bias)
        return {path: spec._replace(weight_offset=self._offset)}

    def load(self, source: WeightSource) -> None:
        self._weight = source.vector(f"{self.path}.weight", self._size) + self._offset
        if self._has_bias:
            self._bias = source.vector(f"{self.path}.bias", self._size)

    def forward(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Adds `update` to the fp32 `residual` in place, and normalises the sum. A token may have
        several rows, as when each head is normalised."""
        y = self._normalise(batch.ops, residual, update, self._weight, self._bias)
        if batch.overridden:
            each = len(y) // len(batch.token_ids)
            for segment, override in overrides_of(self.path, batch.overridden):
                rows = slice(segment.start * each, segment.stop * each)
                weight = own_or(self._weight, override.norm_weight, segment, y)
                bias = own_or(self._bias, override.bias, segment, y)
                y[rows] = self._normalise(batch.ops, residual[rows], None, weight, bias)
        return y

    def _normalise(
        self, ops: Ops, x: Tensor, update: Tensor | None, weight: Any, bias: Any
    ) -> Tensor:
        raise NotImplementedError


class RMSNorm(Norm):
    """x / rms(x) * (weight + offset)."""

    def __init__(self, size: int, eps: float, *, offset: float = 0) -> None:
        super().__init__(size, eps, False, offset)

    def _normalise(
        self, ops: Ops, x: Tensor, update: Tensor | None, weight: Any, bias: Any
    ) -> Tensor:
        return ops.rms_norm(x, update, weight, self._eps)


class LayerNorm(Norm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps, True, 0)

    def _normalise(
        self, ops: Ops, x: Tensor, update: Tensor | None, weight: Any, bias: Any
    ) -> Tensor:
        return ops.layer_norm(x, update, weight, bias, self._eps)
