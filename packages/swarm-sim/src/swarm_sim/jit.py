"""Numba decorators for the simulator's inner loops."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit

# Numpy's error model drops the check before each division. Nothing allocates, so arrays need no reference counts.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# A kernel is inlined into its caller. Python cannot call it, which saves compiling a wrapper.
_KERNEL_OPTIONS: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    return cast(Function, njit(**_KERNEL_OPTIONS)(function))


def cached(function: Callable[..., None]) -> Callable[..., None]:
    """Compiles a function, and caches it on disk if numba finds a writable folder."""
    compiled = njit(**_OPTIONS)(function)
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Callable[..., None], compiled)


def source_digest() -> str:
    """A cache key. Numba notices changes to a function's own file and closure, but not to the files that it calls."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
