"""Matrix products in blocks that fit the first-level cache (Goto and van de Geijn, 2008)."""

from functools import cache
from math import ceil
from typing import Any

from torch import Tensor

from gsp_agents.compiled.elementwise import Call, elementwise
from gsp_agents.compiled.formulas import FORMULAS
from gsp_agents.compiled.llvm import LANES, Access, Kernel, Lanes

# A tile of the output, with a row of the right operand, fills the vector registers.
_ROWS, _VECTORS = 6, 4 if LANES == 16 else 2
PANEL_SHAPE = (128, _VECTORS * LANES)


def matmul(output: Tensor, left: Tensor, right: Tensor, bias: Tensor, panel: Tensor, *, relu: bool) -> list[Call]:
    """`output = left @ right + bias`, which has the output's shape. `panel` is scratch space."""
    if output.stride(1) != 1 or output.stride(0) == output.shape[1] == 1:  # The lanes lie along a row.
        output, left, right, bias = output.T, right.T, left.T, bias.T
    (rows, depth), columns, (most_terms, widest) = left.shape, output.shape[1], PANEL_SHAPE
    step, calls = ceil(depth / ceil(depth / most_terms)), []
    if bias.stride(1) > 1:  # A tile starts from adjoining values, or from one value for each row.
        calls, bias = elementwise("copy", [output], [bias]), output
    for column in range(0, columns, widest):
        part = output[:, column : column + widest]
        width = part.shape[1]
        for inner in range(0, depth, step):
            block = right[inner : inner + step, column : column + widest]
            terms = len(block)
            if block.stride() != (width, 1) or width % LANES:
                calls += _copy(panel[:terms, :width], block)
                block = panel
            start = part if inner else bias[:, column : column + widest]
            access: Access = "contiguous" if start.stride(1) and width > 1 else "broadcast"
            code = _tiles(ceil(width / LANES), access, relu and inner + terms == depth)
            operands = (*_rows(left[:, inner:]), 4 * left.stride(1), *_rows(block), *_rows(start), *_rows(part))
            calls.append((code, rows, terms, width, *operands))
    return calls


def _rows(matrix: Tensor) -> tuple[int, int]:
    return matrix.data_ptr(), 4 * matrix.stride(0)


def _copy(panel: Tensor, block: Tensor) -> list[Call]:
    if block.stride(0) == 1 and block.stride(1) > 1:
        return [(_transpose(), *block.shape, *_rows(block.T), *_rows(panel))]
    return elementwise("copy", [panel], [block])


@cache
def _tiles(vectors: int, start_access: Access, relu: bool) -> int:
    kernel = Kernel()
    rows, terms, width, left, left_row, left_term, right, right_term, start, start_row, output, output_row = (
        kernel.arguments(12)
    )
    masks = [None] * (vectors - 1) + [kernel.first_lanes(kernel.offset(width, 1 - vectors, LANES))]
    cells = [(row, vector) for row in range(_ROWS) for vector in range(vectors)]

    def tile(first: Any) -> None:
        # Rows past the end repeat the last one.
        own = [kernel.least(kernel.offset(first, row, 1), kernel.offset(rows, -1, 1)) for row in range(_ROWS)]
        factors = [kernel.offset(left, row, left_row) for row in own]

        def add_term(term: Any, *sums: Lanes) -> list[Lanes]:
            across = [
                kernel.load(kernel.offset(kernel.offset(right, term, right_term), vector, 4 * LANES))
                for vector in range(vectors)
            ]
            totals, results = iter(sums), []
            for factor in factors:
                down = kernel.load(kernel.offset(factor, term, left_term), "broadcast")
                results += [down.intrinsic("fmuladd", each, next(totals)) for each in across]
            return results

        def cell(matrix: Any, stride: Any, row: int, vector: int) -> Any:
            return kernel.offset(kernel.offset(matrix, own[row], stride), vector, 4 * LANES)

        is_wide = start_access == "contiguous"
        sums = [
            kernel.load(cell(start, start_row, row, vector * is_wide), start_access, masks[vector])
            for row, vector in cells
        ]
        for (row, vector), total in zip(cells, kernel.loop(terms, 1, add_term, *sums), strict=True):
            kernel.store(
                FORMULAS["relu"](total) if relu else total, cell(output, output_row, row, vector), mask=masks[vector]
            )

    kernel.loop(rows, _ROWS, tile)
    return kernel.finish()


@cache
def _transpose() -> int:
    """Writes whole squares of `LANES`, so the panel's rows and columns are multiples of that."""
    kernel = Kernel()
    terms, width, source, source_row, panel, panel_row = kernel.arguments(6)
    half = LANES // 2
    interleavings = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]

    def square(column: Any, term: Any) -> None:
        mask, corner = kernel.first_lanes(kernel.offset(terms, term, -1)), kernel.offset(source, term, 4)
        own = [kernel.least(kernel.offset(column, lane, 1), kernel.offset(width, -1, 1)) for lane in range(LANES)]
        rows = [kernel.load(kernel.offset(corner, row, source_row), mask=mask) for row in own]
        for _ in range(LANES.bit_length() - 1):
            rows = [
                rows[index].shuffled(rows[index + half], order) for index in range(half) for order in interleavings
            ]
        for index, row in enumerate(rows):
            kernel.store(row, kernel.offset(kernel.offset(panel, column, 4), kernel.offset(term, index, 1), panel_row))

    kernel.loop(width, LANES, lambda column: kernel.loop(terms, LANES, lambda term: square(column, term)))
    return kernel.finish()
