"""Norms, and the gains and biases that follow a product: the kernels that read `Vectors`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_lora_kernels.cpu.jit import kernel, routine
from vllm_lora_kernels.cpu.primitives import address_of, pointer, pointer_to, prefetch, split
from vllm_lora_kernels.cpu.threads import Partition
from vllm_lora_kernels.ops import Segment, Vectors

_GAIN, _GAIN_TERMS, _BIAS, _LORA_BIAS, _NORM_WEIGHT = range(_NUM_FIELDS := len(Vectors._fields))
_START, _STOP, _TABLE, _DATA = range(4)


class VectorPlan(NamedTuple):
    """Valid while the segments' weights are alive."""

    places: np.ndarray  # [segment, 4]: its rows, and the addresses of its table and its buffer
    scales: np.ndarray


def plan(segments: Sequence[Segment]) -> VectorPlan:
    places = [
        (start, stop, adapter.overrides.vectors.ctypes.data, adapter.data.data_ptr())
        for start, stop, adapter, _ in segments
    ]
    scales = np.array([segment.scale for segment in segments], np.float32)
    return VectorPlan(np.array(places, np.int64).reshape(-1, 4), scales)


@kernel
def apply_vectors(
    part: Partition,
    y: np.ndarray,
    bias: np.ndarray,  # Empty for none.
    layer: int,
    places: np.ndarray,
    scales: np.ndarray,
) -> None:
    (first, last), width = split(len(y), part), y.shape[1]
    scaled = np.empty(width, np.float32)
    for segment in range(len(places)):
        start, stop = max(places[segment, _START], first), min(places[segment, _STOP], last)
        if start >= stop:
            continue
        ahead = _own(places, min(segment + 1, len(places) - 1), layer, _GAIN)
        prefetch(ahead, 4 * width if ahead else 0)
        gain, own_bias = _own(places, segment, layer, _GAIN), _own(places, segment, layer, _BIAS)
        lora_bias, excess = (
            _own(places, segment, layer, _LORA_BIAS),
            scales[segment] - np.float32(1),
        )
        if gain and excess:
            g, terms = pointer_to(gain, y), pointer_to(_own(places, segment, layer, _GAIN_TERMS), y)
            for i in range(width):
                growth = np.float32(1) + excess * (terms[i] + excess * terms[width + i])
                scaled[i] = g[i] / np.sqrt(growth)
            gain = address_of(pointer(scaled, 0))
        base_bias = address_of(pointer(bias, 0)) if len(bias) and (gain or own_bias) else 0
        for row in range(start, stop):
            _add_scaled(y[row], base_bias, np.float32(-1))
            for i in range(width if gain else 0):
                y[row, i] *= pointer_to(gain, y)[i]
            _add_scaled(y[row], own_bias if own_bias else base_bias, np.float32(1))
            _add_scaled(y[row], lora_bias, scales[segment])


@kernel
def norm(
    part: Partition,
    out: np.ndarray,  # It may be `x`.
    x: np.ndarray,
    update: np.ndarray,
    adds: int,
    first_column: int,
    last_column: int,
    weight: np.ndarray,
    bias: np.ndarray,  # Empty for an RMS norm.
    eps: float,
    layer: int,
    places: np.ndarray,
    _: np.ndarray,
) -> None:
    """Normalise each run of len(weight) columns."""
    size, segment = len(weight), 0
    values = np.empty(size, np.float32)
    for row in range(*split(len(x), part)):
        while segment < len(places) and places[segment, _STOP] <= row:
            segment += 1
        factors, terms = pointer(weight, 0), pointer(bias, 0)
        if segment < len(places) and places[segment, _START] <= row:
            if _own(places, segment, layer, _NORM_WEIGHT):
                factors = pointer_to(_own(places, segment, layer, _NORM_WEIGHT), weight)
            if _own(places, segment, layer, _BIAS):
                terms = pointer_to(_own(places, segment, layer, _BIAS), bias)
        for i in range(x.shape[1] if adds else 0):
            x[row, i] += update[row, i]
        for column in range(row * x.shape[1] + first_column, row * x.shape[1] + last_column, size):
            source, target = pointer(x, column), pointer(out, column)
            total = squares = np.float32(0)
            for i in range(len(bias)):
                total += source[i]
            mean = total / np.float32(size)
            for i in range(size):
                values[i] = value = source[i] - mean
                squares += value * value
            # A sum that overflowed must not pass for a row of zeros.
            factor = np.float32(1 / np.sqrt(squares / size + eps) if squares < np.inf else np.nan)
            for i in range(size):
                target[i] = values[i] * factor * factors[i]
            for i in range(len(bias)):
                target[i] += terms[i]


@routine
def _own(places: np.ndarray, segment: int, layer: int, field: int) -> int:
    """The address of one of a segment's vectors, or 0 if it has none."""
    start = pointer_to(places[segment, _TABLE], places)[layer * _NUM_FIELDS + field]
    return places[segment, _DATA] + start if start >= 0 else 0


@routine
def _add_scaled(row: np.ndarray, address: int, factor: np.float32) -> None:
    for i in range(len(row) if address else 0):
        row[i] += pointer_to(address, row)[i] * factor
