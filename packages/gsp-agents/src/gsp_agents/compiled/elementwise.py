"""Kernels that apply a formula to tensors of any strides, or reduce them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gsp_agents.compiled.formulas import FORMULAS, IDENTITIES
from gsp_agents.compiled.llvm import LANES, Access, Kernel, Lanes

Call = tuple[int, ...]
"""A kernel's address, then its arguments."""
_Form = tuple[torch.dtype, Access]
_AXES = 3


def elementwise(formula: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> list[Call]:
    """All have one shape. In a reduction, the output has a stride of 0 along the reduced axes."""
    if not outputs[0].numel():
        return []
    tensors = [*outputs, *(each for each in inputs if each is not None)]
    axes = _loop_order(tensors)
    if len(axes) > _AXES:
        slices = [
            [None if each is None else each.select(0, index) for each in inputs] for index in range(len(outputs[0]))
        ]
        return [
            call
            for index, sliced in enumerate(slices)
            for call in elementwise(formula, [each.select(0, index) for each in outputs], sliced)
        ]
    axes = [(1, [0] * len(tensors))] * (_AXES - len(axes)) + axes
    accesses: list[Access] = [
        "contiguous" if stride == tensor.itemsize else "strided" if stride else "broadcast"
        for tensor, stride in zip(tensors, axes[-1][1], strict=True)
    ]
    forms = iter(zip((tensor.dtype for tensor in tensors), accesses, strict=True))
    written = tuple(next(forms) for _ in outputs)
    code = _kernel(formula, written, tuple(None if each is None else next(forms) for each in inputs))
    operands = ((tensor.data_ptr(), *(strides[index] for _, strides in axes)) for index, tensor in enumerate(tensors))
    return [(code, *(size for size, _ in axes), *(number for operand in operands for number in operand))]


def _loop_order(tensors: Sequence[Tensor]) -> list[tuple[int, list[int]]]:
    """Each axis's size and every tensor's stride in bytes, innermost last, with adjoining axes merged."""
    sizes = [tensor.itemsize for tensor in tensors]
    axes = [
        (size, [each.stride(axis) * each.itemsize for each in tensors]) for axis, size in enumerate(tensors[0].shape)
    ]
    merged: list[tuple[int, list[int]]] = []
    for size, strides in sorted((axis for axis in axes if axis[0] != 1), key=lambda axis: -max(axis[1])):
        if merged and merged[-1][1] == [stride * size for stride in strides]:
            size *= merged.pop()[0]
        merged.append((size, strides))

    def cost(axis: tuple[int, list[int]]) -> float:
        size, strides = axis
        gathers = sum(stride > own for stride, own in zip(strides, sizes, strict=True))
        return (-(-size // LANES) * (1 + LANES * gathers) + (4 if strides[0] else 12)) / size

    if not merged:
        return [(1, sizes)]
    innermost = min(reversed(merged), key=cost)
    return [*(axis for axis in merged if axis is not innermost), innermost]


@cache
def _kernel(formula: str, outputs: tuple[_Form, ...], inputs: tuple[_Form | None, ...]) -> int:
    kernel = Kernel()
    planes, rows, columns = kernel.arguments(_AXES)
    forms = [*outputs, *filter(None, inputs)]
    operands = [kernel.arguments(1 + _AXES) for _ in forms]
    whole = kernel.ir.and_(columns, columns.type(-LANES))
    compute, is_horizontal = FORMULAS[formula], outputs[0][1] == "broadcast"

    def row_at(plane: Any, row: Any) -> None:
        starts = [
            kernel.offset(kernel.offset(start, plane, first), row, second) for start, first, second, _ in operands
        ]

        def place(index: int, column: Any, mask: Any) -> tuple[Any, ...]:
            (dtype, access), stride = forms[index], operands[index][-1]
            step = {"contiguous": dtype.itemsize, "broadcast": 0, "strided": stride}[access]
            return kernel.offset(starts[index], column, step), access, mask, stride, dtype

        constant = {
            index: kernel.load(*place(index, 0, None)) for index, form in enumerate(forms) if form[1] == "broadcast"
        }

        def apply(column: Any, *total: Lanes, mask: Any = None) -> list[Lanes]:
            read = (
                constant.get(index) or kernel.load(*place(index, column, mask))
                for index in range(len(outputs), len(forms))
            )
            values = [form and next(read) for form in inputs]
            if total:
                combined = compute(*total, values[1])
                return [Lanes(kernel, None, mask).where(combined, *total) if mask else combined]
            results = compute(*values)
            for index, result in enumerate(results if isinstance(results, tuple) else [results]):
                kernel.store(result, *place(index, column, mask))
            return []

        totals = [constant[0].like(IDENTITIES[formula.removeprefix("accumulate_")])] if is_horizontal else []
        totals = kernel.loop(whole, LANES, apply, *totals)
        left = kernel.ir.sub(columns, whole)
        totals = kernel.loop(
            left, LANES, lambda _, *total: apply(whole, *total, mask=kernel.first_lanes(left)), *totals
        )
        for total in totals:
            for shift in (LANES >> halvings for halvings in range(1, LANES.bit_length())):
                total = compute(total, total.shuffled(total, range(shift, shift + LANES)))
            kernel.store(compute(constant[0], total), starts[0], mask=kernel.first_lanes(1), dtype=forms[0][0])

    kernel.loop(planes, 1, lambda plane: kernel.loop(rows, 1, lambda row: row_at(plane, row)))
    return kernel.finish()
