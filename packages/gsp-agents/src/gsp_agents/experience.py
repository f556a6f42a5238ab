"""Turns consecutive steps into transitions, for the learner's store and the predictor's."""

from typing import Any

import numpy as np

from gsp_agents.actions import in_task_units
from gsp_agents.environment import Array, Step, StepError
from gsp_agents.predictors import DdpgTrainer, LabelledPredictions, RegressionTrainer
from gsp_agents.stores.robots import RobotReplay
from gsp_agents.stores.rollouts import Rollouts
from gsp_agents.stores.store import Choices, Outcome, Store
from gsp_agents.stores.teams import TeamReplay
from gsp_agents.targets import Horizon
from gsp_agents.team import Team

_STORES: dict[str, type[Store]] = {
    "transitions": RobotReplay,
    "sequences": RobotReplay,
    "teams": TeamReplay,
    "rollouts": Rollouts,
}


class Experience:
    """A stream is one robot of one world."""

    def __init__(self, team: Team, gsp: RegressionTrainer | DdpgTrainer | None, seed: int) -> None:
        config, spec, sizes = team.policy.config, team.policy.spec, team.policy.sizes
        self._config, self._spec, self._sizes, self._gsp = config, spec, sizes, gsp
        self._target, self._custom_reward = team.target, team.policy.parts.reward
        self.horizon = Horizon(config.gsp_horizon, spec.streams, 2 * sizes.window + sizes.predicted, sizes.predicted)
        self._streams = np.arange(spec.streams).reshape(spec.worlds, spec.robots)
        self.store = _STORES[config.scheme.storage](config, spec, sizes.stored, team.policy.head.memory_size, seed)
        count = spec.streams
        self.last: dict[str, Array] = {
            "awaited": np.zeros(count, bool),
            "inputs": np.zeros((count, sizes.stored), np.float32),
            "action": np.zeros((count, spec.action_size), np.float32) if spec.action_size else np.zeros(count, int),
            "window": np.zeros((count, self._sizes.window), np.float32),
            "prediction": np.zeros((count, sizes.predicted), np.float32),
            "observation": np.zeros((count, spec.observation_size if self._custom_reward else 0), np.float32),
        }
        """Each stream's last observation and action, and whether its transition is still incomplete."""

    @property
    def buffer(self) -> Any:
        return self.store.buffer

    def add(self, step: Step, choices: Choices) -> None:
        """`step` completes the previous transitions, and `choices` begin the next ones."""
        outcome, last, window = self._outcome(step, choices), self.last, choices.state[..., : self._sizes.window]
        streams, completed = outcome.streams, outcome.completed
        self.store.add(step, outcome, choices, last)
        if self._gsp is not None and self._target:
            if len(dropped := streams[outcome.dropped]):
                self._gsp.buffer.cut(dropped)
                self.horizon.cut(dropped)
            if len(rows := streams[completed]):
                held = np.hstack([last["window"][rows], last["prediction"][rows], window[completed]])
                ends = outcome.terminated[completed], outcome.truncated[completed]
                self._add_labels(rows, held, self._target.label(step)[completed], *ends)
        last["awaited"][streams] = step.acting
        last["inputs"][streams], last["action"][streams] = choices.inputs, choices.action
        last["window"][streams], last["prediction"][streams] = window, choices.prediction
        if self._custom_reward:
            last["observation"][streams] = step.observation

    def _outcome(self, step: Step, choices: Choices) -> Outcome:
        streams = self._streams[step.world_ids]
        pending = self.last["awaited"][streams]
        # A robot's failure drops its transition. As a termination, it would look like an escape from negative rewards.
        completed = pending & step.working
        terminated = step.terminated[:, None].repeat(self._spec.robots, axis=1)
        if step.retired is not None:
            terminated = terminated | step.retired
        if choices.allowed is not None:
            terminated = terminated | ~choices.allowed.any(axis=2)
        truncated = step.truncated[:, None] if step.timed_out is None else step.truncated[:, None] | step.timed_out
        reward = self._reward(step, completed) * self._config.reward_scale
        return Outcome(streams, completed, pending & ~completed, reward, terminated, truncated & ~terminated)

    def _reward(self, step: Step, completed: Array) -> Array:
        reward = step.reward
        if self._custom_reward and completed.any():
            streams = self._streams[step.world_ids]
            action = in_task_units(self.last["action"][streams], self._spec)
            reward = np.asarray(self._custom_reward(self.last["observation"][streams], action, step), np.float32)
            if reward.shape != completed.shape:
                raise StepError(
                    f"Your reward gave the shape {reward.shape}, not {completed.shape}: worlds, then robots."
                )
            if not np.isfinite(reward[completed]).all():
                raise StepError("Your reward gave NaN or an infinity.")
        return reward

    def _add_labels(self, streams: Array, held: Array, label: Array, terminated: Array, truncated: Array) -> None:
        """`held` is each row's window, prediction and next window, which wait in the horizon for their label."""
        assert self._gsp is not None
        ready, held, label = self.horizon.add(streams, held, label, terminated | truncated)
        if ready.any():
            window, prediction, next_window = np.hsplit(held, [self._sizes.window, -self._sizes.window])
            ends = terminated[ready], truncated[ready]
            self._gsp.record(LabelledPredictions(streams[ready], window, prediction, label, next_window, *ends))
