"""RMSNorm, the rotary embedding, SwiGLU and cache writes, each in one pass. Arrays are [rows, columns], contiguous."""

import numpy as np
from numba import prange

from relax_backends.kernels.cpu.arithmetic import address, exp
from relax_backends.kernels.cpu.jit import Array, f32, kernel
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
    """`states` is [tokens, heads, 2, head size / 2]."""
    tokens, heads, _, half = states.shape
    for token in prange(tokens):
        for head in range(heads):
            for channel in range(half):
                first, second = states[token, head, 0, channel], states[token, head, 1, channel]
                cosine, sine = cos[token, channel], sin[token, channel] * f32(direction)
                output[token, head, 0, channel] = first * cosine - second * sine
                output[token, head, 1, channel] = second * cosine + first * sine


@kernel
def swiglu(gate: Array, up: Array, output: Array) -> None:
    for row in prange(len(gate)):
        for column in range(gate.shape[1]):
            output[row, column] = gate[row, column] / (f32(1) + exp(-gate[row, column])) * up[row, column]


@kernel
def swiglu_backward(grad: Array, gate: Array, up: Array, grad_up: Array, output: Array) -> None:
    """Overwrites `grad` with the gate's gradient."""
    for row in prange(len(gate)):
        for column in range(gate.shape[1]):
            own, value, other = grad[row, column], gate[row, column], up[row, column]
            sigmoid = f32(1) / (f32(1) + exp(-value))
            grad[row, column] = own * other * sigmoid * (f32(1) + value * (f32(1) - sigmoid))
            grad_up[row, column] = own * value * sigmoid
            output[row, column] = value * sigmoid * other


@kernel
def store(key: Array, value: Array, keys: Array, values: Array, slots: Array) -> None:
    """Arrays are [rows or slots, heads, head size]."""
    for row in prange(len(slots)):
        for head in range(key.shape[1]):
            for channel in range(key.shape[2]):
                keys[slots[row], head, channel] = key[row, head, channel]
                values[slots[row], head, channel] = value[row, head, channel]
