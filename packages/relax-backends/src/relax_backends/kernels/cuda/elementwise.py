"""The rotary embedding and SwiGLU, each in one pass over memory."""

import torch
from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import blocks, kernel, power_of_two

_ELEMENTS = 2048
"""How many a program handles."""


def rotate(states: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    tokens, heads, size = states.shape
    output, width = torch.empty_like(states), power_of_two(size // 2)
    height = max(1, _ELEMENTS // (2 * width))
    rotate_kernel[(blocks(tokens * heads, height),)](
        states, cos, sin, output, tokens * heads, -1.0 if inverse else 1.0, heads, size // 2, width, height
    )
    return output


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    output, columns = torch.empty_like(gate), gate.shape[-1]
    swiglu_kernel[gate.numel() // columns, blocks(columns, _ELEMENTS)](gate, up, output, columns, _ELEMENTS)
    return output


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad_up, output, columns = torch.empty_like(gate), torch.empty_like(gate), gate.shape[-1]
    grid = gate.numel() // columns, blocks(columns, _ELEMENTS)
    swiglu_backward_kernel[grid](grad, gate, up, grad_up, output, columns, _ELEMENTS)
    return grad, grad_up, output


@kernel("rows")
def rotate_kernel(
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    rows: int,
    direction: float,
    heads: tl.constexpr,
    half: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    row, channels = (
        tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None],
        tl.arange(0, width)[None, :],
    )
    offsets, angles, present = (
        row * 2 * half + channels,
        row // heads * half + channels,
        (row < rows) & (channels < half),
    )
    first, second = tl.load(states + offsets, mask=present), tl.load(states + offsets + half, mask=present)
    cosine = tl.load(cos + angles, mask=present).to(tl.float32)
    sine = tl.load(sin + angles, mask=present).to(tl.float32) * direction
    tl.store(output + offsets, (first * cosine - second * sine).to(first.dtype), mask=present)
    tl.store(output + offsets + half, (second * cosine + first * sine).to(first.dtype), mask=present)


@kernel()
def swiglu_kernel(
    gate: tl.tensor, up: tl.tensor, output: tl.tensor, columns: tl.constexpr, block: tl.constexpr
) -> None:
    column = tl.program_id(1) * block + tl.arange(0, block)
    offsets, present = tl.program_id(0).to(tl.int64) * columns + column, column < columns
    gates, ups = tl.load(gate + offsets, mask=present).to(tl.float32), tl.load(up + offsets, mask=present)
    tl.store(output + offsets, (gates * tl.sigmoid(gates) * ups).to(ups.dtype), mask=present)


@kernel()
def swiglu_backward_kernel(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    grad_up: tl.tensor,
    output: tl.tensor,
    columns: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Overwrites `grad` with the gate's gradient."""
    column = tl.program_id(1) * block + tl.arange(0, block)
    offsets, present = tl.program_id(0).to(tl.int64) * columns + column, column < columns
    gates, ups = tl.load(gate + offsets, mask=present).to(tl.float32), tl.load(up + offsets, mask=present)
    grads, sigmoid = tl.load(grad + offsets, mask=present).to(tl.float32), tl.sigmoid(gates)
    tl.store(grad + offsets, (grads * ups * sigmoid * (1 + gates * (1 - sigmoid))).to(ups.dtype), mask=present)
    tl.store(grad_up + offsets, (grads * gates * sigmoid).to(ups.dtype), mask=present)
    tl.store(output + offsets, (gates * sigmoid * ups).to(ups.dtype), mask=present)
