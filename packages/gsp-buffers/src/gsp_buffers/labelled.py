"""Windows of inputs with a label each, for supervised predictors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gsp_buffers import arguments
from gsp_buffers.buffer import Buffer
from gsp_buffers.state import Entry


class LabelledBatch(NamedTuple):
    inputs: NDArray[np.float32]  # [B, length, input_size], newest last, with zeros before the episode's start
    labels: NDArray[np.float32]  # [B, label_size], of each window's newest step


class LabelledSequenceBuffer(Buffer):
    """The last `capacity` steps, each with its label and its stream's window of inputs up to that step.

    Each row stores its whole window, so overwriting one row never affects another. That takes `length` times the
    memory, which is acceptable for inputs of a few numbers.
    """

    _KIND = "LabelledSequenceBuffer"
    _SETTINGS = "capacity input_size label_size length streams"

    def __init__(
        self,
        capacity: int,
        input_size: int,
        label_size: int = 1,
        *,
        length: int,
        streams: int = 1,
        seed: int | None = None,
    ) -> None:
        settings = arguments.settings(
            capacity=capacity, input_size=input_size, label_size=label_size, length=length, streams=streams
        )
        self._input_size, self._label_size, self._length = int(input_size), int(label_size), int(length)
        self._window_size = self._length * self._input_size
        super().__init__(settings, self._window_size + self._label_size, seed)
        self._history = np.zeros((streams, self._window_size - self._input_size), np.float32)

    def add(self, inputs: ArrayLike, labels: ArrayLike, ended: ArrayLike, *, streams: ArrayLike | None = None) -> None:
        """Add one step for each of `streams` (default: 0, 1, ...). `ended` marks an episode's last step.

        `inputs` is [rows, input_size]; `labels` is [rows, label_size], or [rows] for a single label.
        With `length=1` steps are independent, so any number may be added without stream ids.
        """
        inputs = arguments.matrix("inputs", inputs, self._input_size)
        labels = arguments.numbers("labels", labels)
        count, past = len(inputs), self._history.shape[1]
        if self._label_size == 1 and labels.shape == (count,):
            labels = labels[:, None]
        ended = arguments.flags("ended", ended, count)

        rows = np.empty((count, self._window_size + self._label_size), np.float32)
        rows[:, past : self._window_size] = inputs
        rows[:, self._window_size :] = arguments.shaped("labels", labels, count, self._label_size)
        arguments.finite("inputs and labels", rows[:, past:])
        if past:
            ids = arguments.streams_of_rows(streams, count, self._streams)
            rows[:, :past] = self._history.take(ids, axis=0)
            self._history[ids] = rows[:, self._input_size : self._window_size]
            self._history[ids[ended]] = 0
        elif streams is not None:
            arguments.streams_of_rows(streams, count, self._streams)
        self._store(rows)

    def cut(self, streams: ArrayLike) -> None:
        """End the current episode of these streams. The next step added to each starts a new one."""
        self._history[arguments.stream_ids(streams, self._streams)] = 0

    def sample(self, batch_size: int) -> LabelledBatch:
        """Draw with replacement. The arrays share no memory with the buffer, and may not be contiguous."""
        index, _ = self._sampler.draw(len(self), batch_size)
        rows = self._ring.take(index)
        windows = rows[:, : self._window_size].reshape(-1, self._length, self._input_size)
        return LabelledBatch(windows, rows[:, self._window_size :])

    def _stream_state(self) -> dict[str, Entry]:
        return {"history": Entry(self._history)} if self._length > 1 else {}
