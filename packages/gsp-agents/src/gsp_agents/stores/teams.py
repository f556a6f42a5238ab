"""Replay of whole teams' transitions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array, Spec, Step
from gsp_agents.joint_state import joint_state, joint_state_size
from gsp_agents.stores.store import Choices, Outcome, Store, where_present
from gsp_buffers import ReplayBuffer


@dataclass(slots=True, eq=False)
class TeamBatch:
    """B transitions of N robots. The TD target is `reward + discount * value` of the next observations and state."""

    observation: Array  # [B, N, inputs]
    present: Array  # [B, N], the robots that took the step
    state: Array  # [B, state_size]
    action: Array  # [B, N]
    reward: Array  # [B], the team's, summed over up to n_step steps
    next_observation: Array
    next_present: Array  # The robots whose values count after it
    next_state: Array
    next_action_mask: Array | None  # [B, N, actions]
    discount: Array
    weight: Array | None
    index: Array


class TeamReplay(Store):
    """A row's observation is each robot's inputs, presence and action mask, and then the joint state."""

    buffer: ReplayBuffer

    def __init__(self, config: ActorConfig, spec: Spec, inputs: int, memory_size: int, seed: int) -> None:
        super().__init__(config, spec, inputs, memory_size, seed)
        self._inputs, self._mask_size = inputs, spec.mask_size
        self._robots_width = spec.robots * (inputs + 1 + self._mask_size)
        self._batch_size = -(-config.batch_size // spec.robots)
        self.arrays = {"joint_state": np.zeros((spec.worlds, joint_state_size(spec)), np.float32)}
        self.buffer = ReplayBuffer(
            -(-config.mem_size // spec.robots),
            self._robots_width + joint_state_size(spec),
            spec.robots,
            gamma=config.gamma,
            n_step=config.n_step,
            streams=spec.worlds,
            priority_exponent=config.priority_exponent,
            seed=seed,
        )

    def add(self, step: Step, outcome: Outcome, choices: Choices, last: dict[str, Array]) -> None:
        ids, took_step, state = step.world_ids, outcome.completed, joint_state(step, self._spec)
        if len(lost := ids[~(moved := took_step.any(axis=1))]):
            self.buffer.cut(lost)
        goes_on = step.working & ~outcome.terminated
        # An agent that leaves takes no reward with it, but a failure should not change the others' mean.
        team = took_step.sum(axis=1).clip(min=1) if step.retired is None else self._spec.robots
        transition: tuple[Any, ...] = (
            self._row(last["inputs"][outcome.streams], took_step, None, self.arrays["joint_state"][ids]),
            where_present(last["action"][outcome.streams], took_step),
            where_present(outcome.reward, took_step).sum(axis=1) / team,
            self._row(choices.inputs, goes_on, choices.allowed, state),
            ~goes_on.any(axis=1),
            ~step.acting.any(axis=1),
        )
        self.buffer.add(*(array[moved] for array in transition), streams=ids[moved])
        self.arrays["joint_state"][ids] = state

    def batch(self) -> TeamBatch | None:
        if len(self.buffer) < self._batch_size:
            return None
        rows = self.buffer.sample(self._batch_size, importance_exponent=self._config.importance_exponent)
        now, later = self._parts(rows.observation), self._parts(rows.next_observation)
        mask = later[3] if self._mask_size else None
        return TeamBatch(
            *now[:3],
            rows.action.astype(np.int64),
            rows.reward,
            *later[:3],
            mask,
            rows.discount,
            rows.weight,
            rows.index,
        )

    def _row(self, inputs: Array, present: Array, allowed: Array | None, state: Array) -> Array:
        mask = np.ones((*present.shape, self._mask_size), bool) if allowed is None else allowed
        return np.hstack([np.dstack([where_present(inputs, present), present, mask]).reshape(len(state), -1), state])

    def _parts(self, rows: Array) -> tuple[Array, Array, Array, Array]:
        """Inputs, presence, state and masks."""
        robots, width = rows[:, : self._robots_width].reshape(len(rows), self._spec.robots, -1), self._inputs
        return (
            robots[..., :width],
            robots[..., width] != 0,
            rows[:, self._robots_width :],
            robots[..., width + 1 :] != 0,
        )
