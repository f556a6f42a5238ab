"""A replay buffer of transitions, with optional n-step returns and priorities."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gsp_buffers import arguments
from gsp_buffers.buffer import Buffer
from gsp_buffers.layout import StepLayout
from gsp_buffers.n_step import NStepWindow
from gsp_buffers.state import Entry


@dataclass(slots=True, eq=False)
class Batch:
    """B transitions. The TD target is `reward + discount * value(next_observation)`."""

    observation: NDArray[np.float32]  # [B, observation_size]
    action: NDArray[Any]  # int64 [B], or float32 [B, action_size]
    reward: NDArray[np.float32]  # [B], the discounted sum over the k <= n_step steps taken
    next_observation: NDArray[np.float32]  # [B, observation_size], k steps later
    discount: NDArray[np.float32]  # [B], gamma ** k, or 0 after termination
    weight: NDArray[np.float32] | None  # [B], importance weights with a maximum of 1; None without priorities
    index: NDArray[np.int64]  # [B], for update_priorities
    next_action_mask: NDArray[np.bool_] | None = None  # [B, mask_size], the actions to bootstrap from; never empty
    action_mask: NDArray[np.bool_] | None = None  # The same for `observation`, for a caller that stores it there


class ReplayBuffer(Buffer):
    """The last `capacity` transitions, with n-step returns and, if `priority_exponent` is above 0, priorities.

    A stream is one agent in one world. `action_size=None` means discrete actions. Set `mask_size` to the number of
    actions to store, with each transition, the mask of actions that its next observation allows.
    """

    _KIND = "ReplayBuffer"
    _SETTINGS = "capacity observation_size action_size gamma n_step streams priority_exponent mask_size"

    def __init__(
        self,
        capacity: int,
        observation_size: int,
        action_size: int | None = None,
        *,
        gamma: float = 0.99,
        n_step: int = 1,
        streams: int = 1,
        priority_exponent: float = 0.0,
        seed: int | None = None,
        mask_size: int | None = None,
    ) -> None:
        settings = arguments.settings(capacity=capacity, observation_size=observation_size, action_size=action_size)
        settings |= arguments.settings(gamma=gamma, n_step=n_step, streams=streams)
        settings |= arguments.settings(priority_exponent=priority_exponent, mask_size=mask_size)
        gamma, n_step = settings["gamma"], settings["n_step"]
        self._layout = StepLayout(settings["observation_size"], settings["action_size"], settings["mask_size"], gamma)
        super().__init__(settings, self._layout.width, seed)
        self._pending = NStepWindow(self._layout, self._streams, n_step, gamma) if n_step > 1 else None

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
        next_action_mask: ArrayLike | None = None,
    ) -> None:
        """Add one step for each of `streams` (default: 0, 1, ...). Every argument is [rows, ...].

        At an episode's end `next_observation` is its final observation, not the next episode's first.
        With `n_step=1` steps are independent, so any number may be added without stream ids.
        A row of `next_action_mask` that allows no action gets a discount of 0.
        """
        rows, ended = self._layout.pack(
            observation, action, reward, next_observation, terminated, truncated, next_action_mask
        )
        if self._pending is not None:
            rows = self._pending.push(arguments.streams_of_rows(streams, len(rows), self._streams), rows, ended)
        elif streams is not None:
            arguments.streams_of_rows(streams, len(rows), self._streams)
        self._store(rows)

    def cut(self, streams: ArrayLike) -> None:
        """End the current episode of these streams, as if the last step added to each had been truncated."""
        ids = arguments.stream_ids(streams, self._streams)
        if self._pending is not None and len(ids):
            self._store(self._pending.release(ids, ended=np.ones(len(ids), np.bool_)))

    def sample(self, batch_size: int, *, importance_exponent: float = 1.0) -> Batch:
        """Draw with replacement. The arrays share no memory with the buffer, and may not be contiguous."""
        return self._batch(*self._sampler.draw(len(self), batch_size, importance_exponent))

    def take(self, index: ArrayLike) -> Batch:
        """The rows in these slots, with no weights. Rows fill the slots from 0, and then replace the oldest."""
        return self._batch(arguments.indices("index", index, len(self)), None)

    def _batch(self, index: NDArray[np.int64], weight: NDArray[np.float32] | None) -> Batch:
        rows, layout = self._ring.take(index), self._layout
        return Batch(
            observation=rows[:, layout.observation],
            action=layout.actions(rows),
            reward=rows[:, layout.reward],
            next_observation=rows[:, layout.next_observation],
            discount=rows[:, layout.discount],
            weight=weight,
            index=index,
            next_action_mask=rows[:, layout.next_action_mask] != 0 if layout.mask_size else None,
        )

    def update_priorities(self, index: ArrayLike, errors: ArrayLike) -> None:
        """Set a batch's priorities from its TD errors. Call it before the next add. No effect without priorities."""
        self._sampler.update(len(self), index, errors)

    def _stream_state(self) -> dict[str, Entry]:
        return {} if self._pending is None else self._pending.state()
