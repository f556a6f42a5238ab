"""How the simulator's inner loops are compiled."""

import hashlib
from pathlib import Path

from numba import njit

# A part of the step, compiled into its caller. Numpy's error model drops the check before each division.
kernel = njit(error_model="numpy", forceinline=True)


def source_digest() -> str:
    """Numba's cache notices changes to a function's own file and closure, but not to the files that it calls into."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
