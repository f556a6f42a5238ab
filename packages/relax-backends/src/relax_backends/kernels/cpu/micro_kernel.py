"""The innermost loop of a matmul, in LLVM's vector instructions. numba would not keep its sums in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from relax_backends.kernels.cpu.vectors import (
    FLOAT,
    INT32,
    INT64,
    LANES,
    VECTOR,
    emit_multiply_add,
    emit_pointer,
    emit_prefetch,
)

VECTORS = 4 if LANES == 16 else 2
ROWS, COLUMNS = 6, LANES * VECTORS
"""The sums of a tile of this size take three quarters of the vector registers."""
_UNROLLED = 8


def _multiply_tile(_: Any, left: Any, right: Any, output: Any, shape: Any, adds: Any, ahead: Any) -> Any:
    """`output = left @ right`, or `+=` if it `adds`. It writes all `ROWS` rows, and whole vectors of columns.

    `left` is an address with a row stride and a column stride. `right` and `output` are addresses with a row stride.
    Strides are in bytes. `shape` is the rows of `left`, its columns, and the columns of `right`. What lies `ahead`
    bytes past `left` is fetched meanwhile.
    """

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        left, right, output, (rows, depth, columns) = (cgutils.unpack_tuple(builder, part) for part in arguments[:4])
        needed = builder.sdiv(builder.add(columns, INT64(LANES - 1)), INT64(LANES))
        for vectors in range(1, VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", needed, INT64(vectors))):
                sums = _sums(builder, left, right, rows, depth, vectors, ahead=arguments[5])
                _store(builder, sums, output, adds=arguments[4])

    pair, triple = (types.UniTuple(types.int64, size) for size in (2, 3))
    return types.void(triple, pair, pair, triple, types.boolean, types.int64), generate


multiply_tile: Any = intrinsic(_multiply_tile)


def _sums(builder: Any, left: Any, right: Any, rows: Any, depth: Any, vectors: int, ahead: Any) -> list[list[Any]]:
    sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(vectors)] for _ in range(ROWS)]
    starts = [left[0]]
    for row in map(INT64, range(1, ROWS)):
        # Rows past the end read the first one again.
        start = builder.add(left[0], builder.mul(row, left[1]))
        starts.append(builder.select(builder.icmp_signed("<", row, rows), start, left[0]))

    def add_term(index: Any, stride: Any) -> None:
        places = [emit_pointer(builder, VECTOR, right[0], index, right[1], vector) for vector in range(vectors)]
        columns = [builder.load(place, align=4) for place in places]
        for start, own in zip(starts, sums, strict=True):
            value = builder.load(emit_pointer(builder, FLOAT, start, index, stride))
            first = builder.insert_element(VECTOR(ir.Undefined), value, INT32(0))
            spread = builder.shuffle_vector(first, first, ir.VectorType(INT32, LANES)(None))
            for column, total in zip(columns, own, strict=True):
                builder.store(emit_multiply_add(builder, spread, column, builder.load(total)), total)

    is_contiguous = builder.icmp_signed("==", left[2], INT64(4))
    unrolled = builder.select(is_contiguous, builder.and_(depth, INT64(-_UNROLLED)), INT64(0))
    with cgutils.for_range_slice(builder, INT64(0), unrolled, INT64(_UNROLLED)) as (index, _):
        for start in starts:
            emit_prefetch(builder, builder.add(builder.add(start, ahead), builder.mul(index, INT64(4))))
        for offset in range(_UNROLLED):
            add_term(builder.add(index, INT64(offset)), INT64(4))
    with cgutils.for_range_slice(builder, unrolled, depth, INT64(1)) as (index, _):
        add_term(index, left[2])
    return sums


def _store(builder: Any, sums: list[list[Any]], output: Any, adds: Any) -> None:
    cells = [
        (builder.load(total), emit_pointer(builder, VECTOR, output[0], INT64(row), output[1], vector))
        for row, own in enumerate(sums)
        for vector, total in enumerate(own)
    ]
    with builder.if_else(adds) as (adding, overwriting):
        with adding:
            for total, cell in cells:
                builder.store(builder.fadd(total, builder.load(cell, align=4)), cell, align=4)
        with overwriting:
            for total, cell in cells:
                builder.store(total, cell, align=4)
