"""The token embedding and the language-model head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vllm_lora.layers.base import Layer, ModuleSpec
from vllm_lora.layers.batch import Batch, in_torch
from vllm_lora.layers.overrides import (
    HEAD,
    LayerOverride,
    override_lookup,
    override_product,
    overrides_of,
)
from vllm_lora_kernels.ops import Ops, Segment
from vllm_lora_kernels.own_vectors import finish_product, vectors_of


class Embedding(Layer):
    """An embedding table. Its output is multiplied by `scale`, an adapter's term included."""

    weight: Any

    def __init__(self, num_rows: int, hidden_size: int, *, scale: float = 1) -> None:
        super().__init__()
        self.shape, self._scale = (num_rows, hidden_size), scale

    def module_specs(self, path: str) -> dict[str, ModuleSpec]:
        return {path: ModuleSpec(path, "embedding", *self.shape, is_transposed=True)}

    def forward(self, ids: Tensor, batch: Batch) -> Tensor:
        return in_torch(self._look_up, ids, batch, width=self.shape[1])

    def _look_up(self, ids: Tensor, batch: Batch) -> Tensor:
        # An adapter's added tokens lie past the table.
        base_ids = ids.clamp(max=self.shape[0] - 1) if batch.overridden else ids
        y = batch.ops.embed(base_ids, self.weight)
        for segment, override in overrides_of(self.path, batch.overridden):
            rows = slice(segment.start, segment.stop)
            override_lookup(y[rows], ids[rows], override, segment)
            finish_product(y[rows], None, vectors_of(segment, self.number, y), segment.scale)
        if self.shard.outputs:
            [own] = self.shard.outputs
            y = nn.functional.pad(y, (own.start, self.shape[1] - own.stop))
            self.shard.group.all_reduce(y)
        return y if self._scale == 1 else y.mul_(self._scale)


class Head(Layer):
    """The language-model head. A `soft_cap` c turns its logits into c tanh(logits / c)."""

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
        self.spec = ModuleSpec(HEAD, "head", hidden_size, vocab_size, bias)
        self.tied, self._soft_cap = tied, soft_cap

    def module_specs(self, path: str) -> dict[str, ModuleSpec]:
        return {HEAD: self.spec}

    def forward(self, hidden: Tensor, ops: Ops, segments: Sequence[Segment]) -> list[Tensor]:
        """The logits of consecutive runs of rows. A run ends where the vocabulary's size changes,
        so a request never sees another adapter's tokens. Only rank 0 gets any."""
        group, runs = self.shard.group, []
        if self.shard.inputs:
            runs = self._runs(self.shard.of_inputs(hidden).contiguous(), ops, segments)
            joined = runs[0] if len(runs) == 1 else torch.cat([run.view(-1) for run in runs])
            group.reduce_to_first(joined)
            pieces = joined.view(-1).split([run.numel() for run in runs])
            runs = [piece.view_as(run) for piece, run in zip(pieces, runs, strict=True)]
        if group.rank:
            return []
        runs = runs or self._runs(hidden, ops, segments)
        if cap := self._soft_cap:
            for run in runs:
                run.div_(cap).tanh_().mul_(cap)
        return runs

    def _runs(self, hidden: Tensor, ops: Ops, segments: Sequence[Segment]) -> list[Tensor]:
        overridden = list(overrides_of(HEAD, tuple(s for s in segments if s.weights.overrides)))
        base_size = self.spec.out_features
        if sum(s.stop - s.start for s, o in overridden if _replaces_all(s, o)) == len(hidden):
            logits = hidden.new_empty(len(hidden), base_size, dtype=torch.float32)
        else:
            logits = ops.linear(hidden, self.weight, None)
        runs: list[Tensor] = []
        run_start = unbiased = 0
        for segment, override in overridden:
            start, stop, size = segment.start, segment.stop, segment.weights.overrides.vocab_size
            own = logits[start:stop]
            if size != base_size:
                own = nn.functional.pad(own, (0, size - base_size)).contiguous()
                runs += logits[run_start:start], own
                run_start = stop
            override_product(own, hidden[start:stop], override, segment, ops)
            finish_product(own, self.bias, vectors_of(segment, self.number, own), segment.scale)
            self._add_bias(logits[unbiased:start])
            unbiased = stop
        self._add_bias(logits[unbiased:])
        return [run for run in (*runs, logits[run_start:]) if len(run)]

    def _add_bias(self, logits: Tensor) -> None:
        if self.bias is not None and len(logits):
            logits.add_(self.bias)


def _replaces_all(segment: Segment, override: LayerOverride) -> bool:
    rows = override.rows
    return bool(rows and rows.ids.shape[0] == segment.weights.overrides.vocab_size)
