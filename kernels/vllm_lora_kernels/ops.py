"""The operations a model is made of, and the data they take.

Shapes use T for the rows (tokens) of a step, S for its sequences, H and G for query and
key/value heads, and D for the head size. Our kernels all accumulate in fp32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, dtype, uint8

NO_WINDOW = 2**30  # An attention window that no context fills.

Nonlinearity = Literal["silu", "gelu", "gelu_tanh"]


class Stored(NamedTuple):
    """Where a tensor lies in an adapter's buffer."""

    start: int  # In bytes.
    shape: tuple[int, ...]
    dtype: dtype

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "Stored":
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return Stored(self.start + start * row_bytes, (stop - start, *self.shape[1:]), self.dtype)


@dataclass(frozen=True, eq=False)
class LoraWeights:
    """One adapter in one flat buffer, each module at its own rank.

    Module `m` starts at `offsets[m]` with A as [rank, in], followed by B transposed, as
    [rank, out]. A module that the adapter leaves alone has rank 0. After the modules come any
    values that `overrides` describes. Of those the kernels read only `overrides.vectors`, an int64
    [layer, field of `Vectors`] with the byte at which each starts, or -1.
    """

    data: Tensor
    offsets: NDArray[np.int64]
    ranks: NDArray[np.int64]
    scales: NDArray[np.float32]
    overrides: Any = None
    _views: dict[Stored, Tensor] = field(default_factory=dict, init=False)

    def read(self, stored: Stored) -> Tensor:
        if (view := self._views.get(stored)) is None:
            raw = self.data.view(uint8)[stored.start : stored.stop]
            view = self._views[stored] = raw.view(stored.dtype).view(stored.shape)
        return view

    def gather(self, matrix: Stored, rows: Tensor) -> Tensor:
        return self.read(matrix).index_select(0, rows.to(self.data.device))

    def factors(self, module: int, in_features: int, out_features: int) -> tuple[Tensor, Tensor]:
        """Views of A and of B transposed."""
        rank, start = int(self.ranks[module]), int(self.offsets[module])
        middle = start + rank * in_features
        return (
            self.data[start:middle].view(rank, in_features),
            self.data[middle : middle + rank * out_features].view(rank, out_features),
        )


class Vectors[T](NamedTuple):
    """An adapter's own fp32 vectors for one layer, each over all its outputs. With λ the segment's
    scale, a product p without its bias becomes gain(λ) ⊙ p + bias + λ lora_bias."""

    gain: T  # DoRA's gain(λ) is this over √(1 + p (λ - 1) + q (λ - 1)²),
    gain_terms: T  # and this is p, followed by q.
    bias: T  # In place of the base model's, also for a norm.
    lora_bias: T
    norm_weight: T


class NormWeights(NamedTuple):
    """A layer norm's fp32 vectors or, with no bias, an RMS norm's."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    layer: int = 0  # Its row in an adapter's `vectors`.


class Segment(NamedTuple):
    """The rows `start:stop`, which use one adapter at one scale. Base rows are in no segment."""

    start: int
    stop: int
    weights: Any  # As the `Ops` in use reads them: `LoraWeights`, or a place in a device's pool.
    scale: float


class Slices(NamedTuple):
    """The modules fused in one product: `first_module + i` owns columns `bounds[i]:bounds[i+1]`."""

    first_module: int
    bounds: NDArray[np.int64]


class PagedLayout(NamedTuple):
    """Where a step's rows sit in their sequences and in the cache."""

    query_starts: NDArray[np.int64]  # [S + 1]: sequence s owns rows starts[s]:starts[s + 1]
    positions: NDArray[np.int64]  # [T]: consecutive within a sequence
    slots: NDArray[np.int64]  # [T]: block * block_size + offset
    block_tables: NDArray[np.int64]  # [S, max blocks]


def num_kv_scales(kv_dtype: dtype) -> int:
    """The values that a cache adds for each token and head. Only the CPU's kernels take int16."""
    return 0 if kv_dtype.is_floating_point else 2


class KVCache(NamedTuple):
    """One layer's cache. Blocks are the first axis; the other axes are the implementation's."""

    keys: Tensor
    values: Tensor


class Ops(Protocol):
    """The kernels that layers call. Packed weights and plans go back to the `Ops` that made them.

    `qkv` is a fused projection, [T, (H + 2 G) * D], in the order queries, keys, values. All
    activations are contiguous. The residual stream and the logits are always fp32.
    """

    activation_type: dtype  # Of every other activation, and of biases.

    def pack(self, weight: Tensor) -> Any:
        """Copy an [out, in] matrix into the layout that `linear` and `embed` read."""

    def embed(self, token_ids: Tensor, weight: Any) -> Tensor:
        """Look up rows of a packed matrix, in fp32, so that a tied head needs no second copy."""

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        """x Wᵀ + bias, in fp32."""

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        """x matrixᵀ in fp32, for an adapter's own matrix: not packed, and of any float type."""

    def plan_lora(self, segments: Sequence[Segment]) -> Any:
        """Prepare the segments once, for every `project` of a step."""

    def project(
        self, x: Tensor, weight: Any, bias: Tensor | None, slices: Slices, plan: Any
    ) -> Tensor:
        """x Wᵀ + bias, plus for each segment and slice: segment scale * module scale * x Aᵀ Bᵀ."""

    def plan_vectors(self, segments: Sequence[Segment]) -> Any:
        """Prepare the segments that have `Vectors`, in order, for the three operations below."""

    def apply_vectors(self, y: Tensor, bias: Tensor | None, layer: int, plan: Any) -> None:
        """Apply each segment's gain and biases, in place, to a product that includes `bias`."""

    def norm(self, x: Tensor, update: Tensor | None, weights: NormWeights, plan: Any) -> Tensor:
        """Add `update` to the residual stream `x` in place, and return the norm of the sum. A
        segment's own weight and bias replace those given.

        With no `update`, `x` is only read, and may be any activation.
        """

    def norm_heads(self, qkv: Tensor, columns: range, weights: NormWeights, plan: Any) -> None:
        """Replace each head among `columns` with its norm."""

    def activate(self, x: Tensor, function: Nonlinearity, is_gated: bool) -> Tensor:
        """function(x) or, if gated, function(left half of x) * right half of x."""

    def allocate_kv(
        self, num_blocks: int, block_size: int, num_heads: int, head_size: int, kv_dtype: dtype
    ) -> KVCache:
        """Allocate an uninitialised cache. No result may depend on an unwritten slot."""

    def plan_attention(self, layout: PagedLayout) -> Any:
        """Prepare the layout once, for every `write_kv` and `attention` of a step."""

    def write_kv(self, qkv: Tensor, cos_sin: Tensor | None, cache: KVCache, plan: Any) -> None:
        """Rotate the queries in place, and store each row's rotated keys and its values.

        `cos_sin` is [T, R] in fp32: R / 2 cosines, then R / 2 sines. Element i of a head pairs
        with element i + R / 2, and those from R up are left alone. With None, nothing turns.

        A head with a number past the cache type's range is stored as NaN keys and zero values.
        That reaches the logits of every row that attends to it, and of no other. An infinite key
        could vanish in the softmax, and a NaN value would survive the mask of earlier rows.
        """

    def attention(
        self,
        qkv: Tensor,
        cache: KVCache,
        plan: Any,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        """Causal softmax(scale * q kᵀ) v over the cache, which holds this step too: [T, H * D].

        With a `window`, a row sees that many positions at most, its own included. A `soft_cap` c
        turns each scaled score s into c tanh(s / c).
        """
