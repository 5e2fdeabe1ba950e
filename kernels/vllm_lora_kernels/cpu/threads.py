"""Run compiled code on torch's own OpenMP threads.

Numba's `prange` brings a second thread pool wherever the system has no OpenMP library, as in slim
container images. The two pools then fight for the cores, and decoding is four times slower.

Every kernel has the same native entry, which takes a list of pointers, one for each argument. A
number points to its 64 bits, and an array to its address followed by its shape. So a call can be
stored, and made again with other arrays.
"""

import ctypes
import functools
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

# An entry takes the arguments' address and a partition, and returns whether it failed.
_ENTRY = ir.FunctionType(I32, [I64, I64, I64, I64.as_pointer()])
_MEMBER = ir.FunctionType(ir.VoidType(), [I64.as_pointer()])
_OPENMP = {
    "GOMP_parallel": ir.FunctionType(
        ir.VoidType(), [_MEMBER.as_pointer(), I64.as_pointer(), I32, I32]
    ),
    "GOMP_barrier": ir.FunctionType(ir.VoidType(), []),
    "omp_get_thread_num": ir.FunctionType(I32, []),
    "omp_get_num_threads": ir.FunctionType(I32, []),
}
# A call is a row of words, as long as a cache line. If `WAITS`, all earlier calls end before it.
ENTRY, ARGUMENTS, WAITS, _COUNTER, _FAILED = range(5)
CALL_WORDS = 8


def find_openmp() -> int:
    """The address of a table of functions from the OpenMP library that torch uses, or 0."""
    table = _openmp_table()
    return ctypes.addressof(table) if table else 0


@functools.cache
def _openmp_table() -> Any:
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = [ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _OPENMP]
    except (OSError, AttributeError):
        return None
    return (ctypes.c_void_p * len(functions))(*functions)


@intrinsic
def run_partitions(_: Any, openmp: Any, count: Any, entry: Any, arguments: Any) -> Any:
    """Run a kernel in `count` partitions, on however many threads OpenMP provides."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        openmp, count, *fields = values
        words = cgutils.pack_array(builder, fields + [I64(0)] * (CALL_WORDS - len(fields)))
        call = builder.ptrtoint(cgutils.alloca_once_value(builder, words), I64)
        _emit_run(context, builder, [openmp, count, call, I64(1)])

    return types.void(types.int64, types.int64, types.int64, types.int64), generate


@intrinsic
def run_calls(_: Any, openmp: Any, count: Any, calls: Any, num_calls: Any) -> Any:
    """`run_partitions` for each of the calls at an address, in one team of threads."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _emit_run(context, builder, list(values))

    return types.void(types.int64, types.int64, types.int64, types.int64), generate


def _emit_run(context: Any, builder: Any, settings: list[Any]) -> None:
    openmp, count, calls, num_calls = settings
    with cgutils.for_range(builder, num_calls) as loop:
        for field in _COUNTER, _FAILED:
            builder.store(I64(0), _field(builder, calls, loop.index, field))
    has_no_openmp = builder.icmp_signed("==", openmp, I64(0))
    is_alone = builder.or_(has_no_openmp, builder.icmp_signed("==", count, I64(1)))
    with builder.if_else(is_alone) as (alone, together):
        with alone:
            _emit_share(builder, settings, None)
        with together:
            stored = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, settings))
            team = builder.bitcast(stored, I64.as_pointer()), builder.trunc(count, I32), I32(0)
            _call_openmp(builder, openmp, "GOMP_parallel", _member(builder.module), *team)
    with cgutils.for_range(builder, num_calls) as loop:
        failed = builder.load(_field(builder, calls, loop.index, _FAILED))
        with builder.if_then(builder.icmp_signed("!=", failed, I64(0))):
            # Allocating scratch space is all that can raise in a kernel.
            context.call_conv.return_user_exc(builder, MemoryError, ("A CPU kernel failed.",))


def _member(module: Any) -> Any:
    """Emit the function that each of a team's threads runs."""
    function = ir.Function(module, _MEMBER, module.get_unique_name("team_member"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    settings = [builder.load(builder.gep(function.args[0], [I64(i)])) for i in range(4)]
    names = "omp_get_thread_num", "omp_get_num_threads"
    place = [builder.sext(_call_openmp(builder, settings[0], name), I64) for name in names]
    _emit_share(builder, settings, place)
    builder.ret_void()
    return function


def _emit_share(builder: Any, settings: list[Any], place: list[Any] | None) -> None:
    """Emit a thread's partitions of every call. `place` is its number and the size of its team."""
    (openmp, count, calls, num_calls), (first, step) = settings, place or (I64(0), I64(1))
    with cgutils.for_range(builder, num_calls) as loop:
        entry, arguments, waits, counter, failed = (
            _field(builder, calls, loop.index, field) for field in range(_FAILED + 1)
        )
        if place:
            with builder.if_then(builder.icmp_signed("!=", builder.load(waits), I64(0))):
                _call_openmp(builder, openmp, "GOMP_barrier")
        with cgutils.for_range_slice(builder, first, count, step) as (index, _):
            function = builder.inttoptr(builder.load(entry), _ENTRY.as_pointer())
            status = builder.call(function, [builder.load(arguments), index, count, counter])
            with builder.if_then(builder.icmp_signed("!=", status, I32(0))):
                builder.store(I64(1), failed)


def _field(builder: Any, calls: Any, call: Any, field: int) -> Any:
    offset = builder.add(builder.mul(call, I64(CALL_WORDS)), I64(field))
    return builder.gep(builder.inttoptr(calls, I64.as_pointer()), [offset])


def _call_openmp(builder: Any, table: Any, name: str, *arguments: Any) -> Any:
    functions = builder.inttoptr(table, _OPENMP[name].as_pointer().as_pointer())
    function = builder.load(builder.gep(functions, [I64(list(_OPENMP).index(name))]))
    return builder.call(function, arguments)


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
    context.add_linking_libs([compiled.library])
    entry = ir.Function(module, _ENTRY, module.get_unique_name("kernel_entry"))
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    listed = builder.inttoptr(entry.args[0], I64.as_pointer().as_pointer())
    arguments = [
        _read_argument(context, builder, kind, builder.load(builder.gep(listed, [I64(index)])))
        for index, kind in enumerate(compiled.signature.args[1:])
    ]
    part = context.make_tuple(builder, _PARTITION, entry.args[1:])
    status, _ = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, [part, *arguments]
    )
    builder.ret(builder.zext(status.is_error, I32))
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
