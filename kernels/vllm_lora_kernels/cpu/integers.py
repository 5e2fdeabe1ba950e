"""Rows as 16-bit integers, which x86 multiplies twice as fast as float32.

A row is cut into blocks. Each is stored as 32-bit words: its float32 scale, then its integers in
pairs. The scale keeps a block's Euclidean norm under 2^15.5, so by Cauchy-Schwarz the dot product
of two blocks fits 32 bits. Three things keep the rounding small:

- Each input has a gain, a power of two, which is moved from the weights to the activations. The
  weights' columns are then of one size, and an activation is large only if its effect is.
- A weight's scale is a power of two, which leaves nearly all bfloat16 values exact.
- An outlier would spoil its block, so it is taken out and multiplied in float32.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from vllm_lora_kernels.cpu.jit import kernel, routine
from vllm_lora_kernels.cpu.primitives import pointer, split, widen
from vllm_lora_kernels.cpu.target import PANEL_WIDTH
from vllm_lora_kernels.cpu.threads import Partition
from vllm_lora_kernels.cpu.vectors import I32, Emitter

BLOCK = 128
BLOCK_WORDS = 1 + BLOCK // 2
_LANES = 16  # Rows are padded with zeros to a multiple of this.
_MAX_NORM = 46_300  # Under 2^15.5, with room for what rounding adds.
_MAX_VALUE = 32_767
_LOST_SQUARES = 2e-36  # More than a block's squares can lose by underflow.
_OUTLIER = 32  # Times its row's typical value. In SmolLM2, one input in 2,000 is above that.


def num_words(in_features: int) -> int:
    return -(-in_features // _LANES) * _LANES // 2 + -(-in_features // BLOCK)


def rounded_width(in_features: int) -> int:
    """The words in a row of activations: its blocks, its number of outliers, and the input and the
    value of each. By Markov's inequality, there is room for all."""
    return num_words(in_features) + 1 + 2 * int(in_features / _OUTLIER**0.5)


@kernel
def round_activations(
    part: Partition, out: np.ndarray, x: np.ndarray, gains: np.ndarray, depth: int
) -> None:
    """Round x * gains into `depth` words of each row, and list the outliers after them.

    The typical value is the squared mean of the magnitudes' roots, which outliers barely move.
    """
    in_features = x.shape[1]
    values = np.zeros(-(-in_features // _LANES) * _LANES, np.float32)
    for row in range(*split(len(x), part)):
        for index in range(in_features):
            values[index] = x[row, index] * gains[index]
        words, end = out[row], depth + 1
        total = np.float32(0)
        for block in range(-(-in_features // BLOCK)):
            total += _round_block(words, values, block, np.bool_(False))
        limit = np.float32(_OUTLIER * (total / in_features) ** 2)
        for block in range(-(-in_features // BLOCK)):
            if words[block * BLOCK_WORDS] * _MAX_VALUE > limit:  # Its peak is no larger than this.
                for index in range(block * BLOCK, min((block + 1) * BLOCK, in_features)):
                    if abs(values[index]) > limit and end < len(words):
                        words[end], words[end + 1], values[index] = index, values[index], 0
                        end += 2
                _round_block(words, values, block, np.bool_(False))
        words[depth] = (end - depth) // 2


@routine
def add_outliers(sums: Any, words: np.ndarray, panel: np.ndarray, start: int, stop: int) -> None:
    """Add to a row's sums for one panel the products of its outliers between these words."""
    for place in range(len(panel) + 1, len(panel) + 1 + 2 * int(words[len(panel)]), 2):
        block, index = divmod(int(words[place]), BLOCK)
        if start <= block * BLOCK_WORDS < stop:
            scales = pointer(panel, block * BLOCK_WORDS * PANEL_WIDTH)
            pairs = pointer(panel, (block * BLOCK_WORDS + 1 + index // 2) * PANEL_WIDTH)
            _add_column(sums, scales, pairs, words[place + 1], index % 2)


@kernel
def measure_gains(part: Partition, gains: np.ndarray, weight: np.ndarray) -> None:
    """Each input's gain: the mean magnitude of its weights, raised to a power of two. It is larger
    where one weight stands out, which would otherwise spoil its block."""
    first, last = split(len(gains), part)
    sums, peaks = np.zeros(last - first, np.float32), np.zeros(last - first, np.float32)
    for row in range(len(weight)):
        values = pointer(weight, row * weight.shape[1] + first)
        for index in range(last - first):
            size = abs(widen(values[index]))
            sums[index] += size
            peaks[index] = size if size > peaks[index] else peaks[index]
    for index in range(last - first):
        gain = max(sums[index] / len(weight), peaks[index] / _OUTLIER)
        gains[first + index] = _power_of_two(np.float32(gain + 1e-30))


@kernel
def round_weights(
    part: Partition, panels: np.ndarray, weight: np.ndarray, gains: np.ndarray
) -> None:
    """Round weight[out, in] / gains into panels[panel, word, PANEL_WIDTH]."""
    (out_features, in_features), depth = weight.shape, panels.shape[1]
    values = np.zeros(-(-in_features // _LANES) * _LANES, np.float32)
    rows, inverses = np.empty((PANEL_WIDTH, depth), np.float32), np.empty(in_features, np.float32)
    for index in range(in_features):
        inverses[index] = np.float32(1) / gains[index]
    for panel in range(*split(len(panels), part)):
        for column in range(PANEL_WIDTH):
            row = min(panel * PANEL_WIDTH + column, out_features - 1)  # Padding repeats the last.
            for index in range(in_features):
                values[index] = widen(weight[row, index]) * inverses[index]
            for block in range(-(-in_features // BLOCK)):
                _round_block(rows[column], values, block, np.bool_(True))
        for word in range(depth):
            for column in range(PANEL_WIDTH):
                panels[panel, word, column] = np.float32(rows[column, word]).view(np.int32)


def restore_rows(words: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """The float32 weights that rows of words stand for."""
    scales = np.ascontiguousarray(words[:, ::BLOCK_WORDS]).view(np.float32).repeat(BLOCK, axis=1)
    pairs = np.ascontiguousarray(np.delete(words, np.s_[::BLOCK_WORDS], axis=1))
    return pairs.view(np.int16)[:, : len(gains)] * scales[:, : len(gains)] * gains


@routine
def _round_block(
    words: np.ndarray, values: np.ndarray, block: int, is_weight: np.bool_
) -> np.float32:
    """Store one block of a row. Returns the sum of its magnitudes' roots. A block that is not
    finite gets a scale that is not, and so do its products."""
    source, count = pointer(values, block * BLOCK), min(BLOCK, len(values) - block * BLOCK)
    squares, peak, roots = _measure(source, count)
    scale = np.sqrt(squares + np.float32(_LOST_SQUARES)) * np.float32(1 / _MAX_NORM)
    if peak > scale * np.float32(_MAX_VALUE):
        scale = peak * np.float32(1 / _MAX_VALUE)
    if is_weight:
        scale = _power_of_two(scale)
    words[block * BLOCK_WORDS] = scale
    _store_rounded(pointer(words, block * BLOCK_WORDS + 1), source, count, np.float32(1) / scale)
    return roots


@routine
def _power_of_two(value: np.float32) -> np.float32:
    """The least power of two that is no less than a positive value."""
    raised = np.int32((np.float32(value).view(np.int32) + 0x7FFFFF) & 0x7F800000).view(np.float32)
    return raised if value < np.inf else value


@intrinsic
def _measure(_: Any, values: Any, count: Any) -> Any:
    """The sum of squares, the largest magnitude, and roughly the sum of the magnitudes' roots."""
    result = types.UniTuple(types.float32, 3)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit, (values, count) = Emitter(builder), arguments
        squares, peak, roots = (emit.accumulator(emit.zeros(_LANES)) for _ in range(3))
        with emit.loop(0, count, _LANES) as index:
            size = emit.unary("fabs", emit.load(emit.at(values, index), _LANES))
            emit.multiply_add(squares, size, size)
            builder.store(emit.larger(size, emit.value(peak)), peak)
            builder.store(builder.fadd(emit.rough_root(size), emit.value(roots)), roots)
        folds = (squares, builder.fadd), (peak, emit.larger), (roots, builder.fadd)
        found = [builder.extract_element(emit.fold(emit.value(v), f), I32(0)) for v, f in folds]
        return context.make_tuple(builder, result, found)

    return result(values, types.int64), generate


@intrinsic
def _store_rounded(_: Any, pairs: Any, values: Any, count: Any, factor: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit, (pairs, values, count, factor) = Emitter(builder), arguments
        with emit.loop(0, count, _LANES) as index:
            scaled = builder.fmul(
                emit.load(emit.at(values, index), _LANES), emit.splat(factor, _LANES)
            )
            emit.store(emit.at(pairs, builder.lshr(index, index.type(1))), emit.to_int16(scaled))

    return types.void(pairs, values, types.int64, types.float32), generate


@intrinsic
def _add_column(_: Any, sums: Any, scales: Any, pairs: Any, value: Any, half: Any) -> Any:
    """Add `value` times a panel's weights for one input: that `half` of each of these pairs."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit, (sums, scales, pairs, value, half) = Emitter(builder), arguments
        integers = emit.from_int16(emit.load(pairs, PANEL_WIDTH), half)
        weights = builder.fmul(integers, emit.load(scales, PANEL_WIDTH))
        total = emit.accumulator(emit.load(sums, PANEL_WIDTH))
        emit.multiply_add(total, weights, emit.splat(value, PANEL_WIDTH))
        emit.store(sums, emit.value(total))

    return types.void(sums, scales, pairs, types.float32, types.int32), generate
