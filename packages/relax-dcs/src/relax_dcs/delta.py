"""Lossless delta encoding of one buffer against another.

Buffers are compared as 16-bit words, never as numbers, so NaNs and signed zeros survive and any dtype works.
A delta is the changed words, then one byte for each: how many unchanged words come before it.
The byte 255 skips 255 words and has no word of its own.
"""

import numpy as np
from numpy.typing import NDArray

_SKIP = 255

Bytes = NDArray[np.uint8]


def encode_delta(old: Bytes, new: Bytes) -> tuple[int, Bytes] | None:
    """The number of changed words and their delta, or None if the delta is no smaller than `new`."""
    words = new.view(np.uint16)
    differs = old.view(np.uint16) != words
    if 3 * np.count_nonzero(differs) >= new.size:
        return None
    changed = np.flatnonzero(differs)
    skips, rest = np.divmod(np.diff(changed, prepend=-1) - 1, _SKIP)
    gaps = np.full(changed.size + int(skips.sum()), _SKIP, np.uint8)
    gaps[np.cumsum(skips + 1) - 1] = rest
    delta = np.concatenate([words[changed].view(np.uint8), gaps])
    return (changed.size, delta) if delta.size < new.size else None


def apply_delta(buffer: Bytes, changes: int, delta: Bytes) -> None:
    words, gaps = delta[: 2 * changes].view(np.uint16), delta[2 * changes :]
    has_word = gaps != _SKIP
    positions = np.cumsum(gaps.astype(np.int64) + has_word) - 1
    buffer.view(np.uint16)[positions[has_word]] = words
