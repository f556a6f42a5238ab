"""The policy of the learners that explore by sampling."""

import torch
from torch import Tensor, nn

from gsp_agents.learners.distributions import Distribution
from gsp_agents.learners.learner import Head
from gsp_agents.learners.normalisation import InputScale
from gsp_agents.networks import RecurrentEncoder


class StochasticHead(Head):
    """`actor` gives the parameters of `distribution`, from the inputs and any encoder's summary of the episode."""

    def __init__(
        self,
        actor: nn.Module,
        distribution: Distribution,
        encoder: RecurrentEncoder | None = None,
        input_scale: InputScale | None = None,
    ) -> None:
        super().__init__()
        self.actor, self.distribution, self.encoder, self.input_scale = actor, distribution, encoder, input_scale
        self.memory_size = encoder.memory_size if encoder else 0

    def features(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """And the next memory."""
        inputs = inputs if self.input_scale is None else self.input_scale(inputs)
        if self.encoder is None:
            return inputs, memory
        summary, memory = self.encoder.step(inputs, memory)
        return torch.cat([inputs, summary], dim=-1), memory

    def forward(self, inputs: Tensor, memory: Tensor, action_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        features, memory = self.features(inputs, memory)
        return self.distribution.mode(self.actor(features), action_mask), memory

    def sample(
        self, inputs: Tensor, memory: Tensor, noise: Tensor, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        features, memory = self.features(inputs, memory)
        return *self.distribution.sample(self.actor(features), action_mask, noise), memory
