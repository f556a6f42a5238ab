"""One robot's decentralised policy. Its only inputs are its sensors, its received messages and its own memory."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsp_agents import sensing
from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.learners.learner import Head
from gsp_agents.messages import in_bytes, message_of
from gsp_agents.parts import Parts
from gsp_agents.pooling import pooled
from gsp_agents.sizes import Sizes


class Decision(NamedTuple):
    action: Tensor
    """An index, or values within -1 and 1."""
    prediction: Tensor
    """[robots, predicted], within -1 and 1."""
    state: Tensor
    inputs: Tensor
    """What the learner saw, as it is stored."""
    log_prob: Tensor | None
    """Of the action, if it was sampled."""


class Policy(nn.Module):
    """Rows are robots and never mix. `state`, zeros at first, is the predictor's window and the learner's memory."""

    def __init__(self, config: ActorConfig, spec: Spec, parts: Parts, head: Head, predictor: nn.Module | None) -> None:
        super().__init__()
        self.config, self.spec, self.parts, self.sizes = config, spec, parts, Sizes.of(config, spec, parts)
        self.head, self.predictor = head, predictor
        self.state_size = self.sizes.window + head.memory_size
        acting = ["forward", "sample"] if config.scheme.exploration == "sampling" else ["forward"]
        signatures = (inspect.signature(getattr(head, name)) for name in acting)
        self.head_takes_mask = all("action_mask" in signature.parameters for signature in signatures)

    def message(self, observation: Tensor) -> Tensor:
        """[robots, k], as it is sent."""
        return self._rounded(message_of(self.config, self.spec, self.parts, observation))

    def reported(self, prediction: Tensor) -> Tensor:
        """In its own units, and as it is sent if it follows the message."""
        prediction = prediction * self.config.gsp_min_max_action
        return self._rounded(prediction) if self.config.shares_predictions else prediction

    def outgoing(self, observation: Tensor, reported: Tensor) -> Tensor:
        """[robots, sizes.message]: all that each robot sends, given its last prediction."""
        return torch.cat([self.message(observation), *[reported] * self.config.shares_predictions], dim=1)

    def _rounded(self, values: Tensor) -> Tensor:
        return in_bytes(values) if self.config.message_bits == 8 else values

    def forward(
        self,
        observation: Tensor,
        heard: Tensor,
        others: Tensor,
        state: Tensor,
        prediction_override: Tensor | None = None,
        action_mask: Tensor | None = None,
        kind: Tensor | None = None,
        noise: Tensor | None = None,
        sample: bool = False,
    ) -> Decision:
        """For ablations, the learner gets `prediction_override` in place of the prediction. `kind` is one-hot."""
        config, sizes = self.config, self.sizes
        scaling = config.observation_scaling == "transport"
        if self.parts.observation:
            sensed = self.parts.observation(observation)
        else:
            sensed = sensing.scaled(observation, self.spec.proximity_end) if scaling else observation
        features = [sensed] if kind is None else [kind, sensed]
        if sizes.others:
            others = sensing.scaled_robot_states(others) if scaling else others
            features.append(pooled(others) if config.pooling else others.flatten(1))
        if sizes.message and config.pools_messages:
            heard = pooled(heard.unflatten(1, (-1, sizes.message)), on_ring=config.broadcast)
        if config.raw_messages:
            features.append(heard)
        window, memory = state[:, : sizes.window], state[:, sizes.window :]
        if self.predictor is None:
            prediction = observation[:, :0]
        else:
            window = torch.cat([window[:, sizes.heard :], heard, *[sensed] * config.gsp_observation], dim=1)
            prediction = self.predictor(window)
            used = prediction if prediction_override is None else prediction_override
            features.append(used * config.prediction_factor)
        inputs = torch.cat(features, dim=1)
        given = {"action_mask": action_mask} if self.head_takes_mask and action_mask is not None else {}
        if sample:
            head: Any = self.head  # Only a head that explores by sampling has this method.
            action, log_prob, memory = head.sample(inputs, memory, *([] if noise is None else [noise]), **given)
        else:
            (action, memory), log_prob = self.head(inputs, memory, **given), None
        if action_mask is not None and self.parts.learner:
            action = _or_first_allowed(action, action_mask)
        if self.predictor is not None and config.gsp_end_to_end:
            inputs = torch.cat([*features[:-1], window], dim=1)
        return Decision(action, prediction, torch.cat([window, memory], dim=1), inputs, log_prob)


def _or_first_allowed(action: Tensor, mask: Tensor) -> Tensor:
    """A custom head may ignore the mask."""
    chosen = torch.arange(mask.shape[1], device=mask.device) == action[:, None]
    return (mask.float() + (chosen & mask).float()).argmax(dim=1)
