"""One robot's decentralised policy. Its only inputs are its sensors, its received messages and its own memory."""

import inspect
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gsp_agents import sensing
from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.learners.learner import Head
from gsp_agents.parts import Parts
from gsp_agents.sizes import Sizes


class Decision(NamedTuple):
    action: Tensor
    """An index, or values within -1 and 1."""
    prediction: Tensor
    """[robots, predicted], within -1 and 1."""
    state: Tensor
    inputs: Tensor
    """What the learner saw."""


class Policy(nn.Module):
    """Rows are robots and never mix. `state`, zeros at first, is the predictor's window and the learner's memory."""

    def __init__(self, config: ActorConfig, spec: Spec, parts: Parts, head: Head, predictor: nn.Module | None) -> None:
        super().__init__()
        self.config, self.spec, self.parts, self.sizes = config, spec, parts, Sizes.of(config, spec, parts)
        self.head, self.predictor = head, predictor
        self.state_size = self.sizes.window + head.memory_size
        self.head_takes_mask = "action_mask" in inspect.signature(head.forward).parameters

    def message(self, observation: Tensor) -> Tensor:
        if self.parts.message:
            return self.parts.message(observation.clone())
        if self.config.gsp_message == "drive":
            return sensing.drive_message(observation)
        return sensing.proximity_message(observation, self.spec.masked_degrees)

    def forward(
        self,
        observation: Tensor,
        heard: Tensor,
        others: Tensor,
        state: Tensor,
        prediction_override: Tensor | None = None,
        action_mask: Tensor | None = None,
    ) -> Decision:
        """For ablations, the learner gets `prediction_override` in place of the prediction."""
        config, sizes = self.config, self.sizes
        scaling = config.observation_scaling == "transport"
        if self.parts.observation:
            features = [self.parts.observation(observation)]
        else:
            features = [sensing.scaled(observation) if scaling else observation]
        if sizes.others:
            features.append((sensing.scaled_robot_states(others) if scaling else others).flatten(1))
        window, memory = state[:, : sizes.window], state[:, sizes.window :]
        if self.predictor is None:
            prediction = observation[:, :0]
        else:
            window = torch.cat([window[:, sizes.heard :], heard], dim=1)
            prediction = self.predictor(window)
            used = prediction if prediction_override is None else prediction_override
            features.append(used * (config.gsp_min_max_action * config.gsp_prediction_scale))
        inputs = torch.cat(features, dim=1)
        if action_mask is None:
            action, memory = self.head(inputs, memory)
        else:
            action, memory = self._act_masked(action_mask, inputs, memory)
        return Decision(action, prediction, torch.cat([window, memory], dim=1), inputs)

    def _act_masked(self, mask: Tensor, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """A custom head may ignore the mask. If it picks a masked action, the first allowed one replaces it."""
        action, memory = self.head(inputs, memory, **({"action_mask": mask} if self.head_takes_mask else {}))
        chosen = torch.arange(mask.shape[1], device=mask.device) == action[:, None]
        return (mask.float() + (chosen & mask).float()).argmax(dim=1), memory
