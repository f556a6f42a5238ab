"""The innermost loop of a matmul, in LLVM's vector instructions. numba would not keep its sums in registers."""

from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_HAS_AVX512 = llvmlite.binding.get_host_cpu_features().get("avx512f", False)
LANES, VECTORS = (16, 4) if _HAS_AVX512 else (8, 2)
ROWS, COLUMNS = 6, LANES * VECTORS
"""The sums of a tile of this size take three quarters of the vector registers."""
_UNROLLED = 8

_FLOAT, _INT64, _INT32 = ir.FloatType(), ir.IntType(64), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def _floats_at(_: Any, address: Any) -> Any:
    """A pointer for an address."""
    signature = types.CPointer(types.float32)(types.int64)
    return signature, lambda _, builder, __, arguments: builder.inttoptr(arguments[0], _FLOAT.as_pointer())


def _prefetch(_: Any, address: Any) -> Any:
    """Start reading an address into the cache. It need not be valid."""
    return types.void(types.int64), lambda _, builder, __, arguments: _start_reading(builder, arguments[0])


def _multiply_tile(_: Any, left: Any, right: Any, output: Any, shape: Any, adds: Any, ahead: Any) -> Any:
    """`output = left @ right`, or `+=` if it `adds`. It writes all `ROWS` rows, and whole vectors of columns.

    `left` is an address with a row stride and a column stride. `right` and `output` are addresses with a row stride.
    Strides are in bytes. `shape` is the rows of `left`, its columns, and the columns of `right`. What lies `ahead`
    bytes past `left` is fetched meanwhile.
    """

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        left, right, output, (rows, depth, columns) = (cgutils.unpack_tuple(builder, part) for part in arguments[:4])
        needed = builder.sdiv(builder.add(columns, _INT64(LANES - 1)), _INT64(LANES))
        for vectors in range(1, VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", needed, _INT64(vectors))):
                sums = _sums(builder, left, right, rows, depth, vectors, ahead=arguments[5])
                _store(builder, sums, output, adds=arguments[4])

    pair, triple = (types.UniTuple(types.int64, size) for size in (2, 3))
    return types.void(triple, pair, pair, triple, types.boolean, types.int64), generate


floats_at: Any = intrinsic(_floats_at)
prefetch: Any = intrinsic(_prefetch)
multiply_tile: Any = intrinsic(_multiply_tile)


def _pointer(builder: Any, kind: Any, address: Any, index: Any, stride: Any, vector: int = 0) -> Any:
    offset = builder.add(builder.mul(index, stride), _INT64(4 * LANES * vector))
    return builder.inttoptr(builder.add(address, offset), kind.as_pointer())


def _function(builder: Any, name: str, result: Any, *parameters: Any) -> Any:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)


def _start_reading(builder: Any, address: Any) -> None:
    function = _function(builder, "llvm.prefetch.p0", ir.VoidType(), _FLOAT.as_pointer(), _INT32, _INT32, _INT32)
    builder.call(function, [builder.inttoptr(address, _FLOAT.as_pointer()), *map(_INT32, (0, 2, 1))])


def _sums(builder: Any, left: Any, right: Any, rows: Any, depth: Any, vectors: int, ahead: Any) -> list[list[Any]]:
    multiply_add = _function(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, _VECTOR, _VECTOR, _VECTOR)
    sums = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in range(vectors)] for _ in range(ROWS)]
    starts = [left[0]]
    for row in map(_INT64, range(1, ROWS)):
        # Rows past the end read the first one again.
        start = builder.add(left[0], builder.mul(row, left[1]))
        starts.append(builder.select(builder.icmp_signed("<", row, rows), start, left[0]))

    def add_term(index: Any, stride: Any) -> None:
        places = [_pointer(builder, _VECTOR, right[0], index, right[1], vector) for vector in range(vectors)]
        columns = [builder.load(place, align=4) for place in places]
        for start, own in zip(starts, sums, strict=True):
            value = builder.load(_pointer(builder, _FLOAT, start, index, stride))
            first = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
            spread = builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))
            for column, total in zip(columns, own, strict=True):
                builder.store(builder.call(multiply_add, [spread, column, builder.load(total)]), total)

    is_contiguous = builder.icmp_signed("==", left[2], _INT64(4))
    unrolled = builder.select(is_contiguous, builder.and_(depth, _INT64(-_UNROLLED)), _INT64(0))
    with cgutils.for_range_slice(builder, _INT64(0), unrolled, _INT64(_UNROLLED)) as (index, _):
        for start in starts:
            _start_reading(builder, builder.add(builder.add(start, ahead), builder.mul(index, _INT64(4))))
        for offset in range(_UNROLLED):
            add_term(builder.add(index, _INT64(offset)), _INT64(4))
    with cgutils.for_range_slice(builder, unrolled, depth, _INT64(1)) as (index, _):
        add_term(index, left[2])
    return sums


def _store(builder: Any, sums: list[list[Any]], output: Any, adds: Any) -> None:
    cells = [
        (builder.load(total), _pointer(builder, _VECTOR, output[0], _INT64(row), output[1], vector))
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
