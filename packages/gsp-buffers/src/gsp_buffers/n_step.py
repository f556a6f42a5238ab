"""Builds n-step transitions from single steps, for many streams at once."""

import numpy as np
from numpy.typing import NDArray

from gsp_buffers.layout import StepLayout
from gsp_buffers.state import Entry


class NStepWindow:
    """Each stream's last `n` steps, held in a small ring buffer until their returns are known.

    A step's age is the number of later steps that its stream has taken.
    """

    def __init__(self, layout: StepLayout, streams: int, n: int, gamma: float) -> None:
        self._layout = layout
        self._n = n
        self._steps = np.zeros((streams * n, layout.width), np.float32)
        self._newest = np.zeros(streams, np.int64)
        self._waiting = np.zeros(streams, np.int64)
        self._offsets = np.arange(n)
        self._ages = self._offsets[::-1].copy()  # Oldest first, so that rows are released in the order added.
        self._discounts = gamma ** (self._offsets + 1)
        # Row `age` holds the discounts of a step's own reward and of the `age` rewards after it.
        self._reward_weights = np.tril(np.broadcast_to(gamma**self._offsets, (n, n)))

    def push(
        self, streams: NDArray[np.int64], rows: NDArray[np.float32], ended: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """Take one step of each stream and return the transitions that are now complete."""
        newest = (self._newest[streams] + 1) % self._n
        self._steps[streams * self._n + newest] = rows
        self._newest[streams] = newest
        self._waiting[streams] += 1
        return self.release(streams, ended)

    def release(self, streams: NDArray[np.int64], ended: NDArray[np.bool_]) -> NDArray[np.float32]:
        n, layout = self._n, self._layout
        waiting = self._waiting[streams]
        due = (self._ages < waiting[:, None]) & (ended[:, None] | (self._ages == n - 1))
        self._waiting[streams] = np.where(ended, 0, np.minimum(waiting, n - 1))

        which, column = due.nonzero()
        stream, age = streams[which], self._ages[column]
        newest = self._newest[stream]
        span = (stream * n)[:, None] + ((newest - age)[:, None] + self._offsets) % n
        rows: NDArray[np.float32] = self._steps.take(span[:, 0], axis=0)
        last = self._steps.take(stream * n + newest, axis=0)
        rows[:, layout.reward] = (self._steps[span, layout.reward] * self._reward_weights[age]).sum(axis=1)
        rows[:, layout.next_observation] = last[:, layout.next_observation]
        if layout.mask_size:
            rows[:, layout.next_action_mask] = last[:, layout.next_action_mask]
        rows[:, layout.discount] = np.where(last[:, layout.discount], self._discounts[age], 0.0)
        return rows

    def state(self) -> dict[str, Entry]:
        return {
            "pending_steps": Entry(self._steps),
            "pending_newest": Entry(self._newest, 0, self._n - 1),
            "pending_count": Entry(self._waiting, 0, self._n - 1),
        }
