"""Adapters' own gains, biases and norm weights, applied in torch, one segment at a time.

Throughout, λ is a segment's scale. `Vectors` gives the formulas.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_lora_kernels.ops import NormWeights, Segment, Stored, Vectors


class TorchVectors:
    """The `Ops` that read adapters' vectors, for implementations that have no kernel for them."""

    def plan_vectors(self, segments: Sequence[Segment]) -> Sequence[Segment]:
        return segments

    def apply_vectors(
        self, y: Tensor, bias: Tensor | None, layer: int, plan: Sequence[Segment]
    ) -> None:
        for segment in plan:
            rows, own = y[segment.start : segment.stop], vectors_of(segment, layer, y)
            if bias is not None and (own.gain is not None or own.bias is not None):
                finish_product(rows.sub_(bias), bias, own, segment.scale)
            else:
                finish_product(rows, None, own, segment.scale)

    def norm(
        self, x: Tensor, update: Tensor | None, weights: NormWeights, plan: Sequence[Segment]
    ) -> Tensor:
        return self._norm_rows(x, update, weights, plan, rows_each=1)

    def norm_heads(
        self, qkv: Tensor, columns: range, weights: NormWeights, plan: Sequence[Segment]
    ) -> None:
        heads, size = qkv[:, columns.start : columns.stop], len(weights.weight)
        rows = heads.contiguous().view(-1, size)
        normed = self._norm_rows(rows, None, weights, plan, rows_each=len(columns) // size)
        heads.copy_(normed.view(heads.shape))

    def _norm_rows(
        self,
        x: Tensor,
        update: Tensor | None,
        weights: NormWeights,
        plan: Sequence[Segment],
        rows_each: int,
    ) -> Tensor:
        y = self._normalise(x, update, weights)
        for segment in plan:
            own = vectors_of(segment, weights.layer, y)
            if own.norm_weight is not None or own.bias is not None:
                saved = weights._replace(
                    weight=weights.weight if own.norm_weight is None else own.norm_weight,
                    bias=weights.bias if own.bias is None else own.bias,
                )
                rows = slice(segment.start * rows_each, segment.stop * rows_each)
                y[rows] = self._normalise(x[rows], None, saved)
        return y

    def _normalise(self, x: Tensor, update: Tensor | None, weights: NormWeights) -> Tensor:
        """`norm`, with the same weights for every row."""
        raise NotImplementedError


def vectors_of(segment: Segment, layer: int, outputs: Tensor) -> Vectors[Tensor | None]:
    """A segment's vectors for the layer that gave `outputs`."""

    def read(start: int, count: int) -> Tensor | None:
        if start < 0:
            return None
        stored = Stored(start, (count * outputs.shape[1],), torch.float32)
        # Only the reference kernels on a GPU leave adapters on the host.
        return segment.weights.read(stored).to(outputs.device)

    starts = segment.weights.overrides.vectors[layer].tolist()
    return Vectors(*map(read, starts, Vectors(1, 2, 1, 1, 1)))


def finish_product(
    y: Tensor, bias: Tensor | None, own: Vectors[Tensor | None], scale: float
) -> None:
    """Turn a product into the layer's output in place. `y` lacks the base model's `bias`."""
    if (gain := own.gain) is not None:
        if own.gain_terms is not None and (excess := scale - 1):
            p, q = own.gain_terms.chunk(2)
            gain = gain * (1 + excess * (p + excess * q)).rsqrt()
        y.mul_(gain)
    if (bias := bias if own.bias is None else own.bias) is not None:
        y.add_(bias)
    if own.lora_bias is not None:
        y.add_(own.lora_bias * scale)
