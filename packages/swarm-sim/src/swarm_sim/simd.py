"""A vector of `LANES` float32 for compiled code, with arithmetic lane by lane.

Numba leaves a loop over so few lanes scalar, so the vector is a type of its own. LLVM splits it into whatever
registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from swarm_sim.records import LANES

Vector: TypeAlias = Any  # A vector, or a number that stands for itself in every lane.

_REGISTER = ir.VectorType(ir.FloatType(), LANES)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, _REGISTER)  # type: ignore[no-untyped-call]


class VectorRecord(types.Record):
    @property
    def dtype(self) -> np.dtype[np.void]:
        """Numba reads only its size. Numpy has no type for the fields."""
        return np.dtype((np.void, self.size))


_VECTOR = VectorType()
register_model(VectorRecord)(models.RecordModel)
register_model(VectorType)(_VectorModel)


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Numba passes the definition a typing context, which its callers do not."""
    return intrinsic(definition)


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Converts numbers to the result's type, by repeating them if that is a vector."""
    converted = []
    for kind, value in zip(signature.args, values, strict=True):
        if kind != _VECTOR:
            value = context.cast(builder, value, kind, types.float32)
            if signature.return_type == _VECTOR:
                first = builder.insert_element(_REGISTER(None), value, ir.IntType(32)(0))
                value = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        converted.append(value)
    return converted


def _define(operation: Callable[..., Any], instruction: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_operands(context, builder, signature, values))

    type_callable(operation)(lambda _: lambda a, b: _VECTOR if _VECTOR in (a, b) else None)
    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(operation, *kinds)(lower)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


def _chooser(comparison: str) -> Callable[[Vector, Vector], Vector]:
    def choose(_: Any, a: Any, b: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            first, second = _operands(context, builder, signature, values)
            return builder.select(builder.fcmp_ordered(comparison, first, second), first, second)

        return (_VECTOR if _VECTOR in (a, b) else types.float32)(a, b), lower

    return _intrinsic(choose)


def _sqrt(_: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_REGISTER, [_REGISTER])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f32"), values)

    return _VECTOR(_VECTOR), lower


def _all_lanes(_: Any, record: Any) -> Any:
    fields: Any = [(name, {"type": _VECTOR, "offset": record.offset(name)}) for name in record.fields]

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return VectorRecord(fields, 4 * LANES * len(fields), aligned=False)(record), lower


maximum, minimum = _chooser(">"), _chooser("<")
sqrt: Callable[[Vector], Vector] = _intrinsic(_sqrt)
# Views lane 0 of a row of `records.lane_records` as one record whose fields are vectors.
all_lanes: Callable[[Any], Any] = _intrinsic(_all_lanes)
