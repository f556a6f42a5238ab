"""Uniform sampling, and prioritized experience replay (Schaul et al., 2016, the proportional variant)."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gsp_buffers import arguments
from gsp_buffers.state import State, StateReader
from gsp_buffers.sum_tree import SumTree

ERROR_FLOOR = 1e-6  # A row with zero error can still be sampled.
LARGEST_ERROR = float(np.finfo(np.float32).max)  # No sum of such priorities overflows float64.


class Sampler:
    """Draws among a ring's first `filled` slots. A priority is `(|error| + ERROR_FLOOR) ** exponent`."""

    def __init__(self, capacity: int, exponent: float, seed: int | None) -> None:
        self._exponent = exponent
        self._rng = np.random.Generator(np.random.PCG64(seed))
        self._tree = SumTree(capacity) if exponent > 0 else None
        self._largest = 1.0

    def on_insert(self, runs: list[slice]) -> None:
        """New rows get the largest priority seen, so that they are likely to be replayed soon."""
        if self._tree is not None:
            for run in runs:
                self._tree.fill(run, self._largest)

    def draw(
        self, filled: int, batch_size: int, importance_exponent: float = 1.0
    ) -> tuple[NDArray[np.int64], NDArray[np.float32] | None]:
        """Slots, with replacement, and their importance weights."""
        batch_size = arguments.positive("batch_size", batch_size)
        importance_exponent = arguments.fraction("importance_exponent", importance_exponent)
        if not filled:
            raise ValueError("cannot sample an empty buffer")
        if self._tree is None:
            # Faster than rng.integers, and the product always rounds to less than `filled`.
            return (self._rng.random(batch_size) * filled).astype(np.int64), None
        index = self._tree.draw(batch_size, self._rng)
        priority = self._tree.leaves.take(index)
        # The weight is (N * P) ** -beta divided by the batch's maximum, in which N and the total priority cancel.
        return index, ((priority.min() / priority) ** importance_exponent).astype(np.float32)

    def update(self, filled: int, index: ArrayLike, errors: ArrayLike) -> None:
        slots = arguments.indices("index", index, filled)
        sizes = np.abs(arguments.shaped("errors", errors, len(slots)), dtype=np.float64)
        if not sizes.max(initial=0) <= LARGEST_ERROR:
            raise ValueError(f"errors must be finite float32 values, but hold {sizes.max()}")
        if self._tree is not None:
            priority = (sizes + ERROR_FLOOR) ** self._exponent
            self._tree.update(slots, priority)
            self._largest = float(priority.max(initial=self._largest))

    def state(self, filled: int) -> State:
        # Only whole 64-bit draws are made, so PCG64's two 128-bit numbers are all of its state.
        pcg = self._rng.bit_generator.state["state"]
        words = pcg["state"].to_bytes(16, "little") + pcg["inc"].to_bytes(16, "little")
        state: State = {"rng": np.frombuffer(words, np.uint8)}
        if self._tree is not None:
            state |= {"priorities": self._tree.leaves[:filled], "largest_priority": np.array([self._largest])}
        return state

    def restore(self, saved: StateReader, filled: int) -> None:
        words = saved.array("rng", (32,), np.uint8).tobytes()
        pcg = {"state": int.from_bytes(words[:16], "little"), "inc": int.from_bytes(words[16:], "little")}
        self._rng.bit_generator.state = {**self._rng.bit_generator.state, "state": pcg}
        if self._tree is not None:
            low = ERROR_FLOOR / 2
            self._largest = float(saved.array("largest_priority", (1,), np.float64, low, LARGEST_ERROR)[0])
            self._tree.fill(slice(0, filled), saved.array("priorities", (filled,), np.float64, low, self._largest))
