"""The inner loop of the delta rule, in LLVM's vector instructions. numba would not keep its vectors in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from relax_backends.kernels.cpu.vectors import FLOAT, INT32, INT64, LANES, VECTOR, emit_multiply_add, emit_pointer

_VECTORS = 4


def _sweep(_: Any, state: Any, shape: Any, decay: Any, left: Any, right: Any, reader: Any, result: Any) -> Any:
    """`state = decay * state + outer(left, right)` unless `left` is 0, and then `result = reader @ state`.

    All but `shape` and `decay` are addresses of contiguous floats.
    """

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        rows, columns = cgutils.unpack_tuple(builder, arguments[1])
        whole = builder.and_(columns, INT64(-LANES * _VECTORS))
        with builder.if_else(builder.icmp_signed("!=", arguments[3], INT64(0))) as branches:
            for branch, writes in zip(branches, (True, False), strict=True):
                with branch:
                    with cgutils.for_range_slice(builder, INT64(0), whole, INT64(LANES * _VECTORS)) as (column, _):
                        _columns(builder, arguments, rows, columns, column, [VECTOR] * _VECTORS, writes)
                    with cgutils.for_range_slice(builder, whole, columns, INT64(1)) as (column, _):
                        _columns(builder, arguments, rows, columns, column, [FLOAT], writes)

    address = types.int64
    return types.void(address, types.UniTuple(address, 2), types.float32, *[address] * 4), generate


sweep: Any = intrinsic(_sweep)


def _columns(
    builder: Any, arguments: Any, rows: Any, columns: Any, first: Any, kinds: list[Any], writes: bool
) -> None:
    state, _, decay, left, right, reader, result = arguments

    def cells(address: Any, index: Any) -> list[Any]:
        return [emit_pointer(builder, kind, address, index, INT64(4), at) for at, kind in enumerate(kinds)]

    def spread(value: Any) -> Any:
        if kinds[0] == FLOAT:
            return value
        alone = builder.insert_element(VECTOR(ir.Undefined), value, INT32(0))
        return builder.shuffle_vector(alone, alone, ir.VectorType(INT32, LANES)(None))

    def entry(address: Any, row: Any) -> Any:
        return spread(builder.load(emit_pointer(builder, FLOAT, address, row, INT64(4))))

    added = [builder.load(cell, align=4) for cell in cells(right, first)] if writes else []
    sums, kept = [cgutils.alloca_once_value(builder, kind(None)) for kind in kinds], spread(decay)
    with cgutils.for_range_slice(builder, INT64(0), rows, INT64(1)) as (row, _):
        weight, factor = entry(reader, row), entry(left, row) if writes else None
        for at, cell in enumerate(cells(state, builder.add(builder.mul(row, columns), first))):
            value = builder.load(cell, align=4)
            if writes:
                builder.store(
                    value := emit_multiply_add(builder, factor, added[at], builder.fmul(kept, value)), cell, align=4
                )
            builder.store(emit_multiply_add(builder, weight, value, builder.load(sums[at])), sums[at])
    for total, cell in zip(sums, cells(result, first), strict=True):
        builder.store(builder.load(total), cell, align=4)
