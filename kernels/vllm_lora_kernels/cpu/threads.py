"""Run compiled code on torch's own OpenMP threads.

Numba's `prange` brings a second thread pool wherever the system has no OpenMP library, as in slim
container images. The two pools then fight for the cores, and decoding is four times slower.

Every kernel has the same native entry, which takes a list of pointers, one for each argument. A
number points to its 64 bits, and an array to its address followed by its shape. So a call can be
stored, and made again with other arrays.
"""

import ctypes
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_lora_kernels.cpu.vectors import I8, I32, I64

# One thread's work: its index, the number of partitions, and their shared counter, starting at 0.
Partition = tuple[int, int, Any]
_PARTITION = types.Tuple([types.int64, types.int64, types.CPointer(types.int64)])

_ARGUMENTS = I64.as_pointer().as_pointer()
# The next partition, the shared counter, a failure flag, the partition count and the arguments.
_STATE = ir.LiteralStructType([I64, I64, I64, I64, _ARGUMENTS])
_ENTRY = ir.FunctionType(ir.VoidType(), [_STATE.as_pointer()])
_GOMP_PARALLEL = ir.FunctionType(
    ir.VoidType(), [_ENTRY.as_pointer(), _STATE.as_pointer(), I32, I32]
)


def find_openmp() -> int:
    """The address of `GOMP_parallel` in the OpenMP library that torch uses, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


@intrinsic
def run_partitions(_: Any, openmp: Any, count: Any, entry: Any, arguments: Any) -> Any:
    """Run a kernel in `count` partitions. Threads claim them, so it does not matter how many
    threads OpenMP provides."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        openmp, count, entry, arguments = values
        fields = [I64(0)] * 3 + [count, builder.inttoptr(arguments, _ARGUMENTS)]
        state = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        entry = builder.inttoptr(entry, _ENTRY.as_pointer())
        has_no_openmp = builder.icmp_signed("==", openmp, I64(0))
        is_alone = builder.or_(has_no_openmp, builder.icmp_signed("==", count, I64(1)))
        with builder.if_else(is_alone) as (alone, together):
            with alone:
                builder.call(entry, [state])
            with together:
                parallel = builder.inttoptr(openmp, _GOMP_PARALLEL.as_pointer())
                builder.call(parallel, [entry, state, builder.trunc(count, I32), I32(0)])
        failed = builder.load(cgutils.gep_inbounds(builder, state, 0, 2))
        with builder.if_then(builder.icmp_signed("!=", failed, I64(0))):
            # Allocating scratch space is all that can raise in a kernel.
            context.call_conv.return_user_exc(builder, MemoryError, ("A CPU kernel failed.",))

    return types.void(types.int64, types.int64, types.int64, types.int64), generate


@intrinsic
def describe(_: Any, arguments: Any) -> Any:
    """The address of a list of pointers for these arguments, on the caller's stack."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, values[0]), strict=True):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, value)
                shape = cgutils.unpack_tuple(builder, array.shape)
                words = [builder.ptrtoint(array.data, I64), *shape]
            else:
                words = [builder.bitcast(value, I64)]
            stored = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
            pointers.append(builder.bitcast(stored, I8.as_pointer()))
        listed = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, pointers))
        return builder.ptrtoint(listed, I64)

    is_plain = (
        kind.layout == "C" if isinstance(kind, types.Array) else kind in (types.int64, types.double)
        for kind in arguments
    )
    return (types.int64(arguments), generate) if all(is_plain) else None


def entry_of(routine: Any) -> Any:
    """An intrinsic: the address of the entry that calls `routine(part, *arguments)`, compiled for
    the types of the arguments that it is given."""

    @intrinsic
    def entry(_: Any, arguments: Any) -> Any:
        routine.compile((_PARTITION, *arguments))
        compiled = routine.overloads[(_PARTITION, *arguments)]

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.ptrtoint(_emit_entry(context, builder.module, compiled), I64)

        return types.int64(arguments), generate

    return entry


def _emit_entry(context: Any, module: Any, compiled: Any) -> Any:
    """Emit each thread's loop: claim a partition and call the routine, until none is left."""
    context.add_linking_libs([compiled.library])
    entry = ir.Function(module, _ENTRY, module.get_unique_name("thread_entry"))
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    next_part, counter, failed, count, listed = (
        cgutils.gep_inbounds(builder, entry.args[0], 0, field) for field in range(5)
    )
    count, listed = builder.load(count), builder.load(listed)
    arguments = [
        _read_argument(context, builder, kind, builder.load(builder.gep(listed, [I64(index)])))
        for index, kind in enumerate(compiled.signature.args[1:])
    ]
    with cgutils.for_range(builder, count):
        index = builder.atomic_rmw("add", next_part, I64(1), "monotonic")
        with builder.if_then(builder.icmp_signed(">=", index, count)):
            builder.ret_void()
        part = context.make_tuple(builder, _PARTITION, [index, count, counter])
        status, _ = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, [part, *arguments]
        )
        with builder.if_then(status.is_error):
            builder.store(I64(1), failed)
    builder.ret_void()
    return entry


def _read_argument(context: Any, builder: Any, kind: Any, words: Any) -> Any:
    if not isinstance(kind, types.Array):
        return builder.bitcast(builder.load(words), context.get_value_type(kind))
    address, *shape = (builder.load(builder.gep(words, [I64(i)])) for i in range(1 + kind.ndim))
    strides = [I64(kind.dtype.bitwidth // 8)]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(address, array.data.type)
    # With no owner, threads do not contend for its reference count.
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()
