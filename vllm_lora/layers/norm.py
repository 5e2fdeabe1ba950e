"""RMSNorm and LayerNorm, each fused with the residual add."""

from torch import Tensor

from vllm_lora.layers.base import Layer, ModuleSpec, WeightSource
from vllm_lora.layers.batch import Batch, is_placeholder
from vllm_lora_kernels.ops import NormWeights


class Norm(Layer):
    def __init__(self, size: int, eps: float, has_bias: bool, offset: float) -> None:
        super().__init__()
        self._size, self._eps, self._has_bias, self._offset = size, eps, has_bias, offset

    def module_specs(self, path: str) -> dict[str, ModuleSpec]:
        spec = ModuleSpec(path, "norm", self._size, self._size, self._has_bias)
        return {path: spec._replace(weight_offset=self._offset)}

    def load(self, source: WeightSource) -> None:
        weight = source.vector(f"{self.path}.weight", self._size) + self._offset
        bias = source.vector(f"{self.path}.bias", self._size) if self._has_bias else None
        self.weights = NormWeights(weight, bias, self._eps, self.number)

    def forward(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Adds `update` to the fp32 `residual` in place, and normalises the sum. A token may have
        several rows, as when each head is normalised."""
        if is_placeholder(residual) or len(residual) == len(batch.token_ids):
            return batch.ops.norm(residual, update, self.weights, batch.vector_plan)
        y = (residual if update is None else residual.add_(update)).view(len(batch.token_ids), -1)
        y = y.clone()
        batch.ops.norm_heads(y, range(y.shape[1]), self.weights, batch.vector_plan)
        return y.view(residual.shape).to(batch.ops.activation_type)


class RMSNorm(Norm):
    """x / rms(x) * (weight + offset)."""

    def __init__(self, size: int, eps: float, *, offset: float = 0) -> None:
        super().__init__(size, eps, False, offset)


class LayerNorm(Norm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps, True, 0)
