"""RMSNorm, the rotary embedding, SwiGLU and cache writes, each in one pass. Arrays are [rows, columns], contiguous."""

from typing import Any

import numpy as np
from numba import prange

from relax_backends.kernels.cpu.arithmetic import address, sigmoid
from relax_backends.kernels.cpu.jit import Array, f32, helper, kernel
from relax_backends.kernels.cpu.vectors import dot


@kernel
def norm(hidden: Array, weight: Array, epsilon: float, output: Array, scales: Array) -> None:
    rows, columns = hidden.shape
    for row in prange(rows):
        squares = dot(address(hidden, row), address(hidden, row), columns)
        scales[row, 0] = scale = f32(1) / np.sqrt(squares / f32(columns) + f32(epsilon))
        for column in range(columns):
            output[row, column] = hidden[row, column] * scale * weight[column]


@kernel
def norm_backward(
    grad: Array, hidden: Array, weight: Array, scales: Array, grad_hidden: Array, grad_weights: Array
) -> None:
    """Each row of `grad_weights` sums a fixed share of the rows, so the result does not depend on the threads."""
    (rows, columns), shares = hidden.shape, len(grad_weights)
    for share in prange(shares):
        for row in range(np.int64(share) * rows // shares, (np.int64(share) + 1) * rows // shares):
            scale = scales[row, 0]
            for column in range(columns):
                grad_hidden[row, column] = grad[row, column] * weight[column]
                grad_weights[share, column] += grad[row, column] * hidden[row, column] * scale
            correction = dot(address(grad_hidden, row), address(hidden, row), columns) * scale * scale / f32(columns)
            for column in range(columns):
                grad_hidden[row, column] = (grad_hidden[row, column] - hidden[row, column] * correction) * scale


@kernel
def rotate(states: Array, cos: Array, sin: Array, direction: float, output: Array) -> None:
    """`states` is [tokens, heads, head size]."""
    (tokens, heads, size), half = states.shape, cos.shape[1]
    for token in prange(tokens):
        for head in range(heads):
            own, rotated = states[token, head], output[token, head]
            seconds, rotated_seconds = own[half:], rotated[half:]
            for channel in range(half):
                cosine, sine = cos[token, channel], sin[token, channel] * f32(direction)
                rotated[channel] = own[channel] * cosine - seconds[channel] * sine
                rotated_seconds[channel] = seconds[channel] * cosine + own[channel] * sine
            for channel in range(2 * half, size):
                rotated[channel] = own[channel]


@helper
def _gated(gate: Any, up: Any, gating: Any) -> tuple[Any, Any, Any]:
    """The clamped gate, its sigmoid, and the other factor. `gating` holds the fields of a `Gating`."""
    slope, cubic, offset, limit = gating
    value, other = limit if gate > limit else gate, limit if up > limit else -limit if up < -limit else up
    return value, sigmoid(value * (slope + cubic * value * value)), other + offset


@kernel
def swiglu(gate: Array, up: Array, gating: Array, output: Array) -> None:
    for row in prange(len(gate)):
        fields = gating[0], gating[1], gating[2], gating[3]
        for column in range(gate.shape[1]):
            value, share, other = _gated(gate[row, column], up[row, column], fields)
            output[row, column] = value * share * other


@kernel
def swiglu_backward(grad: Array, gate: Array, up: Array, gating: Array, grad_up: Array, output: Array) -> None:
    """Overwrites `grad` with the gate's gradient."""
    for row in prange(len(gate)):
        slope, cubic, offset, limit = gating[0], gating[1], gating[2], gating[3]
        for column in range(gate.shape[1]):
            own, given_gate, given_up = grad[row, column], gate[row, column], up[row, column]
            value, share, other = _gated(given_gate, given_up, (slope, cubic, offset, limit))
            bend = value * (f32(1) - share) * (slope + f32(3) * cubic * value * value)
            grad[row, column] = f32(0) if given_gate > limit else own * other * share * (f32(1) + bend)
            grad_up[row, column] = f32(0) if abs(given_up) > limit else own * value * share
            output[row, column] = value * share * other


@kernel
def store(key: Array, value: Array, keys: Array, values: Array, slots: Array) -> None:
    """Arrays are [rows or slots, heads, head size]."""
    for row in prange(len(slots)):
        for head in range(key.shape[1]):
            for channel in range(key.shape[2]):
                keys[slots[row], head, channel] = key[row, head, channel]
                values[slots[row], head, channel] = value[row, head, channel]
