"""The token embedding and the language-model head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vllm_lora.layers.base import Layer, Part
from vllm_lora.layers.batch import Batch
from vllm_lora.layers.overrides import HEAD, Change, change_lookup, change_product, changes_to
from vllm_lora_kernels.ops import Ops, Segment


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
