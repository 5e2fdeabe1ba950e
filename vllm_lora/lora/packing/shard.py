"""Cut a packed adapter into one shard for each rank.

A shard changes its rank's share of each layer. A layer divided by outputs keeps all of A and some
of B, and one divided by inputs some of A and all of B. Every term is linear in those inputs, so it
joins the sum that the base model takes anyway.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vllm_lora.layers.base import Layer
from vllm_lora.layers.overrides import Change, Changes, LowRank, Rows
from vllm_lora.layers.shard import Share
from vllm_lora.lora.packing.pack import Buffer
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora_kernels.ops import LoraWeights, Stored


class Sharder:
    """`model` has been divided for the rank, and needs no weights."""

    def __init__(self, model: CausalLM) -> None:
        self._layers: dict[str, tuple[Share, bool]] = {}  # With whether it is an embedding.
        self._modules: list[tuple[int, int, Share]] = []
        for path, layer in model.layers_of(Layer).items():
            for part in layer.parts(path).values():
                self._layers[part.layer] = layer.share, part.kind == "embedding"
                if part.kind == "linear":
                    share = layer.share.within(part.first_output, part.out_features)
                    self._modules.append((part.in_features, part.out_features, share))

    def num_bytes(self, whole: LoraWeights) -> int:
        return self._lay_out(whole)[0].num_bytes

    def shard(self, whole: LoraWeights) -> LoraWeights:
        buffer, offsets, changes = self._lay_out(whole)
        return LoraWeights(buffer.join(), offsets, whole.ranks, whole.scales, changes)

    def _lay_out(self, whole: LoraWeights) -> tuple[Buffer, np.ndarray, Changes | None]:
        buffer, offsets = Buffer(whole.data.dtype), np.zeros_like(whole.offsets)
        for module in np.flatnonzero(whole.ranks).tolist():
            in_features, out_features, share = self._modules[module]
            a, b = whole.factors(module, in_features, out_features)
            offsets[module] = buffer.append(share.of_inputs(a)).start // buffer.dtype.itemsize
            buffer.append(share.of_outputs(b))
        if whole.changes is None:
            return buffer, offsets, None
        tables: dict[tuple[Rows, tuple[range, ...] | None], Rows] = {}
        layers = {
            path: _Cut(whole, buffer, *self._layers[path], tables).change(change)
            for path, change in whole.changes.layers.items()
        }
        # Every changed layer stays listed: ranks must agree on which steps use a graph.
        return buffer, offsets, whole.changes._replace(layers=layers)


class _Cut:
    """Copies one layer's share of a `Change` into the shard."""

    def __init__(
        self,
        whole: LoraWeights,
        buffer: Buffer,
        share: Share,
        is_embedding: bool,
        tables: dict[tuple[Rows, tuple[range, ...] | None], Rows],
    ) -> None:
        self._read, self._buffer, self._share = whole.read, buffer, share
        self._is_embedding, self._tables = is_embedding, tables

    def change(self, change: Change) -> Change:
        holds_bias = self._share.holds_bias
        return Change(
            rows=self._rows(change.rows) if change.rows else None,
            low_ranks=tuple(self._low_ranks(change.low_ranks)),
            gain=self._vector(change.gain),
            gain_terms=self._vector(change.gain_terms),
            bias=self._vector(change.bias) if holds_bias else None,
            lora_bias=self._vector(change.lora_bias) if holds_bias else None,
            norm_weight=self._vector(change.norm_weight),
        )

    def _vector(self, stored: Stored | None) -> Stored | None:
        return self._add(self._share.of_outputs(self._read(stored))) if stored else None

    def _low_ranks(self, terms: tuple[LowRank, ...]) -> Iterator[LowRank]:
        for term in terms:
            share = self._share.within(term.first_output, term.b.shape[1])
            yield term._replace(
                a=self._add(share.of_inputs(self._read(term.a))),
                b=self._add(share.of_outputs(self._read(term.b))),
                first_output=self._share.count_outputs(term.first_output),
            )

    def _rows(self, rows: Rows) -> Rows | None:
        share, ids, values = self._share, self._read(rows.ids), self._read(rows.values)
        if share.outputs is not None and not self._is_embedding:
            held = torch.cat([torch.arange(run.start, run.stop) for run in share.outputs])
            own = torch.isin(held, ids).nonzero().view(-1)
            if not len(own):
                return None
            values = values.index_select(0, torch.searchsorted(ids, held[own]))
            first = int(own[0]) if own[-1] - own[0] == len(own) - 1 else None
            return Rows(self._add(own), self._add(values), first)
        # All rows stay. A tied embedding and head keep the same columns, and so share one copy.
        key = rows, share.outputs or (None if share.inputs is None else (share.inputs,))
        if key not in self._tables:
            values = share.of_inputs(share.of_outputs(values))
            self._tables[key] = Rows(self._add(ids), self._add(values), rows.first)
        return self._tables[key]

    def _add(self, tensor: Tensor) -> Stored:
        return self._buffer.add(tensor, tensor.dtype)
