"""How the CPU kernels are compiled.

None uses `fastmath`. With it, numba's fresh code rounds unlike its cached copy, and a resumed run would drift.
"""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor

logger = logging.getLogger(__name__)

Array = np.ndarray[Any, Any]
Arrays = tuple[Array, ...]
f32 = np.float32
_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_threads = threading.local()
_SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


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
    # numba names its cache files after the function, and would not notice a change to another file that it calls.
    function.__qualname__ += "_" + _SOURCE_HASH[:8]
    compiled: Any = numba.njit(parallel=True, nogil=True, error_model="numpy")(function)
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
        compiled(*map(_as_arrays, arguments))

    return call


def _as_arrays(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.numpy(force=True)
    return tuple(map(_as_arrays, argument)) if isinstance(argument, tuple) else argument


helper: _Decorator = numba.njit(error_model="numpy", forceinline=True)
subroutine: _Decorator = numba.njit(error_model="numpy")
macro: _Decorator = numba.njit(inline="always")
"""For a short function that calls a long one, which LLVM would otherwise optimise once more."""
