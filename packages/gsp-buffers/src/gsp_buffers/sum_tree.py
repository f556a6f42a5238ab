"""A sum tree, for sampling in proportion to weights that keep changing."""

import numpy as np
from numpy.typing import NDArray

# A level costs several numpy calls, so a wide, shallow tree beats a binary one.
FANOUT = 8
MAX_TOP_WIDTH = 2048
# On rows this short, a matmul with this is three times as fast as `cumsum`, and `einsum` twice as fast as `sum`.
_RUNNING_SUMS = np.triu(np.ones((FANOUT, FANOUT)))


class SumTree:
    """A parent is always recomputed from its children, never incremented, so rounding errors cannot accumulate."""

    def __init__(self, size: int) -> None:
        self._levels: list[NDArray[np.float64]] = []
        while size > MAX_TOP_WIDTH:
            size = -(-size // FANOUT)
            self._levels.append(np.zeros(size * FANOUT))
        self._levels.append(np.zeros(size))
        self.leaves = self._levels[0]

    def fill(self, run: slice, weights: float | NDArray[np.float64]) -> None:
        self.leaves[run] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            run = slice(run.start // FANOUT, -(-run.stop // FANOUT))
            parents[run] = np.einsum("ij->i", children.reshape(-1, FANOUT)[run])

    def update(self, index: NDArray[np.int64], weights: NDArray[np.float64]) -> None:
        """A leaf that appears more than once gets the largest of its new weights."""
        self.leaves[index] = 0
        np.maximum.at(self.leaves, index, weights)
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            index = index // FANOUT
            parents[index] = np.einsum("ij->i", children.reshape(-1, FANOUT).take(index, axis=0))

    def draw(self, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        # Each level gets its own random number, scaled by the same sums that it is compared with. A remainder
        # carried down from the level above could round onto a leaf of weight zero.
        uniform = rng.random((len(self._levels), count))
        running = self._levels[-1].cumsum()
        index: NDArray[np.int64] = running.searchsorted(uniform[-1] * running[-1], side="right")
        for depth in reversed(range(len(self._levels) - 1)):
            running = self._levels[depth].reshape(-1, FANOUT).take(index, axis=0) @ _RUNNING_SUMS
            target = uniform[depth] * running[:, -1]
            index = index * FANOUT + (running > target[:, None]).argmax(axis=1)
        return index
