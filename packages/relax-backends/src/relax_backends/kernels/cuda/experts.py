"""A grouped matmul for generating with a mixture of experts.

torch's own copies the groups' sizes to the host on most GPUs, so a CUDA graph cannot capture it.
"""

from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import blocks, kernel
from relax_backends.kernels.cuda.softmax import dot

_ROWS, _COLUMNS, _DEPTH = 32, 64, 64


def grouped_linear(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    (groups, columns, depth), is_transposed = weights.shape, not weights.is_contiguous()
    output, stored = inputs.new_empty((len(inputs), columns)), weights.mT.contiguous() if is_transposed else weights
    grouped_linear_kernel[blocks(columns, _COLUMNS), groups](
        inputs, stored, ends, output, columns, depth, is_transposed, _ROWS, _COLUMNS, _DEPTH
    )
    return output


@kernel()
def grouped_linear_kernel(
    inputs: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    output: tl.tensor,
    columns: tl.constexpr,
    depth: tl.constexpr,
    is_transposed: tl.constexpr,
    row_block: tl.constexpr,
    column_block: tl.constexpr,
    depth_block: tl.constexpr,
) -> None:
    """Each program handles one block of one group's output columns. The weights of an empty group are not read."""
    column, group = tl.program_id(0) * column_block + tl.arange(0, column_block)[None, :], tl.program_id(1)
    matrix = weights + group.to(tl.int64) * columns * depth + column * (1 if is_transposed else depth)
    end = tl.load(ends + group)
    for first in range(tl.load(ends + group - 1, mask=group > 0, other=0), end, row_block):
        row = first + tl.arange(0, row_block).to(tl.int64)[:, None]
        summed = tl.zeros([row_block, column_block], tl.float32)
        for start in range(0, depth, depth_block):
            inner = start + tl.arange(0, depth_block)
            left = tl.load(
                inputs + row * depth + inner[None, :], mask=(row < end) & (inner[None, :] < depth), other=0.0
            )
            cells = matrix + inner[:, None] * (columns if is_transposed else 1)
            right = tl.load(cells, mask=(column < columns) & (inner[:, None] < depth), other=0.0)
            summed += dot(left, right)
        present = (row < end) & (column < columns)
        tl.store(output + row * columns + column, summed.to(output.dtype.element_ty), mask=present)
