"""Numba decorators for the simulator's inner loops."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from numba import njit

# A kernel is inlined into its caller. Numpy's error model drops the check before each division.
kernel = njit(error_model="numpy", forceinline=True)


def cached(function: Callable[..., None]) -> Callable[..., None]:
    """Compiles a function, and caches it on disk if numba finds a writable folder."""
    compiled = njit(error_model="numpy")(function)
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def source_digest() -> str:
    """A cache key. Numba notices changes to a function's own file and closure, but not to the files that it calls."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
