"""The layers that hold weights. Adapters are applied here and nowhere else.

A layer is built with shapes only; `load` fills it. Its place in the module tree is its name in
the checkpoint.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from vllm_lora.models.batch import Batch
from vllm_lora.models.changes import (
    HEAD,
    Change,
    change_lookup,
    change_product,
    changes_to,
    own_or,
)
from vllm_lora.models.share import WHOLE, Share
from vllm_lora_kernels.ops import Ops, Segment, Slices


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def matrix(
        self, name: str, rows: int, columns: int, share: Share = WHOLE, is_transposed: bool = False
    ) -> Tensor:
        """The share of it, in the serving type. It may be a view of a file: copy it."""

    def vector(self, name: str, size: int) -> Tensor:
        """In fp32, on the device."""


class Part(NamedTuple):
    """A module of the checkpoint, as an adapter sees it. One layer may fuse several."""

    layer: str  # The path of the layer that holds it.
    kind: Literal["linear", "embedding", "head", "norm"]
    in_features: int  # For an embedding, its number of rows.
    out_features: int
    has_bias: bool = False
    first_output: int = 0
    is_transposed: bool = False  # Its weight is stored as [in, out].
    weight_offset: float = 0  # What a norm adds to its stored weight.

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.kind == "norm":
            return (self.out_features,)
        shape = self.out_features, self.in_features
        return shape[::-1] if self.is_transposed else shape


class Layer(nn.Module):
    path: str  # Set when the model loads.
    share: Share = WHOLE  # What this rank holds. `parts` always describes the whole.

    def parts(self, path: str) -> dict[str, Part]:
        """The checkpoint's modules that this layer, found at `path`, stands for."""
        raise NotImplementedError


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


class Embedding(Layer):
    """A table whose rows are multiplied by `scale`, an adapter's part in them included."""

    weight: Any

    def __init__(self, num_rows: int, hidden_size: int, *, scale: float = 1) -> None:
        super().__init__()
        self.shape, self._scale = (num_rows, hidden_size), scale

    def parts(self, path: str) -> dict[str, Part]:
        return {path: Part(path, "embedding", *self.shape, is_transposed=True)}

    def forward(self, ids: Tensor, batch: Batch) -> Tensor:
        # An adapter's added tokens lie past the table.
        y = batch.ops.embed(ids.clamp(max=self.shape[0] - 1) if batch.changed else ids, self.weight)
        for segment, change in changes_to(self.path, batch.changed):
            rows = slice(segment.start, segment.stop)
            change_lookup(y[rows], ids[rows], change, segment)
        if self.share.outputs:
            [own] = self.share.outputs
            y = nn.functional.pad(y, (own.start, self.shape[1] - own.stop))
            self.share.rank.add_up(y)
        return y if self._scale == 1 else y.mul_(self._scale)


class Head(Layer):
    """Hidden states to logits, which a `soft_cap` c turns into c tanh(logits / c)."""

    weight: Any
    bias: Tensor | None = None

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        *,
        tied: bool,
        bias: bool = False,
        soft_cap: float | None = None,
    ) -> None:
        super().__init__()
        self.part = Part(HEAD, "head", hidden_size, vocab_size, bias)
        self.tied, self._soft_cap = tied, soft_cap

    def parts(self, path: str) -> dict[str, Part]:
        return {HEAD: self.part}

    def forward(self, hidden: Tensor, ops: Ops, segments: Sequence[Segment]) -> list[Tensor]:
        """The logits of consecutive runs of rows. A run ends where the vocabulary's size changes,
        so a request never sees another adapter's tokens. Only rank 0 gets any."""
        rank, runs = self.share.rank, []
        if self.share.inputs:
            runs = self._runs(self.share.of_inputs(hidden).contiguous(), ops, segments)
            joined = runs[0] if len(runs) == 1 else torch.cat([run.view(-1) for run in runs])
            rank.add_up_on_first(joined)
            pieces = joined.view(-1).split([run.numel() for run in runs])
            runs = [piece.view_as(run) for piece, run in zip(pieces, runs, strict=True)]
        if rank.index:
            return []
        runs = runs or self._runs(hidden, ops, segments)
        if cap := self._soft_cap:
            for run in runs:
                run.div_(cap).tanh_().mul_(cap)
        return runs

    def _runs(self, hidden: Tensor, ops: Ops, segments: Sequence[Segment]) -> list[Tensor]:
        changed = list(changes_to(HEAD, tuple(s for s in segments if s.weights.changes)))
        base_size = self.part.out_features
        if sum(s.stop - s.start for s, c in changed if _replaces_all(s, c)) == len(hidden):
            logits = hidden.new_empty(len(hidden), base_size, dtype=torch.float32)
        else:
            logits = ops.linear(hidden, self.weight, None)
        runs: list[Tensor] = []
        run_start = unbiased = 0
        for segment, change in changed:
            start, stop, size = segment.start, segment.stop, segment.weights.changes.vocab_size
            own = logits[start:stop]
            if size != base_size:
                own = nn.functional.pad(own, (0, size - base_size)).contiguous()
                runs += logits[run_start:start], own
                run_start = stop
            change_product(own, hidden[start:stop], self.bias, change, segment, ops)
            self._add_bias(logits[unbiased:start])
            unbiased = stop
        self._add_bias(logits[unbiased:])
        return [run for run in (*runs, logits[run_start:]) if len(run)]

    def _add_bias(self, logits: Tensor) -> None:
        if self.bias is not None and len(logits):
            logits.add_(self.bias)


def _replaces_all(segment: Segment, change: Change) -> bool:
    return bool(change.rows and change.rows.ids.shape[0] == segment.weights.changes.vocab_size)


class Norm(Layer):
    _bias: Tensor | None = None

    def __init__(self, size: int, eps: float, has_bias: bool, offset: float) -> None:
        super().__init__()
        self._size, self._eps, self._has_bias, self._offset = size, eps, has_bias, offset

    def parts(self, path: str) -> dict[str, Part]:
        part = Part(path, "norm", self._size, self._size, self._has_bias)
        return {path: part._replace(weight_offset=self._offset)}

    def load(self, source: WeightSource) -> None:
        self._weight = source.vector(f"{self.path}.weight", self._size) + self._offset
        if self._has_bias:
            self._bias = source.vector(f"{self.path}.bias", self._size)

    def forward(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Adds `update` to the fp32 `residual` in place, and normalises the sum. A token may have
        several rows, as when each head is normalised."""
        y = self._normalise(batch.ops, residual, update, self._weight, self._bias)
        if batch.changed:
            each = len(y) // len(batch.token_ids)
            for segment, change in changes_to(self.path, batch.changed):
                rows = slice(segment.start * each, segment.stop * each)
                weight = own_or(self._weight, change.norm_weight, segment, y)
                bias = own_or(self._bias, change.bias, segment, y)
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
