"""Matrix multiplication in cache-sized blocks (Goto and van de Geijn, 2008), for operands of any strides."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from relax_backends.kernels.cpu.jit import f32, helper, macro, parallel, subroutine, use_torch_threads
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


def matmul(output: Tensor, left: Tensor, right_transposed: Tensor, *, adds: bool = False) -> Tensor:
    """`output = left @ right_transposed.T`, or `+=`. No result depends on the number of threads."""
    (rows, depth), (columns, other_depth) = left.shape, right_transposed.shape
    # The kernel gets bare addresses, so it cannot check them.
    if depth != other_depth or output.shape != (rows, columns) or not depth:
        raise ValueError(f"Cannot multiply {left.shape} by {right_transposed.shape} into {output.shape}.")
    threads = use_torch_threads()
    if rows <= _FEW_ROWS and right_transposed.stride(1) == 1:
        # Compute the transpose, so that a layer's weights are read in place and the few rows are what is copied.
        operands = _matrix(right_transposed), _matrix(left, transposed=True), _matrix(output, transposed=True)
        _multiply(*operands, (columns, depth, rows), adds, threads)
    else:
        operands = _matrix(left), _matrix(right_transposed, transposed=True), _matrix(output)
        _multiply(*operands, (rows, depth, columns), adds, threads)
    return output


def _matrix(tensor: Tensor, *, transposed: bool = False) -> Matrix:
    if tensor.dtype is not torch.float32 or not tensor.is_cpu:
        raise ValueError(f"Expected float32 on the CPU, and got {tensor.dtype} on {tensor.device}.")
    rows, columns = tensor.stride()
    return (tensor.data_ptr(), 4 * columns, 4 * rows) if transposed else (tensor.data_ptr(), 4 * rows, 4 * columns)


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


@parallel
def _multiply(left: Matrix, right: Matrix, output: Matrix, shape: Shape, adds: bool, threads: int) -> None:
    for index in prange(threads):
        _multiply_share(left, right, output, shape, adds, (np.int64(index), threads))
