"""Cut a packed adapter into one shard for each rank.

A layer that is sharded by outputs keeps all of A and some of B, and one sharded by inputs some of A
and all of B. Every term is linear in those inputs, so it joins the base model's all-reduce.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vllm_lora.layers.base import Layer
from vllm_lora.layers.overrides import LayerOverride, LowRank, ModelOverrides, Rows
from vllm_lora.layers.shard import Shard
from vllm_lora.lora.packing.pack import Buffer
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora_kernels.ops import LoraWeights, Stored


class Sharder:
    """Cuts out one rank's shard of each adapter. `model` is sharded for it, with no weights."""

    def __init__(self, model: CausalLM) -> None:
        self._layers: dict[str, tuple[Shard, bool]] = {}  # With whether it is an embedding.
        self._modules: list[tuple[int, int, Shard]] = []
        self._specs = list(model.module_specs().values())
        for path, layer in model.layers_of(Layer).items():
            for spec in layer.module_specs(path).values():
                self._layers[spec.layer] = layer.shard, spec.kind == "embedding"
                if spec.kind == "linear":
                    shard = layer.shard.within(spec.first_output, spec.out_features)
                    self._modules.append((spec.in_features, spec.out_features, shard))

    def num_bytes(self, whole: LoraWeights) -> int:
        return self._lay_out(whole)[0].num_bytes

    def shard(self, whole: LoraWeights) -> LoraWeights:
        buffer, offsets, overrides = self._lay_out(whole)
        return LoraWeights(buffer.join(), offsets, whole.ranks, whole.scales, overrides)

    def _lay_out(self, whole: LoraWeights) -> tuple[Buffer, np.ndarray, ModelOverrides | None]:
        buffer, offsets = Buffer(whole.data.dtype), np.zeros_like(whole.offsets)
        for module in np.flatnonzero(whole.ranks).tolist():
            in_features, out_features, shard = self._modules[module]
            a, b = whole.factors(module, in_features, out_features)
            offsets[module] = buffer.append(shard.of_inputs(a)).start // buffer.dtype.itemsize
            buffer.append(shard.of_outputs(b))
        if whole.overrides is None:
            return buffer, offsets, None
        tables: dict[tuple[Rows, tuple[range, ...] | None], Rows] = {}
        layers = {
            path: _Cut(whole, buffer, *self._layers[path], tables).override(override)
            for path, override in whole.overrides.layers.items()
        }
        # Every changed layer stays listed: ranks must agree on which steps use a graph.
        return buffer, offsets, ModelOverrides.of(layers, whole.overrides.vocab_size, self._specs)


class _Cut:
    """Copies a rank's part of one `LayerOverride` into its shard."""

    def __init__(
        self,
        whole: LoraWeights,
        buffer: Buffer,
        shard: Shard,
        is_embedding: bool,
        tables: dict[tuple[Rows, tuple[range, ...] | None], Rows],
    ) -> None:
        self._read, self._buffer, self._shard = whole.read, buffer, shard
        self._is_embedding, self._tables = is_embedding, tables

    def override(self, override: LayerOverride) -> LayerOverride:
        holds_bias = self._shard.holds_bias
        return LayerOverride(
            rows=self._rows(override.rows) if override.rows else None,
            low_ranks=tuple(self._low_ranks(override.low_ranks)),
            gain=self._vector(override.gain),
            gain_terms=self._vector(override.gain_terms),
            bias=self._vector(override.bias) if holds_bias else None,
            lora_bias=self._vector(override.lora_bias) if holds_bias else None,
            norm_weight=self._vector(override.norm_weight),
        )

    def _vector(self, stored: Stored | None) -> Stored | None:
        return self._add(self._shard.of_outputs(self._read(stored))) if stored else None

    def _low_ranks(self, terms: tuple[LowRank, ...]) -> Iterator[LowRank]:
        for term in terms:
            shard = self._shard.within(term.first_output, term.b.shape[1])
            yield term._replace(
                a=self._add(shard.of_inputs(self._read(term.a))),
                b=self._add(shard.of_outputs(self._read(term.b))),
                first_output=self._shard.count_outputs(term.first_output),
            )

    def _rows(self, rows: Rows) -> Rows | None:
        shard, ids, values = self._shard, self._read(rows.ids), self._read(rows.values)
        if shard.outputs is not None and not self._is_embedding:
            held = torch.cat([torch.arange(run.start, run.stop) for run in shard.outputs])
            own = torch.isin(held, ids).nonzero().view(-1)
            if not len(own):
                return None
            values = values.index_select(0, torch.searchsorted(ids, held[own]))
            first = int(own[0]) if own[-1] - own[0] == len(own) - 1 else None
            return Rows(self._add(own), self._add(values), first)
        # All rows stay. A tied embedding and head keep the same columns, and so share one copy.
        key = rows, shard.outputs or (None if shard.inputs is None else (shard.inputs,))
        if key not in self._tables:
            values = shard.of_inputs(shard.of_outputs(values))
            self._tables[key] = Rows(self._add(ids), self._add(values), rows.first)
        return self._tables[key]

    def _add(self, tensor: Tensor) -> Stored:
        return self._buffer.add(tensor, tensor.dtype)
