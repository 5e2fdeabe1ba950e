"""Run compiled code on torch's own OpenMP threads.

Numba's `prange` brings a second thread pool wherever the system has no OpenMP library, as in slim
container images. The two pools then fight for the cores, and decoding is four times slower.
"""

import ctypes
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_lora_kernels.cpu.vectors import I8, I32, I64

# Which part of the work to do, of how many, and a counter that all parts share, starting at 0.
Part = tuple[int, int, Any]
_PART = types.Tuple([types.int64, types.int64, types.CPointer(types.int64)])

_BODY = ir.FunctionType(ir.VoidType(), [I8.as_pointer()])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_BODY.as_pointer(), I8.as_pointer(), I32, I32])


def find_openmp() -> int:
    """The address of `GOMP_parallel` in the OpenMP library that torch uses, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


def in_parallel(routine: Any) -> Any:
    """An intrinsic `run(openmp, count, arguments)` that calls `routine(part, *arguments)` for each
    of `count` parts. Threads claim parts, so it does not matter how many OpenMP provides."""

    @intrinsic
    def run(_: Any, openmp: Any, count: Any, arguments: Any) -> Any:
        routine.compile((_PART, *arguments))
        compiled = routine.overloads[(_PART, *arguments)]

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            openmp, count, arguments = values
            # The next part, the shared counter, a failure flag, the count and the arguments.
            state = cgutils.make_anonymous_struct(builder, [I64(0)] * 3 + [count, arguments])
            shared = cgutils.alloca_once_value(builder, state)
            body = _emit_body(context, builder.module, compiled, shared.type)
            data = builder.bitcast(shared, I8.as_pointer())
            has_no_openmp = builder.icmp_signed("==", openmp, I64(0))
            is_alone = builder.or_(has_no_openmp, builder.icmp_signed("==", count, I64(1)))
            with builder.if_else(is_alone) as (alone, together):
                with alone:
                    builder.call(body, [data])
                with together:
                    parallel = builder.inttoptr(openmp, _GOMP_PARALLEL.as_pointer())
                    builder.call(parallel, [body, data, builder.trunc(count, I32), I32(0)])
            failed = builder.load(cgutils.gep_inbounds(builder, shared, 0, 2))
            with builder.if_then(builder.icmp_signed("!=", failed, I64(0))):
                # Allocating scratch space is all that can raise in a kernel.
                context.call_conv.return_user_exc(builder, MemoryError, ("A CPU kernel failed.",))

        return types.void(types.int64, types.int64, arguments), generate

    return run


def _emit_body(context: Any, module: Any, compiled: Any, state_type: Any) -> Any:
    """What each thread runs: claim a part and call the routine, until none is left."""
    context.add_linking_libs([compiled.library])
    body = ir.Function(module, _BODY, module.get_unique_name("thread_body"))
    body.linkage = "internal"
    builder = ir.IRBuilder(body.append_basic_block())
    state = builder.bitcast(body.args[0], state_type)
    next_part, counter, failed, count, arguments = (
        cgutils.gep_inbounds(builder, state, 0, field) for field in range(5)
    )
    count, arguments = builder.load(count), cgutils.unpack_tuple(builder, builder.load(arguments))
    with cgutils.for_range(builder, count):
        index = builder.atomic_rmw("add", next_part, I64(1), "monotonic")
        with builder.if_then(builder.icmp_signed(">=", index, count)):
            builder.ret_void()
        part = context.make_tuple(builder, _PART, [index, count, counter])
        status, _ = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, [part, *arguments]
        )
        with builder.if_then(status.is_error):
            builder.store(I64(1), failed)
    builder.ret_void()
    return body
