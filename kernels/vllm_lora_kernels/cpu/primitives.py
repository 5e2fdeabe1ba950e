"""Small operations that Numba lacks: pointers, a work counter, 16-bit stores and a vector exp."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from vllm_lora_kernels.cpu.jit import routine
from vllm_lora_kernels.cpu.threads import Partition
from vllm_lora_kernels.cpu.vectors import BFLOAT16, F16, F32, FLOAT16, I16, I32, I64, INT16, Emitter

CACHE_LINE_BYTES = 64


@intrinsic
def pointer(_: Any, array: Any, offset: Any) -> Any:
    """A pointer to element `offset` of a contiguous array, counted from its first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.gep(data, [arguments[1]])

    return types.CPointer(array.dtype)(array, types.int64), generate


@intrinsic
def pointer_to(_: Any, address: Any, like: Any) -> Any:
    """A pointer, at a raw address, to elements of the same type as those of `like`."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, like), generate


@intrinsic
def address_of(_: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], I64)

    return types.int64(target), generate


@intrinsic
def prefetch(_: Any, address: Any, num_bytes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit = Emitter(builder)
        with emit.loop(arguments[0], builder.add(*arguments), CACHE_LINE_BYTES) as line:
            emit.prefetch(line)

    return types.void(types.int64, types.int64), generate


@intrinsic
def take_next(_: Any, part: Any) -> Any:
    """Claim the next task from an atomic counter, to balance tasks of unequal size."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.extract_value(arguments[0], 2)
        return builder.atomic_rmw("add", counter, I64(1), "monotonic")

    return types.int64(part), generate


@intrinsic
def store(_: Any, target: Any, value: Any) -> Any:
    """Store fp32 at a pointer, rounded to the nearest value of its type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place, value = arguments
        if target.dtype == FLOAT16:
            value = builder.fptrunc(value, F16)
        elif target.dtype == BFLOAT16:
            word = builder.bitcast(value, I32)
            to_even = builder.add(builder.and_(builder.lshr(word, I32(16)), I32(1)), I32(0x7FFF))
            value = builder.trunc(builder.lshr(builder.add(word, to_even), I32(16)), I16)
        elif target.dtype == INT16:  # Adding 1.5 * 2²³ leaves the integer in the low bits.
            shifted = builder.fma(value, F32(1.0), F32(12582912.0))
            value = builder.trunc(builder.bitcast(shifted, I32), I16)
        builder.store(value, builder.bitcast(place, value.type.as_pointer()))

    return types.void(target, types.float32), generate


@intrinsic
def as_bfloat16(_: Any, target: Any) -> Any:
    """The same pointer, to bf16."""
    result = types.CPointer(BFLOAT16)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(target), generate


@intrinsic
def widen(_: Any, value: Any) -> Any:
    """A 16-bit float as fp32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value == FLOAT16:
            return builder.fpext(builder.bitcast(arguments[0], F16), F32)
        return builder.bitcast(builder.shl(builder.zext(arguments[0], I32), I32(16)), F32)

    return types.float32(value), generate


@intrinsic
def largest(_: Any, values: Any, count: Any) -> Any:
    """The maximum of a positive multiple of 16 floats. LLVM would not vectorise the plain loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit, (values, count) = Emitter(builder), arguments
        best = emit.accumulator(emit.load(values, 16))
        with emit.loop(16, count, 16) as index:
            loaded = emit.load(emit.at(values, index), 16)
            builder.store(emit.larger(loaded, emit.value(best)), best)
        return builder.extract_element(emit.fold(emit.value(best), emit.larger), I32(0))

    return types.float32(values, types.int64), generate


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """eˣ to about one part in 10⁷, without a library call, so that loops vectorise.

    The argument is clamped to [-87, 88], which keeps the result finite and normal. NaN stays NaN.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fma, x = builder.fma, arguments[0]
        x = builder.select(builder.fcmp_ordered("<", x, F32(-87.0)), F32(-87.0), x)
        x = builder.select(builder.fcmp_ordered(">", x, F32(88.0)), F32(88.0), x)
        # Adding 1.5 * 2²³ rounds to an integer n, left in the low bits: eˣ = 2ⁿ * e^rest.
        shifted = fma(x, F32(1 / np.log(2)), F32(12582912.0 + 127))
        n = fma(shifted, F32(1.0), F32(-12582912.0 - 127))
        rest = fma(n, F32(2.12194440e-4), fma(n, F32(-0.693359375), x))  # ln 2 in two parts
        series = F32(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = fma(series, rest, F32(1 / factorial))
        power = builder.bitcast(builder.shl(builder.bitcast(shifted, I32), I32(23)), F32)
        return builder.fmul(series, power)

    return types.float32(types.float32), generate


@routine
def split(total: int, part: Partition) -> tuple[int, int]:
    """The start and end of this partition's even split of range(total)."""
    index, count, _ = part
    return total * index // count, total * (index + 1) // count
