"""How the CPU kernels are compiled, and the arithmetic that they share."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]
f32 = np.float32

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning, so that they are reported.
_REORDERED = {"reassoc", "contract", "nsz", "arcp"}
_threads = threading.local()


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function whose `prange` loops run on as many threads as torch uses. It is called with tensors."""
    compiled: Any = numba.njit(parallel=True, nogil=True, fastmath=_REORDERED, error_model="numpy")(function)
    with suppress(RuntimeError):  # There may be no folder to write to.
        compiled.enable_caching()

    def call(*arguments: Any) -> None:
        if getattr(_threads, "count", None) != (count := torch.get_num_threads()):
            numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            torch.set_num_threads(count)  # Starting numba's threads resets the number that OpenMP uses.
            _threads.count = count
        compiled(*[part.numpy(force=True) if isinstance(part, Tensor) else part for part in arguments])

    return call


def _helper(flags: set[str]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    decorator: Any = numba.njit(fastmath=flags, error_model="numpy", forceinline=True)
    return decorator  # type: ignore[no-any-return]


helper = _helper(_REORDERED)


@_helper({"contract"})
def exp(value: Any) -> Any:
    """Within 2 units in the last place. Unlike the C library's, it vectorises."""
    x = f32(-87) if value < f32(-87) else f32(88) if value > f32(88) else value
    # Adding 1.5 * 2**23 rounds to an integer n, which then stands in the low bits. exp(x) = 2**n * exp(rest).
    shifted = x * f32(1.442695041) + f32(12582912)
    n = shifted - f32(12582912)
    rest = x - n * f32(0.693359375) + n * f32(2.12194440e-4)
    series = f32(1 / 120) + rest * (f32(1 / 720) + rest * f32(1 / 5040))
    series = f32(1) + rest * (
        f32(1) + rest * (f32(1 / 2) + rest * (f32(1 / 6) + rest * (f32(1 / 24) + rest * series)))
    )
    power = np.int32((f32(shifted).view(np.int32) << 23) + 0x3F800000).view(np.float32)
    return f32(0) if value < f32(-87) else series * power


@helper
def maximum(values: Array) -> Any:
    """Compares the floats' bits as integers, since that vectorises."""
    bits, best = values.view(np.int32), np.int32(-(2**31))
    for index in range(len(bits)):
        best = max(best, np.int32(bits[index] ^ ((bits[index] >> 31) & 0x7FFFFFFF)))
    return np.int32(best ^ ((best >> 31) & 0x7FFFFFFF)).view(np.float32)
