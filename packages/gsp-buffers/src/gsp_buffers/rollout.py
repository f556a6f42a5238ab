"""The steps since an on-policy learner's last update, and their advantages."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gsp_buffers import arguments
from gsp_buffers.buffer import Buffer
from gsp_buffers.state import Entry


@dataclass(slots=True, eq=False)
class Rollout:
    """T steps of W worlds of N agents. Step t leads from observation t to observation t + 1."""

    observation: NDArray[np.float32]  # [T + 1, W, N, observation_size]
    present: NDArray[np.bool_]  # [T + 1, W, N], false where an agent observed nothing
    memory: NDArray[np.float32]  # [T + 1, W, N, memory_size], before each observation
    state: NDArray[np.float32]  # [T + 1, W, state_size]
    action: NDArray[Any]  # int64 [T, W, N], or float32 [T, W, N, action_size]
    log_prob: NDArray[np.float32]  # [T, W, N], of each action when it was taken
    action_mask: NDArray[np.bool_] | None  # [T, W, N, mask_size]
    reward: NDArray[np.float32]  # [T, W, N]
    terminated: NDArray[np.bool_]  # [T, W, N]
    valid: NDArray[np.bool_]  # [T, W, N], false between episodes, for an absent agent, and as padding

    def advantages(self, values: NDArray[np.float32], gamma: float, gae_lambda: float) -> NDArray[np.float32]:
        """Generalised advantage estimates (Schulman et al., 2016), [T, W, N], from the observations' values.

        `values` is [T + 1, W, N]. An estimate is 0 where a step is not valid, and the step before bootstraps unless it
        terminated.
        """
        values = np.where(self.present, arguments.shaped("values", values, *self.present.shape), 0)
        gamma, gae_lambda = arguments.fraction("gamma", gamma), arguments.fraction("gae_lambda", gae_lambda)
        discount = np.float32(gamma) * (self.valid & ~self.terminated)
        estimates: NDArray[np.float32] = (self.reward + discount * values[1:] - values[:-1]) * self.valid
        discount *= gae_lambda
        for step in reversed(range(len(estimates) - 1)):
            estimates[step] += discount[step] * estimates[step + 1]
        return estimates


class RolloutBuffer(Buffer):
    """It is `full` once its worlds have taken `length` steps each on average. They need not keep pace."""

    _KIND = "RolloutBuffer"
    _SETTINGS = "length observation_size action_size streams agents mask_size memory_size state_size"

    def __init__(
        self,
        length: int,
        observation_size: int,
        action_size: int | None = None,
        *,
        streams: int = 1,
        agents: int = 1,
        mask_size: int | None = None,
        memory_size: int | None = None,
        state_size: int | None = None,
    ) -> None:
        """Here a stream is a whole world."""
        settings = arguments.settings(length=length, observation_size=observation_size, action_size=action_size)
        settings |= arguments.settings(streams=streams, agents=agents, mask_size=mask_size)
        settings |= arguments.settings(memory_size=memory_size, state_size=state_size)
        if mask_size and action_size:
            raise ValueError("mask_size is for discrete actions, and action_size for real ones; give one of them")
        self._shapes = {
            "stream": (),
            "observation": (agents, observation_size),
            "action": (agents, action_size) if action_size else (agents,),
            "action_mask": (agents, mask_size or 0),
            "memory": (agents, memory_size or 0),
            "state": (state_size or 0,),
            **dict.fromkeys(["log_prob", "present", "reward", "completed", "terminated"], (agents,)),
        }
        edges = list(accumulate(map(prod, self._shapes.values()), initial=0))
        self._columns = {name: slice(*ends) for name, ends in zip(self._shapes, pairwise(edges), strict=True)}
        self._width = edges[-1]
        super().__init__(settings, self._width, seed=0, capacity=streams * (length + 2))

    @property
    def full(self) -> bool:
        return bool(len(self) >= self._streams * (self._settings["length"] + 1))

    def add(
        self,
        observation: ArrayLike,
        action: ArrayLike,
        log_prob: ArrayLike,
        *,
        reward: ArrayLike,
        completed: ArrayLike,
        terminated: ArrayLike,
        present: ArrayLike,
        streams: ArrayLike | None = None,
        action_mask: ArrayLike | None = None,
        memory: ArrayLike | None = None,
        state: ArrayLike | None = None,
    ) -> None:
        """Add an observation of each of `streams`, with the actions chosen for it. Arrays are [rows, agents, ...].

        `reward` and `terminated` belong to the step that led to it, for the agents that `completed` one. An episode's
        final observation is a row too, and the next row completes no step.
        """
        count = len(np.atleast_1d(arguments.numbers("observation", observation)))
        arguments.shaped("observation", observation, count, *self._shapes["observation"])
        given = {"observation": observation, "action": action, "log_prob": log_prob, "present": present}
        given |= {"reward": reward, "completed": completed, "terminated": terminated}
        for name, value in {"action_mask": action_mask, "memory": memory, "state": state}.items():
            size = f"{name.removeprefix('action_')}_size"
            if (value is None) != (self._settings[size] is None):
                raise ValueError(f"{name} must be given if, and only if, the buffer has a {size}")
            given[name] = np.empty((count, *self._shapes[name])) if value is None else value
        given["stream"] = arguments.streams_of_rows(streams, count, self._streams)
        rows = np.empty((count, self._width), np.float32)
        for name, shape in self._shapes.items():
            values = arguments.shaped(name, given[name], count, *shape)
            rows[:, self._columns[name]] = values.reshape(count, prod(shape))
        if not np.isfinite(rows).all():
            for name, columns in self._columns.items():
                arguments.finite(name, rows[:, columns])
        if self._settings["action_size"] is None and (np.rint(rows[:, self._columns["action"]]) != action).any():
            raise ValueError("a discrete action must be a whole number within 2**24; set action_size for real ones")
        self._store(rows)

    def drain(self) -> Rollout:
        """Returns the steps and forgets them. Each stream's last observation stays, to begin the next rollout."""
        if not len(self):
            raise ValueError("cannot drain an empty buffer")
        ring = self._ring
        slots = np.arange(ring.written - len(ring), ring.written) % ring.capacity
        stream = ring.take_column(slots, 0).astype(np.int64)
        counts = np.bincount(stream, minlength=self._streams)
        times = np.arange(counts.max())[:, None]
        by_stream = slots[np.argsort(stream, kind="stable")]
        rows = ring.take(by_stream[np.minimum(counts.cumsum() - counts + times, len(slots) - 1)])
        rows[times >= counts] = 0
        ring.written = 0
        self._store(rows[counts - 1, np.arange(self._streams)][counts > 0])

        def field(name: str, dtype: DTypeLike = np.float32) -> NDArray[Any]:
            return rows[..., self._columns[name]].astype(dtype).reshape(rows.shape[:2] + self._shapes[name])

        return Rollout(
            observation=field("observation"),
            present=field("present", bool),
            memory=field("memory"),
            state=field("state"),
            action=field("action", np.float32 if self._settings["action_size"] else np.int64)[:-1],
            log_prob=field("log_prob")[:-1],
            action_mask=field("action_mask", bool)[:-1] if self._settings["mask_size"] else None,
            reward=field("reward")[1:],
            terminated=field("terminated", bool)[1:],
            valid=field("completed", bool)[1:],
        )

    def _stream_state(self) -> dict[str, Entry]:
        return {}
