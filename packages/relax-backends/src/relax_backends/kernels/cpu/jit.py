"""How the CPU kernels are compiled, and the arithmetic that they share."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor

logger = logging.getLogger(__name__)

Array = np.ndarray[Any, Any]
f32 = np.float32

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning, so that they are reported.
_REORDERED = {"reassoc", "contract", "nsz", "arcp"}
_threads = threading.local()


def use_torch_threads() -> int:
    """Make this thread's `prange` loops run on as many threads as torch uses, and return that number."""
    if getattr(_threads, "count", None) != (count := torch.get_num_threads()):
        numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        torch.set_num_threads(count)  # Starting numba's threads resets the number that OpenMP uses.
        _threads.count = count
    return count


@contextmanager
def recording(calls: list[Callable[[], object]]) -> Iterator[None]:
    """Add to `calls` each call that this thread makes to a `parallel` function."""
    _threads.calls = calls
    try:
        yield
    finally:
        _threads.calls = None


class _Announcer(event.Listener):
    """Says once why the first run is slow to start. numba has this event only for what it does not find on disk."""

    has_spoken = False

    def on_start(self, event: Any) -> None:
        if not self.has_spoken and event.data["dispatcher"].__module__.startswith(__package__):
            self.has_spoken = True
            logger.info("Compiling the CPU kernels, which takes up to a minute. Later runs reuse them.")

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function with `prange` loops, and keep the result on disk."""
    compiled: Any = numba.njit(parallel=True, nogil=True, fastmath=_REORDERED, error_model="numpy")(function)
    with suppress(RuntimeError):  # There may be no folder to write to.
        compiled.enable_caching()

    def call(*arguments: Any) -> None:
        compiled(*arguments)
        if (calls := getattr(_threads, "calls", None)) is not None:
            calls.append(partial(compiled, *arguments))

    return call


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """A `parallel` function that is called with tensors for its arrays."""
    compiled = parallel(function)

    def call(*arguments: Any) -> None:
        use_torch_threads()
        compiled(*[part.numpy(force=True) if isinstance(part, Tensor) else part for part in arguments])

    return call


def _helper(flags: set[str], *, inline: bool = True) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    decorator: Any = numba.njit(fastmath=flags, error_model="numpy", forceinline=inline)
    return decorator  # type: ignore[no-any-return]


helper = _helper(_REORDERED)
subroutine = _helper(_REORDERED, inline=False)
macro: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(inline="always")
"""For a short function that calls a long one, which LLVM would otherwise optimise once more."""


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
