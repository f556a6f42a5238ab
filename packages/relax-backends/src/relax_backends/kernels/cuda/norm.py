"""RMSNorm. A program takes several short rows, such as attention heads, where torch's kernel takes one."""

import torch
from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import blocks, kernel, power_of_two

_ELEMENTS = 2048
_MOST_PARTIAL_SUMS = 1024


def _constants(size: int) -> dict[str, int]:
    width = power_of_two(size)
    return {"size": size, "width": width, "height": max(1, _ELEMENTS // width), "num_warps": 4 if width <= 2048 else 8}


def norm(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    output, scale = torch.empty_like(hidden), hidden.new_empty((*hidden.shape[:-1], 1), dtype=torch.float32)
    rows, constants = scale.numel(), _constants(len(weight))
    norm_kernel[(blocks(rows, constants["height"]),)](hidden, weight, output, scale, rows, epsilon, **constants)
    return output, scale


def norm_backward(grad: Tensor, hidden: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    rows, constants = scale.numel(), _constants(len(weight))
    programs = min(_MOST_PARTIAL_SUMS, blocks(rows, constants["height"]))
    grad_hidden, sums = torch.empty_like(hidden), scale.new_empty((programs, len(weight)))
    norm_backward_kernel[(programs,)](grad, hidden, weight, scale, grad_hidden, sums, rows, **constants)
    return grad_hidden, sums.sum(0).to(weight.dtype)


@kernel("rows")
def norm_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    rows: int,
    epsilon: float,
    size: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height), tl.arange(0, width)[None, :]
    offsets, present = row[:, None] * size + column, (row[:, None] < rows) & (column < size)
    values = tl.load(hidden + offsets, mask=present, other=0.0).to(tl.float32)
    scales = tl.rsqrt(tl.sum(values * values, 1) / size + epsilon)
    normed = values * scales[:, None] * tl.load(weight + column, mask=column < size).to(tl.float32)
    tl.store(output + offsets, normed.to(output.dtype.element_ty), mask=present)
    tl.store(scale + row, scales, mask=row < rows)


@kernel("rows")
def norm_backward_kernel(
    grad: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    grad_hidden: tl.tensor,
    sums: tl.tensor,
    rows: int,
    size: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """Each program also leaves its rows' share of the weight's gradient in `sums`."""
    column = tl.arange(0, width)
    weights = tl.load(weight + column, mask=column < size, other=0.0).to(tl.float32)[None, :]
    summed = tl.zeros([height, width], tl.float32)
    for first in range(tl.program_id(0) * height, rows, tl.num_programs(0) * height):
        row = first + tl.arange(0, height).to(tl.int64)[:, None]
        offsets, present = row * size + column[None, :], (row < rows) & (column[None, :] < size)
        scales = tl.load(scale + row, mask=row < rows, other=0.0)
        grads = tl.load(grad + offsets, mask=present, other=0.0).to(tl.float32)
        normalized = tl.load(hidden + offsets, mask=present, other=0.0).to(tl.float32) * scales
        summed += grads * normalized
        correction = tl.sum(grads * normalized * weights, 1)[:, None] / size
        result = (grads * weights - normalized * correction) * scales
        tl.store(grad_hidden + offsets, result.to(grad_hidden.dtype.element_ty), mask=present)
    tl.store(sums + tl.program_id(0) * size + column, tl.sum(summed, 0), mask=column < size)
