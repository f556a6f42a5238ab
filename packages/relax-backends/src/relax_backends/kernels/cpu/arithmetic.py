"""Arithmetic that vectorises, in an order that the compiler may not change."""

from typing import Any

import numpy as np

from relax_backends.kernels.cpu.jit import Array, f32, helper
from relax_backends.kernels.cpu.vectors import multiply_add


@helper
def exp(value: Any) -> Any:
    """Within 2 units in the last place. Unlike the C library's, it vectorises."""
    x = f32(-87) if value < f32(-87) else f32(88) if value > f32(88) else value
    # Adding 1.5 * 2**23 rounds to an integer n, which then stands in the low bits. exp(x) = 2**n * exp(rest).
    shifted = multiply_add(x, f32(1.442695041), f32(12582912))
    n = shifted - f32(12582912)
    rest = multiply_add(n, f32(2.12194440e-4), multiply_add(n, f32(-0.693359375), x))
    series = multiply_add(rest, multiply_add(rest, f32(1 / 5040), f32(1 / 720)), f32(1 / 120))
    series = multiply_add(rest, multiply_add(rest, series, f32(1 / 24)), f32(1 / 6))
    series = multiply_add(rest, multiply_add(rest, series, f32(1 / 2)), f32(1))
    power = np.int32((f32(shifted).view(np.int32) << 23) + 0x3F800000).view(np.float32)
    return f32(0) if value < f32(-87) else multiply_add(rest, series, f32(1)) * power


@helper
def sigmoid(value: Any) -> Any:
    return f32(1) / (f32(1) + exp(-value))


@helper
def capped(score: Any, softcap: Any) -> Any:
    """`softcap * tanh(score / softcap)`."""
    return softcap * (f32(2) * sigmoid(score * (f32(2) / softcap)) - f32(1))


@helper
def maximum(values: Array) -> Any:
    """Compares the floats' bits as integers, since that vectorises."""
    bits, best = values.view(np.int32), np.int32(-(2**31))
    for index in range(len(bits)):
        best = max(best, np.int32(bits[index] ^ ((bits[index] >> 31) & 0x7FFFFFFF)))
    return np.int32(best ^ ((best >> 31) & 0x7FFFFFFF)).view(np.float32)


@helper
def address(array: Array, row: int) -> Any:
    return np.int64(array.ctypes.data) + np.int64(row) * array.strides[0]
