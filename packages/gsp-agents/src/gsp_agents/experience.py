"""Turns consecutive steps into transitions, and adds them to the replay buffers."""

from typing import Any

import numpy as np

from gsp_agents.actions import in_task_units
from gsp_agents.environment import Array, Step, StepError
from gsp_agents.predictors import DdpgTrainer, LabelledPredictions, RegressionTrainer
from gsp_agents.targets import Horizon
from gsp_agents.team import Choices, Team
from gsp_buffers import ReplayBuffer, SequenceBuffer


class Experience:
    """A stream is one robot of one world."""

    def __init__(self, team: Team, gsp: RegressionTrainer | DdpgTrainer | None, seed: int) -> None:
        config, spec, sizes = team.policy.config, team.policy.spec, team.policy.sizes
        self._config, self._spec, self._sizes, self._gsp = config, spec, sizes, gsp
        self._target, self._custom_reward = team.target, team.policy.parts.reward
        self.horizon = Horizon(config.gsp_horizon, spec.streams, 2 * sizes.window + sizes.predicted, sizes.predicted)
        self._streams = np.arange(spec.streams).reshape(spec.worlds, spec.robots)
        shape = (config.mem_size, sizes.inputs, spec.action_size)
        common: dict[str, Any] = {"streams": spec.streams, "priority_exponent": config.priority_exponent, "seed": seed}
        self.buffer: ReplayBuffer | SequenceBuffer
        if config.learning_scheme == "RDDPG":
            self.buffer = SequenceBuffer(*shape, length=config.sequence_length, **common)
        else:
            mask_size = spec.action_count if spec.action_mask else None
            self.buffer = ReplayBuffer(*shape, gamma=config.gamma, n_step=config.n_step, mask_size=mask_size, **common)
        count = spec.streams
        self.last: dict[str, Array] = {
            "awaited": np.zeros(count, bool),
            "inputs": np.zeros((count, self._sizes.inputs), np.float32),
            "action": np.zeros((count, spec.action_size), np.float32) if spec.action_size else np.zeros(count, int),
            "window": np.zeros((count, self._sizes.window), np.float32),
            "prediction": np.zeros((count, sizes.predicted), np.float32),
            "observation": np.zeros((count, spec.observation_size if self._custom_reward else 0), np.float32),
        }
        """Each stream's last observation and action, and whether its transition is still incomplete."""

    def add(self, step: Step, choices: Choices) -> None:
        """`step` completes the previous transitions, and `choices` begin the next ones."""
        streams, last = self._streams[step.world_ids], self.last
        window = choices.state[..., : self._sizes.window]
        pending = last["awaited"][streams]
        completed = pending & step.working
        # A robot's failure drops its transition. As a termination, it would look like an escape from negative rewards.
        if len(dropped := streams[pending & ~completed]):
            self.buffer.cut(dropped)
            if self._gsp is not None:
                self._gsp.buffer.cut(dropped)
                self.horizon.cut(dropped)
        terminated = step.terminated[:, None].repeat(self._spec.robots, axis=1)
        if step.retired is not None:
            terminated = terminated | step.retired
        truncated = step.truncated[:, None] if step.timed_out is None else step.truncated[:, None] | step.timed_out
        if len(rows := streams[completed]):
            ends = terminated[completed], (truncated & ~terminated)[completed]
            reward = self._reward(step, completed) * self._config.reward_scale
            inputs, action = last["inputs"][rows], last["action"][rows]
            masks = {} if choices.allowed is None else {"next_action_mask": choices.allowed[completed]}
            self.buffer.add(inputs, action, reward, choices.inputs[completed], *ends, streams=rows, **masks)
            if self._target:
                held = np.hstack([last["window"][rows], last["prediction"][rows], window[completed]])
                self._add_labels(rows, held, self._target.label(step)[completed], *ends)
        last["awaited"][streams] = step.acting
        last["inputs"][streams], last["action"][streams] = choices.inputs, choices.action
        last["window"][streams], last["prediction"][streams] = window, choices.prediction
        if self._custom_reward:
            last["observation"][streams] = step.observation

    def _reward(self, step: Step, completed: Array) -> Array:
        reward = step.reward
        if self._custom_reward:
            streams = self._streams[step.world_ids]
            action = in_task_units(self.last["action"][streams], self._spec)
            reward = np.asarray(self._custom_reward(self.last["observation"][streams], action, step), np.float32)
            if reward.shape != completed.shape:
                raise StepError(
                    f"Your reward gave the shape {reward.shape}, not {completed.shape}: worlds, then robots."
                )
            if not np.isfinite(reward[completed]).all():
                raise StepError("Your reward gave NaN or an infinity.")
        return reward[completed]

    def _add_labels(self, streams: Array, held: Array, label: Array, terminated: Array, truncated: Array) -> None:
        """`held` is each row's window, prediction and next window, which wait in the horizon for their label."""
        assert self._gsp is not None
        ready, held, label = self.horizon.add(streams, held, label, terminated | truncated)
        if ready.any():
            window, prediction, next_window = np.hsplit(held, [self._sizes.window, -self._sizes.window])
            ends = terminated[ready], truncated[ready]
            self._gsp.record(LabelledPredictions(streams[ready], window, prediction, label, next_window, *ends))
