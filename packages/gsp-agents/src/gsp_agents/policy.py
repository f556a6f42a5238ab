"""All that one robot computes. It has no input but its own sensors, what it hears and its own memory."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gsp_agents import sensing
from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.hearing import Hearing
from gsp_agents.learners.learner import Head

ROBOT_STATE_SIZE = 4


@dataclass(frozen=True)
class Sizes:
    heard: int
    window: int
    others: int
    """Other robots whose states are known."""
    inputs: int
    """What the learner sees: the observation, then the others' states, then the prediction."""

    @classmethod
    def of(cls, config: ActorConfig, spec: Spec) -> "Sizes":
        heard = Hearing.of(config, spec.robots).size if config.gsp else 0
        others = spec.robots - 1 if config.global_knowledge else 0
        observed = spec.observation_size + (sensing.ADDED_BY_SCALING if config.observation_scaling != "none" else 0)
        return cls(heard, heard * config.window_length, others, observed + others * ROBOT_STATE_SIZE + config.gsp)


class Decision(NamedTuple):
    action: Tensor
    """An index, or values within -1 and 1."""
    prediction: Tensor
    """[robots, 1], within -1 and 1. Zero without a predictor."""
    state: Tensor
    inputs: Tensor


class Policy(nn.Module):
    """Rows are robots and never mix. `state`, zeros at first, is the predictor's window and the learner's memory."""

    def __init__(self, config: ActorConfig, spec: Spec, head: Head, predictor: nn.Module | None) -> None:
        super().__init__()
        self.config, self.spec, self.sizes = config, spec, Sizes.of(config, spec)
        self.head, self.predictor = head, predictor
        self.state_size = self.sizes.window + head.memory_size

    def message(self, observation: Tensor) -> Tensor:
        if self.config.gsp_message == "drive":
            return sensing.drive_message(observation)
        return sensing.proximity_message(observation, self.spec.masked_degrees)

    def forward(self, observation: Tensor, heard: Tensor, others: Tensor, state: Tensor) -> Decision:
        config, sizes = self.config, self.sizes
        scaling = config.observation_scaling == "transport"
        parts = [sensing.scaled(observation) if scaling else observation]
        if sizes.others:
            parts.append((sensing.scaled_robot_states(others) if scaling else others).flatten(1))
        window, memory = state[:, : sizes.window], state[:, sizes.window :]
        if self.predictor is None:
            prediction = torch.zeros_like(observation[:, :1])
        else:
            window = torch.cat([window[:, sizes.heard :], heard], dim=1)
            prediction = self.predictor(window)
            parts.append(prediction * (config.gsp_min_max_action * config.gsp_prediction_scale))
        inputs = torch.cat(parts, dim=1)
        action, memory = self.head(inputs, memory)
        return Decision(action, prediction, torch.cat([window, memory], dim=1), inputs)
