"""The inner loops of every matrix product, held in registers.

A matrix is a pair (pointer, row stride). `c` and `a` are fp32; `b` may be 16-bit and is widened
as it is loaded. If `b` is int32, it and `a` hold the words that `integers` describes. Each
output is summed in an order that does not depend on the tile it falls in, so a row's result is the
same, bit for bit, whatever shares its batch.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_lora_kernels.cpu.integers import BLOCK_WORDS
from vllm_lora_kernels.cpu.target import PANEL_WIDTH, TARGET, TILE_ROWS
from vllm_lora_kernels.cpu.vectors import BFLOAT16, I32, I64, Emitter, out_of_line

STRIP = 16  # Columns of a paged matrix that are loaded together.
# Cache lines that an integer tile fetches from each stream, with each word of its depth.
INTEGER_PREFETCHES = TARGET.lanes // 8

# Emits the loop down `b`: yields k and that row's `width` values from `column` on.
_Reader = Callable[[Emitter, list[Any], Any, Any, Any, int], Iterator[tuple[Any, Any]]]


class _Tile(NamedTuple):
    """What one tile multiplies, and where its sums go."""

    inputs: list[Any]  # A pointer for each row.
    outputs: list[Any]
    b: list[Any]
    element: Any  # Of `b`.
    depth: Any
    column: Any
    width: int
    adds: Any
    fetch: Callable[[int], None]


def _streams(emit: Emitter, ahead: list[Any]) -> Callable[[int], None]:
    """`ahead` is any number of addresses, each followed by a step in bytes: memory needed next.
    Returns a function that emits the prefetches for one step of each, in so many parts."""
    cursors = [emit.accumulator(address) for address in ahead[::2]]

    def fetch(num_parts: int) -> None:
        for cursor, step in zip(cursors, ahead[1::2], strict=True):
            address = emit.value(cursor)
            for part in range(num_parts):
                offset = emit.builder.udiv(emit.builder.mul(step, I64(part)), I64(num_parts))
                emit.prefetch(emit.builder.add(address, offset))
            emit.builder.store(emit.builder.add(address, step), cursor)

    return fetch


def _sum_floats(emit: Emitter, tile: _Tile, read: _Reader) -> None:
    sums = [emit.accumulator(emit.zeros(tile.width)) for _ in tile.inputs]
    for k, weights in read(emit, tile.b, tile.element, tile.depth, tile.column, tile.width):
        tile.fetch(1)
        for start, total in zip(tile.inputs, sums, strict=True):
            emit.multiply_add(total, emit.broadcast(emit.at(start, k), tile.width), weights)
    _store_sums(emit, list(zip(tile.outputs, sums, strict=True)), tile.adds)


def _sum_integers(emit: Emitter, tile: _Tile) -> None:
    """Sum each block in 32 bits, and add that, times its two scales, to the output."""
    builder, lanes, (origin, stride) = emit.builder, TARGET.lanes, tile.b
    columns, kind = range(0, tile.width, lanes), ir.VectorType(I32, lanes)
    # These lie on the stack. The output's rows may be so far apart that they share a cache set.
    results = [[emit.accumulator(emit.zeros(lanes)) for _ in columns] for _ in tile.inputs]
    cells = [
        (emit.at(output, column), result)
        for output, own in zip(tile.outputs, results, strict=True)
        for column, result in zip(columns, own, strict=True)
    ]
    with emit.loop(0, tile.depth, BLOCK_WORDS) as first:
        end = builder.add(first, I64(BLOCK_WORDS))
        end = builder.select(builder.icmp_signed("<", end, tile.depth), end, tile.depth)
        sums = [[emit.accumulator(ir.Constant(kind, None)) for _ in columns] for _ in tile.inputs]
        tile.fetch(INTEGER_PREFETCHES)
        with emit.loop(builder.add(first, I64(1)), end) as k:
            tile.fetch(INTEGER_PREFETCHES)
            weights = [emit.load(emit.at(origin, (k, stride), c), lanes) for c in columns]
            for start, totals in zip(tile.inputs, sums, strict=True):
                pair = emit.broadcast(emit.at(start, k), lanes)
                for total, pairs in zip(totals, weights, strict=True):
                    emit.multiply_add_pairs(total, pair, pairs, str(TARGET.integer_product))
        scales = [emit.load(emit.at(origin, (first, stride), c), lanes) for c in columns]
        for start, row, totals in zip(tile.inputs, results, sums, strict=True):
            own = emit.broadcast(emit.at(start, first), lanes)
            for result, total, scale in zip(row, totals, scales, strict=True):
                scaled = builder.fmul(builder.sitofp(emit.value(total), own.type), scale)
                emit.multiply_add(result, scaled, own)
    _store_sums(emit, cells, tile.adds)


def _store_sums(emit: Emitter, cells: list[tuple[Any, Any]], adds: Any) -> None:
    """Write or add each accumulator to its output."""
    with emit.builder.if_then(adds):
        for output, total in cells:
            value = emit.value(total)
            emit.builder.store(emit.builder.fadd(emit.load(output, value.type.count), value), total)
    for output, total in cells:
        emit.store(output, emit.value(total))


def _outer_product(read: _Reader, widths: list[int], heights: list[int]) -> Any:
    """Build `c[rows, columns] (+)= a[rows, depth] @ b[depth, columns]` from these tile sizes.
    One step of `ahead` is fetched with each row of `b`."""

    @intrinsic
    def product(_: Any, c: Any, a: Any, b: Any, shape: Any, add: Any, ahead: Any) -> Any:
        element = b[0].dtype

        def generate(builder: Any, arguments: Any) -> None:
            emit = Emitter(builder)
            (c, c_stride), (a, a_stride), b, (rows, columns, depth), stream = (
                cgutils.unpack_tuple(builder, arguments[index]) for index in (0, 1, 2, 3, 5)
            )
            fetch = _streams(emit, stream)
            for column, width in emit.spans(columns, widths):
                # Narrow tiles only finish odd widths, and each one takes time to compile.
                for row, height in emit.spans(rows, heights if width >= STRIP else [2, 1]):
                    inputs = [emit.at(a, (row, a_stride), (i, a_stride)) for i in range(height)]
                    outputs = [
                        emit.at(c, (row, c_stride), (i, c_stride), column) for i in range(height)
                    ]
                    adds = arguments[4]
                    tile = _Tile(inputs, outputs, b, element, depth, column, width, adds, fetch)
                    if element == types.int32:
                        _sum_integers(emit, tile)
                    else:
                        _sum_floats(emit, tile, read)

        sizes, streams = types.UniTuple(types.int64, 3), types.Tuple([types.int64] * len(ahead))
        return types.void(c, a, b, sizes, types.boolean, streams), out_of_line(
            f"multiply{read.__name__}_{element}_{len(ahead)}", generate
        )

    return product


def _rows(emit: Emitter, b: list[Any], element: Any, depth: Any, column: Any, width: int) -> Any:
    with emit.loop(0, depth) as k:
        yield k, emit.load(emit.at(b[0], (k, b[1]), column), width, element)


def _panel(emit: Emitter, b: list[Any], element: Any, depth: Any, column: Any, width: int) -> Any:
    if element != BFLOAT16:
        yield from _rows(emit, b, element, depth, column, width)
        return
    with emit.loop(0, depth) as k:
        yield k, emit.load_pairs(emit.at(b[0], (k, b[1]), column), width)


def _keys(emit: Emitter, b: list[Any], element: Any, depth: Any, column: Any, width: int) -> Any:
    origin, stride, pages, page_step = b
    strips = []
    for offset in range(0, width, STRIP):
        first = emit.builder.add(column, I64(offset))
        page = emit.builder.load(emit.at(pages, emit.builder.udiv(first, stride)))
        strips.append(emit.at(origin, (page, page_step), emit.builder.urem(first, stride)))
    with emit.loop(0, depth) as k:
        loaded = [emit.load(emit.at(s, (k, stride)), min(width, STRIP), element) for s in strips]
        yield k, emit.join(loaded)


def _values(emit: Emitter, b: list[Any], element: Any, depth: Any, column: Any, width: int) -> Any:
    origin, stride, pages, page_step, page_rows = b
    builder = emit.builder
    with emit.loop(0, depth, page_rows) as first:
        page = builder.load(emit.at(pages, builder.udiv(first, page_rows)))
        start, left = emit.at(origin, (page, page_step), column), builder.sub(depth, first)
        count = builder.select(builder.icmp_signed("<", left, page_rows), left, page_rows)
        with emit.loop(0, count) as k:
            yield builder.add(first, k), emit.load(emit.at(start, (k, stride)), width, element)


_WIDTHS, _HEIGHTS = sorted({PANEL_WIDTH, STRIP, 4, 1}, reverse=True), [TILE_ROWS, 4, 3, 2, 1]

# For one whole panel of a packed weight.
multiply_panel = _outer_product(_panel, [PANEL_WIDTH], list(range(TILE_ROWS, 0, -1)))
# For any number of columns of a row-major `b`.
multiply = _outer_product(_rows, _WIDTHS, _HEIGHTS)
# These two take a `b` in pages: (pointer, row stride, page numbers, values from page to page).
# Here pages lie side by side. If there are several, they are whole strips wide.
multiply_keys = _outer_product(_keys, _WIDTHS, _HEIGHTS)
# Here they lie one below the other, and a fifth field is their number of rows.
multiply_values = _outer_product(_values, _WIDTHS, _HEIGHTS)


@intrinsic
def multiply_transposed(_: Any, c: Any, a: Any, b: Any, shape: Any, ahead: Any) -> Any:
    """c[rows, columns] = a[rows, depth] @ b[columns, depth]ᵀ, for few columns (a LoRA rank).
    One step of `ahead` is fetched with each register of four columns."""
    element = b[0].dtype

    def generate(builder: Any, arguments: Any) -> None:
        emit = Emitter(builder)
        (c, c_stride), (a, a_stride), (b, b_stride), (rows, columns, depth), stream = (
            cgutils.unpack_tuple(builder, argument) for argument in arguments
        )
        fetch = _streams(emit, stream)
        vector_depth = builder.sub(depth, builder.urem(depth, I64(TARGET.lanes)))
        for row, height in emit.spans(rows, [TARGET.registers // 8, 1]):
            for column, count in emit.spans(columns, [4, 1]):
                lefts = [emit.at(a, (row, a_stride), (i, a_stride)) for i in range(height)]
                rights = [emit.at(b, (column, b_stride), (j, b_stride)) for j in range(count)]
                cells = [(i, j) for i in range(height) for j in range(count)]
                totals = [emit.zeros(TARGET.lanes)] * len(cells)
                for start, stop, width in (0, vector_depth, TARGET.lanes), (vector_depth, depth, 1):
                    sums = [emit.accumulator(total) for total in totals]
                    with emit.loop(start, stop, width) as k:
                        fetch(2)
                        left = [emit.load(emit.at(pointer, k), width) for pointer in lefts]
                        right = [
                            emit.load(emit.at(pointer, k), width, element) for pointer in rights
                        ]
                        for (i, j), total in zip(cells, sums, strict=True):
                            emit.multiply_add(total, left[i], right[j])
                    totals = [emit.fold(emit.value(total), builder.fadd) for total in sums]
                for (i, j), total in zip(cells, totals, strict=True):
                    emit.store(emit.at(c, (row, c_stride), (i, c_stride), column, j), total)

    sizes, streams = types.UniTuple(types.int64, 3), types.Tuple([types.int64] * len(ahead))
    name = f"multiply_transposed_{element}_{len(ahead)}"
    return types.void(c, a, b, sizes, streams), out_of_line(name, generate)
