"""The rotary embedding and SwiGLU, each in one pass over memory."""

import math

import torch
from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import blocks, kernel, power_of_two
from relax_backends.kernels.shapes import SILU, Gating

_ELEMENTS = 2048
"""How many a program handles."""


def rotate(states: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    (tokens, heads, size), half = states.shape, cos.shape[1]
    output, width = torch.empty_like(states), power_of_two(half)
    height, rest = max(1, _ELEMENTS // power_of_two(size)), power_of_two(size - 2 * half)
    rotate_kernel[(blocks(tokens * heads, height),)](
        states, cos, sin, output, tokens * heads, -1.0 if inverse else 1.0, heads, size, half, width, rest, height
    )
    return output


def swiglu(gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor:
    output, columns = torch.empty_like(gate), gate.shape[-1]
    grid = gate.numel() // columns, blocks(columns, _ELEMENTS)
    swiglu_kernel[grid](gate, up, output, columns, _ELEMENTS, **_constants(gating))
    return output


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, gating: Gating = SILU) -> tuple[Tensor, Tensor, Tensor]:
    grad_up, output, columns = torch.empty_like(gate), torch.empty_like(gate), gate.shape[-1]
    grid = gate.numel() // columns, blocks(columns, _ELEMENTS)
    swiglu_backward_kernel[grid](grad, gate, up, grad_up, output, columns, _ELEMENTS, **_constants(gating))
    return grad, grad_up, output


def _constants(gating: Gating) -> dict[str, float]:
    """A limit of 0 stands for none."""
    return vars(gating) | {"limit": gating.limit if math.isfinite(gating.limit) else 0}


@kernel("rows")
def rotate_kernel(
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    rows: int,
    direction: float,
    heads: tl.constexpr,
    size: tl.constexpr,
    half: tl.constexpr,
    width: tl.constexpr,
    rest_width: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    row, channels = (
        tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None],
        tl.arange(0, width)[None, :],
    )
    offsets, angles, present = (
        row * size + channels,
        row // heads * half + channels,
        (row < rows) & (channels < half),
    )
    first, second = tl.load(states + offsets, mask=present), tl.load(states + offsets + half, mask=present)
    cosine = tl.load(cos + angles, mask=present).to(tl.float32)
    sine = tl.load(sin + angles, mask=present).to(tl.float32) * direction
    tl.store(output + offsets, (first * cosine - second * sine).to(first.dtype), mask=present)
    tl.store(output + offsets + half, (second * cosine + first * sine).to(first.dtype), mask=present)
    if size > 2 * half:
        rest = 2 * half + tl.arange(0, rest_width)[None, :]
        kept = (row < rows) & (rest < size)
        tl.store(output + row * size + rest, tl.load(states + row * size + rest, mask=kept), mask=kept)


@kernel()
def _clamped(gates: tl.tensor, ups: tl.tensor, limit: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    gates, ups = gates.to(tl.float32), ups.to(tl.float32)
    if limit > 0:
        gates, ups = tl.where(gates > limit, limit, gates), tl.where(ups > limit, limit, ups)
        ups = tl.where(ups < -limit, -limit, ups)
    return gates, ups


@kernel()
def swiglu_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    output: tl.tensor,
    columns: tl.constexpr,
    block: tl.constexpr,
    slope: tl.constexpr,
    cubic: tl.constexpr,
    offset: tl.constexpr,
    limit: tl.constexpr,
) -> None:
    column = tl.program_id(1) * block + tl.arange(0, block)
    offsets, present = tl.program_id(0).to(tl.int64) * columns + column, column < columns
    gates, ups = _clamped(tl.load(gate + offsets, mask=present), tl.load(up + offsets, mask=present), limit)
    activated = gates * tl.sigmoid(gates * (slope + cubic * gates * gates))
    tl.store(output + offsets, (activated * (ups + offset)).to(output.dtype.element_ty), mask=present)


@kernel()
def swiglu_backward_kernel(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    grad_up: tl.tensor,
    output: tl.tensor,
    columns: tl.constexpr,
    block: tl.constexpr,
    slope: tl.constexpr,
    cubic: tl.constexpr,
    offset: tl.constexpr,
    limit: tl.constexpr,
) -> None:
    """Overwrites `grad` with the gate's gradient."""
    dtype: tl.constexpr = output.dtype.element_ty
    column = tl.program_id(1) * block + tl.arange(0, block)
    offsets, present = tl.program_id(0).to(tl.int64) * columns + column, column < columns
    given_gates, given_ups = tl.load(gate + offsets, mask=present), tl.load(up + offsets, mask=present)
    gates, ups = _clamped(given_gates, given_ups, limit)
    grads = tl.load(grad + offsets, mask=present).to(tl.float32)
    sigmoid = tl.sigmoid(gates * (slope + cubic * gates * gates))
    on_gates = grads * (ups + offset) * sigmoid * (1 + gates * (1 - sigmoid) * (slope + 3 * cubic * gates * gates))
    on_ups = grads * gates * sigmoid
    if limit > 0:
        on_gates, on_ups = tl.where(given_gates > limit, 0, on_gates), tl.where(ups != given_ups, 0, on_ups)
    tl.store(grad + offsets, on_gates.to(dtype), mask=present)
    tl.store(grad_up + offsets, on_ups.to(dtype), mask=present)
    tl.store(output + offsets, (gates * sigmoid * (ups + offset)).to(dtype), mask=present)
