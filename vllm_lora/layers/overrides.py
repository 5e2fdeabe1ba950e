"""Overrides: an adapter's effects on a layer beyond plain LoRA, such as DoRA or a saved head.

The values lie in the adapter's buffer, after its LoRA factors, so they share its memory and its
bounds on every device. Throughout, λ is the request's `lora_scale`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_lora.layers.base import ModuleSpec
from vllm_lora_kernels.ops import Ops, Segment, Stored, Vectors

HEAD = "lm_head"
# These bound the temporaries: a matrix may have to be copied out of a pool's pages, or widened.
_BLOCK_VALUES, _BLOCK_TOKENS = 2**23, 512


class Rows(NamedTuple):
    """Rows of a weight that the adapter has its own values for."""

    ids: Stored  # Ascending.
    values: Stored
    first: int | None  # The lowest id, if the ids are consecutive.


class LowRank(NamedTuple):
    """A LoRA term outside the kernels: adds λ scale x Aᵀ Bᵀ from `first_output` on."""

    a: Stored  # [rank, in]; for an embedding, transposed.
    b: Stored  # [rank, out]
    first_output: int
    scale: float


class LayerOverride(NamedTuple):
    """One adapter's overrides of one layer. Vectors are fp32 and cover all its outputs.

    The layer's product is x Wᵀ + the low-rank terms, with `rows` in W. `Vectors` gives the rest.
    """

    rows: Rows | None = None
    low_ranks: tuple[LowRank, ...] = ()
    gain: Stored | None = None
    gain_terms: Stored | None = None
    bias: Stored | None = None
    lora_bias: Stored | None = None
    norm_weight: Stored | None = None


class ModelOverrides(NamedTuple):
    layers: Mapping[str, LayerOverride]  # By the layer's path.
    vocab_size: int
    vectors: NDArray[np.int64]  # As `LoraWeights` describes, by the layer's number.
    # Between the embedding and the head:
    has_own_vectors: bool
    has_own_matrices: bool

    @classmethod
    def of(
        cls, layers: Mapping[str, LayerOverride], vocab_size: int, specs: Iterable[ModuleSpec]
    ) -> "ModelOverrides":
        """`specs` are all the model's, in order."""
        kinds = {spec.layer: spec.kind for spec in specs}
        vectors = np.full((len(kinds), len(Vectors._fields)), -1, np.int64)
        has_vectors = has_matrices = False
        for number, (path, kind) in enumerate(kinds.items()):
            if override := layers.get(path):
                own = [getattr(override, field) for field in Vectors._fields]
                vectors[number] = [stored.start if stored else -1 for stored in own]
                has_vectors |= kind in ("linear", "norm") and any(own)
                has_matrices |= kind == "linear" and bool(override.rows or override.low_ranks)
        return cls(layers, vocab_size, vectors, has_vectors, has_matrices)


def overrides_of(
    path: str, segments: tuple[Segment, ...]
) -> Iterator[tuple[Segment, LayerOverride]]:
    for segment in segments:
        if override := segment.weights.overrides.layers.get(path):
            yield segment, override


def overriding_body(segments: list[Segment]) -> tuple[Segment, ...]:
    """The segments that need more than plain LoRA before the head."""
    return tuple(
        segment
        for segment in segments
        if (own := segment.weights.overrides) and any(path != HEAD for path in own.layers)
    )


def override_product(
    y: Tensor, x: Tensor, override: LayerOverride, segment: Segment, ops: Ops
) -> None:
    """Bring an override's matrices into a segment's `y`, which is x Wᵀ and its plain LoRA."""
    for start in range(0, len(y) if override.rows or override.low_ranks else 0, _BLOCK_TOKENS):
        block = slice(start, start + _BLOCK_TOKENS)
        if override.rows:
            _replace_outputs(y[block], x[block], override.rows, segment, ops)
        for term in override.low_ranks:
            if strength := term.scale * segment.scale:
                shrunk = ops.multiply(x[block], _read(term.a, segment, x))
                _expand(y[block], shrunk, strength, term, segment)


def override_lookup(y: Tensor, ids: Tensor, override: LayerOverride, segment: Segment) -> None:
    """Bring an override's matrices into an embedding. `y` holds the base model's rows for `ids`."""
    gather, ids = segment.weights.gather, ids.long()
    if override.rows:
        own_ids = _read(override.rows.ids, segment, y)
        places = torch.searchsorted(own_ids, ids).clamp_(max=len(own_ids) - 1)
        is_own = own_ids.index_select(0, places) == ids
        y.copy_(gather(override.rows.values, places).to(y).where(is_own[:, None], y))
    for term in override.low_ranks:
        strength = term.scale * segment.scale
        _expand(y, gather(term.a, ids).to(y), strength, term, segment)


def _replace_outputs(y: Tensor, x: Tensor, rows: Rows, segment: Segment, ops: Ops) -> None:
    count, width = rows.values.shape
    step = max(_BLOCK_VALUES // width, 1)
    for start in range(0, count, step):
        stop = min(start + step, count)
        product = ops.multiply(x, _read(rows.values.rows(start, stop), segment, x))
        if rows.first is None:
            y.index_copy_(1, _read(rows.ids.rows(start, stop), segment, y), product.to(y.dtype))
        else:
            y[:, rows.first + start : rows.first + stop] = product


def _expand(y: Tensor, shrunk: Tensor, strength: float, term: LowRank, segment: Segment) -> None:
    # Not `alpha=`, which raises for a strength that overflows, and would fail the whole step.
    b, shrunk = _read(term.b, segment, y), shrunk * strength
    outputs, step = y.narrow(1, term.first_output, b.shape[1]), _BLOCK_VALUES // max(shrunk.shape)
    for start in range(0, b.shape[1], step):
        outputs[:, start : start + step].add_(shrunk @ b[:, start : start + step].float())


def _read(stored: Stored, segment: Segment, like: Tensor) -> Tensor:
    # Only the reference kernels on a GPU leave adapters on the host.
    return segment.weights.read(stored).to(like.device)
