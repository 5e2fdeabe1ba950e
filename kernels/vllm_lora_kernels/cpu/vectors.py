"""Emit LLVM vector code: loads that widen to fp32, multiply-adds and loops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils

F32, F16 = ir.FloatType(), ir.HalfType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
# Numba has no 16-bit floats, so its integer types stand for them, and a record for an integer.
BFLOAT16, FLOAT16 = types.uint16, types.int16
INT16_RECORD = np.dtype([("value", np.int16)])
INT16 = from_dtype(INT16_RECORD)


class Emitter:
    """A thin layer over an `IRBuilder`. LLVM splits a wide vector into as many registers as
    the processor needs, so the same code serves AVX2, AVX-512 and NEON."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def at(self, pointer: Any, *offsets: Any) -> Any:
        """Add the offsets to a pointer. A pair stands for its product."""
        for offset in offsets:
            if isinstance(offset, tuple):
                offset = self.builder.mul(*map(_index, offset))
            pointer = self.builder.gep(pointer, [_index(offset)])
        return pointer

    def load(self, pointer: Any, width: int, element: Any = types.float32) -> Any:
        if element == types.float32:
            return self._load_raw(pointer, F32, width)
        if element == INT16:
            return self.builder.sitofp(self._load_raw(pointer, I16, width), _floats(width))
        if element == FLOAT16:
            return self.builder.fpext(self._load_raw(pointer, F16, width), _floats(width))
        words = self.builder.zext(self._load_raw(pointer, I16, width), ir.VectorType(I32, width))
        return self.builder.bitcast(self.builder.shl(words, _all(words, 16)), _floats(width))

    def load_pairs(self, pointer: Any, width: int) -> Any:
        """Load bf16 that is stored with columns j and j + width / 2 in one 32-bit word.

        A shift or a mask then widens a whole register: half the work of `load`.
        """
        words = self._load_raw(pointer, I32, width // 2)
        low = self.builder.shl(words, _all(words, 16))
        high = self.builder.and_(words, _all(words, -0x10000))
        return self.builder.bitcast(self._shuffle(low, high, range(width)), _floats(width))

    def join(self, vectors: list[Any]) -> Any:
        """Concatenate one, two or four vectors."""
        while len(vectors) > 1:
            lanes, pairs = range(2 * vectors[0].type.count), zip(*[iter(vectors)] * 2, strict=True)
            vectors = [self._shuffle(left, right, lanes) for left, right in pairs]
        return vectors[0]

    def store(self, pointer: Any, vector: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=4)

    def broadcast(self, pointer: Any, width: int) -> Any:
        single = self._load_raw(pointer, F32, 1)
        return self._shuffle(single, single, [0] * width)

    def splat(self, scalar: Any, width: int) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, 1), None)
        single = self.builder.insert_element(empty, scalar, I32(0))
        return self._shuffle(single, single, [0] * width)

    def zeros(self, width: int) -> Any:
        return ir.Constant(_floats(width), None)

    def accumulator(self, initial: Any) -> Any:
        """A variable that LLVM will keep in registers."""
        slot = cgutils.alloca_once(self.builder, initial.type)
        self.builder.store(initial, slot)
        return slot

    def multiply_add(self, accumulator: Any, a: Any, b: Any) -> None:
        signature = ir.FunctionType(a.type, [a.type] * 3)
        total = self._call(f"llvm.fma.v{a.type.count}f32", signature, a, b, self.value(accumulator))
        self.builder.store(total, accumulator)

    def multiply_add_pairs(self, accumulator: Any, a: Any, b: Any, instruction: str) -> None:
        """Add to each 32-bit lane of one register the two products of its 16-bit integers."""
        builder, total = self.builder, self.value(accumulator)
        kind, halves = total.type, ir.VectorType(I16, 2 * total.type.count)
        if instruction == "vpdpwssd":
            name = f"llvm.x86.avx512.vpdpwssd.{32 * kind.count}"
            operands = total, builder.bitcast(a, kind), builder.bitcast(b, kind)
            total = self._call(name, ir.FunctionType(kind, [kind] * 3), *operands)
        else:
            signature = ir.FunctionType(kind, [halves] * 2)
            factors = (builder.bitcast(each, halves) for each in (a, b))
            total = builder.add(total, self._call("llvm.x86.avx2.pmadd.wd", signature, *factors))
        builder.store(total, accumulator)

    def unary(self, name: str, vector: Any) -> Any:
        signature = ir.FunctionType(vector.type, [vector.type])
        return self._call(f"llvm.{name}.v{vector.type.count}f32", signature, vector)

    def larger(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def rough_root(self, vector: Any) -> Any:
        """The square root to within 4%, by halving the exponent."""
        bits = self.builder.bitcast(vector, ir.VectorType(I32, vector.type.count))
        halved = self.builder.add(self.builder.lshr(bits, _all(bits, 1)), _all(bits, 0x1FBB4F2E))
        return self.builder.bitcast(halved, vector.type)

    def to_int16(self, vector: Any) -> Any:
        """Round to nearest: adding 1.5 * 2²³ leaves the integer in the low bits."""
        shifted, count = self.builder.fadd(vector, _all(vector, 12582912.0)), vector.type.count
        bits = self.builder.bitcast(shifted, ir.VectorType(I32, count))
        return self.builder.trunc(bits, ir.VectorType(I16, count))

    def from_int16(self, pairs: Any, half: Any) -> Any:
        """The first or second 16-bit integer of each lane, as a float."""
        builder, width = self.builder, pairs.type.count
        bits = builder.bitcast(pairs, ir.VectorType(I32, width))
        shift = builder.sub(I32(16), builder.mul(half, I32(16)))
        raised = builder.shl(bits, self.splat(shift, width))
        return builder.sitofp(builder.ashr(raised, _all(bits, 16)), pairs.type)

    def value(self, accumulator: Any) -> Any:
        return self.builder.load(accumulator)

    def fold(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine the lanes, in a fixed order, into a vector of one."""
        while (half := vector.type.count // 2) > 0:
            low = self._shuffle(vector, vector, range(half))
            vector = combine(low, self._shuffle(vector, vector, range(half, 2 * half)))
        return vector

    def prefetch(self, address: Any) -> None:
        """Start bringing a line into the second-level cache. Any address is safe."""
        pointer = self.builder.inttoptr(address, I8.as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        self._call("llvm.prefetch.p0", signature, pointer, I32(0), I32(2), I32(1))

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
        bounds = map(_index, (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield index

    def spans(self, count: Any, sizes: list[int]) -> Iterator[tuple[Any, int]]:
        """Cover `count` with one loop per size, largest first; yields (offset, size) in each."""
        start = I64(0)
        for size in sizes:
            left_over = self.builder.urem(self.builder.sub(count, start), I64(size))
            stop = self.builder.sub(count, left_over)
            with self.loop(start, stop, size) as offset:
                yield offset, size
            start = stop

    def _load_raw(self, pointer: Any, element: Any, width: int) -> Any:
        vector_pointer = self.builder.bitcast(pointer, ir.VectorType(element, width).as_pointer())
        return self.builder.load(vector_pointer, align=2)

    def _shuffle(self, a: Any, b: Any, lanes: Any) -> Any:
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(a, b, mask)

    def _call(self, name: str, signature: Any, *arguments: Any) -> Any:
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)


def out_of_line(name: str, generate: Callable[[Any, Any], None]) -> Callable[..., None]:
    """Emit an intrinsic's code once, as a function that LLVM will neither copy nor unroll.

    The tiles are unrolled by hand already, and this halves the time to compile them.
    """

    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        if function.is_declaration:
            function.linkage = "internal"
            for attribute in ("noinline", "optsize"):
                function.attributes.add(attribute)
            inner = ir.IRBuilder(function.append_basic_block())
            generate(inner, function.args)
            inner.ret_void()
        builder.call(function, arguments)

    return call


def _index(value: Any) -> Any:
    return I64(value) if isinstance(value, int) else value


def _floats(width: int) -> Any:
    return ir.VectorType(F32, width)


def _all(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)
