"""How one step of experience is packed into a row of float32."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gsp_buffers import arguments


class StepLayout:
    """The columns of a row. `discount` is the factor on the next observation's value: 0 after termination."""

    def __init__(self, observation_size: int, action_size: int | None, mask_size: int | None, gamma: float) -> None:
        if mask_size and action_size:
            raise ValueError("mask_size is for discrete actions, and action_size for real ones; give one of them")
        size = self.observation_size = observation_size
        self.action_size, self.mask_size, self._gamma = action_size, mask_size, gamma
        self.observation = slice(0, size)
        self.next_observation = slice(size, 2 * size)
        self.reward = 2 * size
        self.discount = 2 * size + 1
        end = 2 * size + 2 + (action_size or 1)
        self.action: int | slice = end - 1 if action_size is None else slice(end - action_size, end)
        self.width = end + (mask_size or 0)
        self.next_action_mask = slice(end, self.width)

    def pack(
        self,
        observation: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        next_observation: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        next_action_mask: ArrayLike | None = None,
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Validates and packs the steps. Returns the rows, and which of them end an episode."""
        observation = arguments.matrix("observation", observation, self.observation_size)
        count = len(observation)
        action_shape = (count,) if self.action_size is None else (count, self.action_size)
        action = arguments.shaped("action", action, *action_shape)
        terminated = arguments.flags("terminated", terminated, count)
        ended = terminated | arguments.flags("truncated", truncated, count)

        rows = np.empty((count, self.width), np.float32)
        rows[:, self.observation] = observation
        rows[:, self.next_observation] = arguments.shaped("next_observation", next_observation, *observation.shape)
        rows[:, self.reward] = arguments.shaped("reward", reward, count)
        rows[:, self.discount] = np.where(terminated, 0.0, self._gamma)
        rows[:, self.action] = action
        if self.mask_size or next_action_mask is not None:
            self._pack_mask(rows, next_action_mask)
        if not np.isfinite(rows).all():
            for name in ("observation", "action", "reward", "next_observation"):
                arguments.finite(name, rows[:, getattr(self, name)])
        if self.action_size is None and (np.rint(rows[:, self.action]) != action).any():
            raise ValueError("a discrete action must be a whole number within 2**24; set action_size for real ones")
        return rows, ended

    def _pack_mask(self, rows: NDArray[np.float32], mask: ArrayLike | None) -> None:
        if mask is None or self.mask_size is None:
            raise ValueError("next_action_mask must be given if, and only if, the buffer has a mask_size")
        allowed = arguments.shaped("next_action_mask", mask, len(rows), self.mask_size) != 0
        # A maximum over no actions would be -inf, and 0 times that is NaN. Give such a row a discount of 0 instead.
        no_action = ~allowed.any(axis=1)
        rows[:, self.next_action_mask] = allowed | no_action[:, None]
        rows[no_action, self.discount] = 0

    def actions(self, rows: NDArray[np.float32]) -> NDArray[Any]:
        action = rows[..., self.action]
        return action.astype(np.int64) if self.action_size is None else action
