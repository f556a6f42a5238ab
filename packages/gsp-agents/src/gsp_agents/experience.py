"""Pairs each robot's choice with what came of it, and fills the buffers."""

import numpy as np

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array, Spec, Step
from gsp_agents.policy import Sizes
from gsp_agents.predictor_training import Outcomes, Regression, Reinforcement, unit_label
from gsp_agents.team import Choices
from gsp_buffers import ReplayBuffer, SequenceBuffer


class Experience:
    """A stream is one robot of one world."""

    def __init__(self, config: ActorConfig, spec: Spec, gsp: Regression | Reinforcement | None, seed: int) -> None:
        self._config, self._gsp, self._sizes = config, gsp, Sizes.of(config, spec)
        self._streams = np.arange(spec.streams).reshape(spec.worlds, spec.robots)
        shape = (config.mem_size, self._sizes.inputs, spec.action_size)
        self.buffer: ReplayBuffer | SequenceBuffer
        if config.learning_scheme == "RDDPG":
            self.buffer = SequenceBuffer(
                *shape,
                length=config.sequence_length,
                streams=spec.streams,
                priority_exponent=config.priority_exponent,
                seed=seed,
            )
        else:
            self.buffer = ReplayBuffer(
                *shape,
                gamma=config.gamma,
                n_step=config.n_step,
                streams=spec.streams,
                priority_exponent=config.priority_exponent,
                seed=seed,
            )
        count = spec.streams
        self.last: dict[str, Array] = {
            "awaited": np.zeros(count, bool),
            "inputs": np.zeros((count, self._sizes.inputs), np.float32),
            "action": np.zeros((count, spec.action_size), np.float32) if spec.action_size else np.zeros(count, int),
            "window": np.zeros((count, self._sizes.window), np.float32),
            "prediction": np.zeros((count, 1), np.float32),
        }
        """Each stream's last choice, and whether its outcome is still to come."""

    def add(self, step: Step, choices: Choices) -> None:
        """`step` completes the last choices, and `choices` answer it."""
        streams, last = self._streams[step.world_ids], self.last
        window = choices.state[..., : self._sizes.window]
        awaited = last["awaited"][streams]
        arrived = awaited & step.working
        # A failure is not the robot's doing. As a termination, it would look like an escape from negative rewards.
        if len(lost := streams[awaited & ~arrived]):
            self.buffer.cut(lost)
            if self._gsp is not None:
                self._gsp.buffer.cut(lost)
        if len(rows := streams[arrived]):
            worlds = arrived.nonzero()[0]
            ends = step.terminated[worlds], step.truncated[worlds]
            reward = step.reward[arrived] * self._config.reward_scale
            self.buffer.add(last["inputs"][rows], last["action"][rows], reward, choices.inputs[arrived], *ends, rows)
            if self._gsp is not None:
                assert step.label is not None
                label = unit_label(self._config, step.label[worlds, None])
                self._gsp.record(
                    Outcomes(rows, last["window"][rows], last["prediction"][rows], label, window[arrived], *ends)
                )
        last["awaited"][streams] = step.alive & ~step.ended[:, None]
        last["inputs"][streams], last["action"][streams] = choices.inputs, choices.action
        last["window"][streams], last["prediction"][streams] = window, choices.prediction
