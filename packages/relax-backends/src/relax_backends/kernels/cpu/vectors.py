"""Operations that numba lacks, in LLVM's instructions. Each works on float32 at bare addresses."""

from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16 if llvmlite.binding.get_host_cpu_features().get("avx512f", False) else 8

FLOAT, INT64, INT32 = ir.FloatType(), ir.IntType(64), ir.IntType(32)
VECTOR = ir.VectorType(FLOAT, LANES)


def _floats_at(_: Any, address: Any) -> Any:
    """A pointer for an address."""
    signature = types.CPointer(types.float32)(types.int64)
    return signature, lambda _, builder, __, arguments: builder.inttoptr(arguments[0], FLOAT.as_pointer())


def _prefetch(_: Any, address: Any) -> Any:
    """Start reading an address into the cache. It need not be valid."""
    return types.void(types.int64), lambda _, builder, __, arguments: emit_prefetch(builder, arguments[0])


def _multiply_add(_: Any, left: Any, right: Any, added: Any) -> Any:
    """`left * right + added`, as one instruction where the CPU has it."""
    return types.float32(*[types.float32] * 3), lambda _, builder, __, parts: emit_multiply_add(builder, *parts)


def _dot(_: Any, left: Any, right: Any, count: Any) -> Any:
    """The dot product of `count` floats at two addresses."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        def add_terms(start: Any, first: Any, end: Any, step: int) -> Any:
            total = cgutils.alloca_once_value(builder, start)
            with cgutils.for_range_slice(builder, first, end, INT64(step)) as (index, _):
                cells = [emit_pointer(builder, start.type, base, index, INT64(4)) for base in arguments[:2]]
                terms = [builder.load(cell, align=4) for cell in cells]
                builder.store(emit_multiply_add(builder, *terms, builder.load(total)), total)
            return builder.load(total)

        whole = builder.and_(arguments[2], INT64(-LANES))
        sums = add_terms(VECTOR(None), INT64(0), whole, LANES)
        while (half := sums.type.count // 2) > 0:
            masks = [ir.VectorType(INT32, half)(list(range(first, first + half))) for first in (0, half)]
            sums = builder.fadd(*[builder.shuffle_vector(sums, sums, mask) for mask in masks])
        return add_terms(builder.extract_element(sums, INT32(0)), whole, arguments[2], 1)

    return types.float32(types.int64, types.int64, types.int64), generate


floats_at: Any = intrinsic(_floats_at)
prefetch: Any = intrinsic(_prefetch)
multiply_add: Any = intrinsic(_multiply_add)
dot: Any = intrinsic(_dot)


def emit_pointer(builder: Any, kind: Any, address: Any, index: Any, stride: Any, vector: int = 0) -> Any:
    offset = builder.add(builder.mul(index, stride), INT64(4 * LANES * vector))
    return builder.inttoptr(builder.add(address, offset), kind.as_pointer())


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, FLOAT.as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *map(INT32, (0, 2, 1)))


def emit_multiply_add(builder: Any, *parts: Any) -> Any:
    kind = parts[0].type
    return _call(builder, "llvm.fmuladd.f32" if kind == FLOAT else f"llvm.fmuladd.v{LANES}f32", kind, *parts)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
