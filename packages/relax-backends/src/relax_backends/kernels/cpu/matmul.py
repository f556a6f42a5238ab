"""Matrix multiplication in cache-sized blocks (Goto and van de Geijn, 2008), for operands of any strides."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from relax_backends.kernels.cpu.jit import Array, f32, helper, macro, parallel, subroutine, use_torch_threads
from relax_backends.kernels.cpu.micro_kernel import COLUMNS, ROWS, multiply_tile
from relax_backends.kernels.cpu.vectors import LANES, floats_at

Matrix = tuple[int, int, int]
"""An address, and the row and column strides in bytes."""
Shape = tuple[int, int, int]
"""The output's rows, the terms in each sum, and the output's columns."""

_BLOCK_ELEMENTS = 72 * 1024
"""A block of the right operand stays in the second-level cache."""
_BLOCK_COLUMNS = 320
_BLOCK_ROWS = 8 * ROWS
_FEW_ROWS = 160
_WHOLE = np.array([2**31 - 1], dtype=np.int32)
"""The ends of a single group."""


def matmul(output: Tensor, left: Tensor, right_transposed: Tensor, *, adds: bool = False) -> Tensor:
    """`output = left @ right_transposed.T`, or `+=`. No result depends on the number of threads."""
    (rows, depth), (columns, other_depth) = left.shape, right_transposed.shape
    # The kernel gets bare addresses, so it cannot check them.
    if depth != other_depth or output.shape != (rows, columns) or not depth:
        raise ValueError(f"Cannot multiply {left.shape} by {right_transposed.shape} into {output.shape}.")
    operands = _matrix(left), _matrix(right_transposed.T), _matrix(output)
    _multiply(*operands, (rows, depth, columns), adds, _WHOLE, (0, 0), use_torch_threads())
    return output


def grouped_matmul(output: Tensor, left: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The rows of `left` from `ends[g - 1]` to `ends[g]` are multiplied by `weights[g].T`."""
    (rows, depth), (groups, columns, other_depth) = left.shape, weights.shape
    if depth != other_depth or output.shape != (rows, columns) or groups != len(ends):
        raise ValueError(f"Cannot multiply {left.shape} by {weights.shape} into {output.shape}.")
    operands, steps = (_matrix(left), _matrix(weights[0].T), _matrix(output)), (4 * weights.stride(0), 0)
    _multiply(*operands, (rows, depth, columns), False, ends.numpy(), steps, use_torch_threads())
    return output


def add_grouped_products(totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """`totals[g] += left[rows].T @ right[rows]`, for the rows from `ends[g - 1]` to `ends[g]`."""
    if totals.shape != (len(ends), left.shape[1], right.shape[1]) or len(left) != len(right):
        raise ValueError(f"Cannot multiply {left.shape} by {right.shape} into {totals.shape}.")
    if totals.stride(2) != 1:
        totals, left, right = totals.mT, right, left
    operands, steps = (_matrix(left.T), _matrix(right), _matrix(totals[0])), (0, 4 * totals.stride(0))
    _multiply(*operands, (left.shape[1], len(left), right.shape[1]), True, ends.numpy(), steps, use_torch_threads())


def _matrix(tensor: Tensor) -> Matrix:
    if tensor.dtype is not torch.float32 or not tensor.is_cpu:
        raise ValueError(f"Expected float32 on the CPU, and got {tensor.dtype} on {tensor.device}.")
    return tensor.data_ptr(), 4 * tensor.stride(0), 4 * tensor.stride(1)


@helper
def _transposed(matrix: Matrix) -> Matrix:
    return matrix[0], matrix[2], matrix[1]


@helper
def _corner(matrix: Matrix, row: int, column: int) -> Matrix:
    return matrix[0] + row * matrix[1] + column * matrix[2], matrix[1], matrix[2]


@helper
def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


@helper
def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    parts = (count + most - 1) // most
    return (count + parts - 1) // parts


@subroutine
def _copy(source: Matrix, rows: int, columns: int, target: int, width: int) -> None:
    """Into contiguous rows of `width`."""
    cells = floats_at(target)
    if source[2] == 4:
        for row in range(rows):
            values = floats_at(source[0] + row * source[1])
            for column in range(columns):
                cells[row * width + column] = values[column]
    else:
        for start in range(0, rows, 64):
            for column in range(columns):
                values = floats_at(source[0] + column * source[2])
                for row in range(start, min(start + 64, rows)):
                    cells[row * width + column] = values[row * (source[1] >> 2)]


@subroutine
def multiply_block(left: Matrix, right: Any, output: Matrix, shape: Shape, adds: bool, scratch: int) -> None:
    """For operands that are in the CPU's cache. `scratch` is the address of room for one tile.

    `right` is an address, a row stride and the bytes from each `COLUMNS` to the next. Its rows are whole vectors.
    """
    rows, depth, columns = shape
    for row in range(0, rows, ROWS):
        height = min(ROWS, rows - row)
        for column in range(0, columns, COLUMNS):
            width, target = min(COLUMNS, columns - column), _corner(output, row, column)
            panel = right[0] + column // COLUMNS * right[2], right[1]
            is_whole = height == ROWS and width % LANES == 0 and output[2] == 4
            written = (target[0], target[1]) if is_whole else (scratch, 4 * COLUMNS)
            # In decoding the next rows are weights, which have to come from main memory.
            ahead = ROWS * left[1] if column + COLUMNS >= columns else 0
            multiply_tile(_corner(left, row, 0), panel, written, (height, depth, width), adds and is_whole, ahead)
            for across in range(0 if is_whole else width):
                cells, values = floats_at(target[0] + across * target[2]), floats_at(scratch + 4 * across)
                for down in range(ROWS):
                    if down < height:
                        index = down * (target[1] >> 2)
                        cells[index] = cells[index] + values[down * COLUMNS] if adds else values[down * COLUMNS]


@macro
def _multiply_part(left: Matrix, right: Matrix, output: Matrix, shape: Shape, adds: bool, step: int) -> None:
    """One thread's part, summing `step` terms at a time."""
    rows, depth, columns = shape
    span = round_up(_even_share(columns, _BLOCK_COLUMNS), COLUMNS)
    panel_width = min(COLUMNS, round_up(columns, LANES))
    buffer = np.empty(16 + ROWS * COLUMNS + step * (span + _BLOCK_ROWS), np.float32)
    scratch = round_up(np.int64(buffer.ctypes.data), 64)
    panels = scratch + 4 * ROWS * COLUMNS
    copied = panels + 4 * step * span
    for column in range(0, columns, span):
        width = min(span, columns - column)
        for inner in range(0, depth, step):
            terms = min(step, depth - inner)
            for start in range(0, width, COLUMNS):
                own, panel = min(COLUMNS, width - start), panels + 4 * start * terms
                # Clear the unused lanes, since denormal numbers there would be slow.
                for index in range(terms * panel_width if own % LANES else 0):
                    floats_at(panel)[index] = f32(0)
                _copy(_corner(right, inner, column + start), terms, own, panel, panel_width)
            packed = panels, 4 * panel_width, 4 * COLUMNS * terms
            for row in range(0, rows, _BLOCK_ROWS):
                height, part = min(_BLOCK_ROWS, rows - row), _corner(left, row, inner)
                if left[2] != 4:
                    _copy((part[0], part[2], part[1]), terms, height, copied, _BLOCK_ROWS)
                    part = copied, 4, 4 * _BLOCK_ROWS
                target = _corner(output, row, column)
                multiply_block(part, packed, target, (height, terms, width), adds or inner > 0, scratch)
    buffer[0] = 0  # numba frees an array after the last line that names it.


@subroutine
def _multiply_share(left: Matrix, right: Matrix, output: Matrix, shape: Shape, adds: bool, thread: Any) -> None:
    """Each thread has a rectangle of the output that is as square as possible, so that it reads the least."""
    (rows, depth, columns), (index, threads), across = shape, thread, 1
    for count in range(2, threads + 1):
        if threads % count == 0 and rows * count * across <= columns * threads:
            across = count
    height = round_up(-(-rows * across // threads), ROWS)
    width = round_up(-(-columns // across), COLUMNS)
    row, column = index // across * height, index % across * width
    if row < rows and column < columns:
        own = min(height, rows - row), depth, min(width, columns - column)
        step = _even_share(depth, _BLOCK_ELEMENTS // min(max(columns, 32), 256))
        _multiply_part(_corner(left, row, 0), _corner(right, 0, column), _corner(output, row, column), own, adds, step)


@subroutine
def _multiply_groups(
    left: Matrix, right: Matrix, output: Matrix, shape: Shape, adds: bool, ends: Array, steps: Any, thread: Any
) -> None:
    start = 0
    for group in range(len(ends)):
        other, target = (right[0] + group * steps[0], right[1], right[2]), output
        if steps[1]:
            end, target = min(ends[group], shape[1]), (output[0] + group * steps[1], output[1], output[2])
            own, other, sizes = _corner(left, 0, start), _corner(other, start, 0), (shape[0], end - start, shape[2])
        else:
            end, target = min(ends[group], shape[0]), _corner(output, start, 0)
            own, sizes = _corner(left, start, 0), (end - start, shape[1], shape[2])
        if sizes[0] <= _FEW_ROWS and other[1] == 4:
            # Compute the transpose, so that a layer's weights are read in place and the few rows are what is copied.
            own, other, target = _transposed(other), _transposed(own), _transposed(target)
            sizes = sizes[2], sizes[1], sizes[0]
        if end > start:
            _multiply_share(own, other, target, sizes, adds, thread)
        start = end


@parallel
def _multiply(
    left: Matrix, right: Matrix, output: Matrix, shape: Shape, adds: bool, ends: Array, steps: Any, threads: int
) -> None:
    """`steps` are the bytes from one group's `right` to the next, and the same for `output`.

    If groups have outputs of their own, `ends` split the terms. Otherwise they split the rows.
    """
    for index in prange(threads):
        _multiply_groups(left, right, output, shape, adds, ends, steps, (np.int64(index), threads))
