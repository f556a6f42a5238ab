"""Windows of consecutive steps, for recurrent learners."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gsp_buffers import arguments
from gsp_buffers.buffer import Buffer
from gsp_buffers.layout import StepLayout
from gsp_buffers.state import Entry

NO_STEP = -1


@dataclass(slots=True, eq=False)
class Sequences:
    """B windows of up to T steps, each from one stream and one episode, left-aligned and padded with zeros."""

    observation: NDArray[np.float32]  # [B, T + 1, observation_size]; entry t + 1 is step t's next observation
    action: NDArray[Any]  # int64 [B, T], or float32 [B, T, action_size]
    reward: NDArray[np.float32]  # [B, T]
    terminated: NDArray[np.bool_]  # [B, T]
    mask: NDArray[np.bool_]  # [B, T], true for real steps
    starts_episode: NDArray[np.bool_]  # [B], true where the first step is its episode's first
    weight: NDArray[np.float32] | None  # [B], importance weights with a maximum of 1; None without priorities
    index: NDArray[np.int64]  # [B], the windows' last steps, for update_priorities


class SequenceBuffer(Buffer):
    """The last `capacity` steps, each stored once with a link to the step before it in its stream.

    A stream is one agent in one world. `action_size=None` means discrete actions.
    """

    _KIND = "SequenceBuffer"
    _SETTINGS = "capacity observation_size action_size length streams priority_exponent"

    def __init__(
        self,
        capacity: int,
        observation_size: int,
        action_size: int | None = None,
        *,
        length: int,
        streams: int = 1,
        priority_exponent: float = 0.0,
        seed: int | None = None,
    ) -> None:
        settings = arguments.settings(capacity=capacity, observation_size=observation_size, action_size=action_size)
        settings |= arguments.settings(length=length, streams=streams, priority_exponent=priority_exponent)
        self._length: int = settings["length"]
        self._layout = StepLayout(settings["observation_size"], settings["action_size"], mask_size=None, gamma=1.0)
        super().__init__(settings, self._layout.width, seed)
        # Links are serial numbers, not slots, so a link to an overwritten step is simply one that is too old.
        self._previous = np.zeros(capacity, np.int64)
        self._latest = np.full(streams, NO_STEP, np.int64)

    def add(
        self,
        observation: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        next_observation: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        *,
        streams: ArrayLike | None = None,
    ) -> None:
        """Add one step for each of `streams` (default: 0, 1, ...). Every argument is [rows, ...].

        At an episode's end `next_observation` is its final observation, not the next episode's first.
        """
        rows, ended = self._layout.pack(observation, action, reward, next_observation, terminated, truncated)
        ids = arguments.streams_of_rows(streams, len(rows), self._streams)
        capacity = self._ring.capacity
        serial = self._ring.written + np.arange(len(rows))
        self._previous[serial[-capacity:] % capacity] = self._latest[ids[-capacity:]]
        self._latest[ids] = np.where(ended, NO_STEP, serial)
        self._store(rows)

    def cut(self, streams: ArrayLike) -> None:
        """End the current episode of these streams. The next step added to each starts a new one."""
        self._latest[arguments.stream_ids(streams, self._streams)] = NO_STEP

    def sample(self, batch_size: int, *, importance_exponent: float = 1.0) -> Sequences:
        """Draw steps with replacement, and return the window that ends at each."""
        index, weight = self._sampler.draw(len(self), batch_size, importance_exponent)
        slots, mask = self._windows(index)
        rows, layout = self._ring.take(slots), self._layout
        rows[~mask] = 0
        return Sequences(
            observation=np.concatenate([rows[:, :1, layout.observation], rows[..., layout.next_observation]], axis=1),
            action=layout.actions(rows),
            reward=rows[..., layout.reward],
            terminated=mask & (rows[..., layout.discount] == 0),
            mask=mask,
            starts_episode=self._previous[slots[:, 0]] == NO_STEP,
            weight=weight,
            index=index,
        )

    def update_priorities(self, index: ArrayLike, errors: ArrayLike) -> None:
        """Set priorities from one error per window. Call it before the next add. No effect without priorities."""
        self._sampler.update(len(self), index, errors)

    def _windows(self, last: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Slots [B, T] from oldest to newest, and the mask of those that are not padding."""
        oldest = self._ring.written - len(self)
        trail = np.empty((self._length, len(last)), np.int64)
        linked = np.ones(trail.shape, np.bool_)
        trail[0] = last
        # Keep following links past a broken one, which is cheaper than stopping. The mask excludes those steps.
        for back in range(1, self._length):
            serial = self._previous.take(trail[back - 1])
            linked[back] = serial >= oldest
            trail[back] = serial % self._ring.capacity
        steps = np.logical_and.accumulate(linked).sum(axis=0)
        from_end = steps[:, None] - 1 - np.arange(self._length)
        return np.take_along_axis(trail.T, np.maximum(from_end, 0), axis=1), from_end >= 0

    def _stream_state(self) -> dict[str, Entry]:
        links = {"previous": self._previous[: len(self)], "latest": self._latest}
        return {name: Entry(serials, NO_STEP, self._ring.written - 1) for name, serials in links.items()}
