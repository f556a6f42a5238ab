"""Labels that are a mean over several steps."""

import numpy as np

from gsp_agents.environment import Array


class Horizon:
    """Holds predictions back until `steps` labels have come, and gives their mean. An episode's end drops the rest."""

    def __init__(self, steps: int, streams: int, carried: int, size: int) -> None:
        self._steps, held = steps, streams if steps > 1 else 0
        self._counts = np.zeros(streams, int)
        self._carried = np.zeros((held, steps, carried), np.float32)
        self._labels = np.zeros((held, steps, size), np.float32)
        self.arrays = {
            "horizon_counts": self._counts,
            "horizon_carried": self._carried,
            "horizon_labels": self._labels,
        }

    def settle(self, streams: Array, carried: Array, label: Array, ended: Array) -> tuple[Array, Array, Array]:
        """Which of these streams complete a prediction now, what was carried with it, and its label."""
        if self._steps == 1:
            return np.ones(len(streams), bool), carried, label
        counts = self._counts[streams]
        self._carried[streams, counts % self._steps], self._labels[streams, counts % self._steps] = carried, label
        self._counts[streams] = np.where(ended, 0, counts + 1)
        ripe = counts + 1 >= self._steps
        oldest = self._carried[streams[ripe], (counts[ripe] + 1) % self._steps]
        return ripe, oldest, self._labels[streams[ripe]].mean(axis=1)

    def cut(self, streams: Array) -> None:
        self._counts[streams] = 0
