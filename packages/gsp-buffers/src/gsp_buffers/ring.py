"""Circular storage."""

import numpy as np
from numpy.typing import NDArray

from gsp_buffers.state import State, StateReader


class Ring:
    """Rows of float32 in one block, so that a batch is one gather whatever fields a row holds.

    Rows are numbered in the order written, and the row with serial number `s` lives in slot `s % capacity`.
    """

    def __init__(self, capacity: int, width: int) -> None:
        self.capacity = capacity
        self.written = 0
        self._rows = np.zeros((capacity, width), np.float32)

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def append(self, rows: NDArray[np.float32]) -> list[slice]:
        """Overwrite the oldest rows. Returns the slices of slots that changed."""
        kept = rows[-self.capacity :]
        self.written += len(rows)
        start = (self.written - len(kept)) % self.capacity
        fits = min(len(kept), self.capacity - start)
        self._rows[start : start + fits] = kept[:fits]
        if fits == len(kept):
            return [slice(start, start + fits)]
        self._rows[: len(kept) - fits] = kept[fits:]
        return [slice(start, self.capacity), slice(0, len(kept) - fits)]

    def take(self, slots: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._rows.take(slots, axis=0)

    def state(self) -> State:
        return {"written": np.array([self.written], np.int64), "rows": self._rows[: len(self)]}

    def restore(self, saved: StateReader) -> None:
        self.written = saved.count("written")
        self._rows[: len(self)] = saved.array("rows", (len(self), self._rows.shape[1]), np.float32)
