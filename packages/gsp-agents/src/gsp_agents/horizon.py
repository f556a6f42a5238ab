"""Labels that are a mean over several steps."""

import numpy as np

from gsp_agents.environment import Array


class Horizon:
    """Holds each stream's data until `steps` labels have arrived. An episode's end drops what is left."""

    def __init__(self, steps: int, streams: int, data_size: int, label_size: int) -> None:
        self._steps, rows = steps, streams if steps > 1 else 0
        self._counts = np.zeros(streams, int)
        self._data = np.zeros((rows, steps, data_size), np.float32)
        self._labels = np.zeros((rows, steps, label_size), np.float32)
        self.arrays = {
            "horizon_counts": self._counts,
            "horizon_carried": self._data,
            "horizon_labels": self._labels,
        }

    def add(self, streams: Array, data: Array, label: Array, ended: Array) -> tuple[Array, Array, Array]:
        """Returns which streams now have `steps` labels, the data held since the first, and the labels' mean."""
        if self._steps == 1:
            return np.ones(len(streams), bool), data, label
        counts = self._counts[streams]
        self._data[streams, counts % self._steps], self._labels[streams, counts % self._steps] = data, label
        self._counts[streams] = np.where(ended, 0, counts + 1)
        ready = counts + 1 >= self._steps
        oldest = self._data[streams[ready], (counts[ready] + 1) % self._steps]
        return ready, oldest, self._labels[streams[ready]].mean(axis=1)

    def cut(self, streams: Array) -> None:
        self._counts[streams] = 0
