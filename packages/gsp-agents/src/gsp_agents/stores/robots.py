"""Replay of single robots' transitions, or of sequences of them."""

from typing import Any

import numpy as np

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array, Spec, Step
from gsp_agents.stores.store import Choices, Outcome, Store
from gsp_buffers import Batch, ReplayBuffer, SequenceBuffer, Sequences


class RobotReplay(Store):
    buffer: ReplayBuffer | SequenceBuffer

    def __init__(self, config: ActorConfig, spec: Spec, inputs: int, memory_size: int, seed: int) -> None:
        super().__init__(config, spec, inputs, memory_size, seed)
        # A policy that samples also needs the mask that it acted under, which is stored at the end of its inputs.
        self._own_mask_size = spec.mask_size * (config.scheme.exploration == "sampling")
        if self._own_mask_size:
            self.arrays = {"allowed": np.ones((spec.streams, self._own_mask_size), bool)}
        shape = (config.mem_size, inputs + self._own_mask_size, spec.action_size)
        common: dict[str, Any] = {"streams": spec.streams, "priority_exponent": config.priority_exponent, "seed": seed}
        if config.scheme.storage == "sequences":
            self.buffer = SequenceBuffer(*shape, length=config.sequence_length, **common)
        else:
            mask_size = spec.mask_size or None
            self.buffer = ReplayBuffer(*shape, gamma=config.gamma, n_step=config.n_step, mask_size=mask_size, **common)

    def add(self, step: Step, outcome: Outcome, choices: Choices, last: dict[str, Array]) -> None:
        if len(dropped := outcome.streams[outcome.dropped]):
            self.buffer.cut(dropped)
        if len(rows := outcome.streams[done := outcome.completed]):
            masks = {} if choices.allowed is None else {"next_action_mask": choices.allowed[done]}
            inputs, next_inputs = last["inputs"][rows], choices.inputs[done]
            if self._own_mask_size:
                inputs = np.hstack([inputs, self.arrays["allowed"][rows]])
                next_inputs = np.hstack([next_inputs, masks["next_action_mask"]])
            transition = inputs, last["action"][rows], outcome.reward[done], next_inputs
            self.buffer.add(*transition, outcome.terminated[done], outcome.truncated[done], streams=rows, **masks)
        if self._own_mask_size:
            self.arrays["allowed"][outcome.streams] = choices.allowed

    def batch(self) -> Batch | Sequences | None:
        config = self._config
        if len(self.buffer) < config.batch_size:
            return None
        batch = self.buffer.sample(config.batch_size, importance_exponent=config.importance_exponent)
        if (size := self._own_mask_size) and isinstance(batch, Batch):
            batch.action_mask = batch.observation[:, -size:] != 0
            batch.observation, batch.next_observation = batch.observation[:, :-size], batch.next_observation[:, :-size]
        return batch
