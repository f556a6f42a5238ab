"""Lets a learner's loss train the predictor too."""

import torch
from torch import Tensor, nn

from gsp_agents.config import GspConfig


class EndToEnd(nn.Module):
    """From stored inputs, which end in the predictor's window, to the learner's, which end in a new prediction."""

    def __init__(self, config: GspConfig, predictor: nn.Module, window: int) -> None:
        super().__init__()
        self.predictor, self._window, self._scale = predictor, window, config.prediction_factor

    def forward(self, stored: Tensor) -> Tensor:
        prediction = self.predictor(stored[..., -self._window :].reshape(-1, self._window)) * self._scale
        return torch.cat([stored[..., : -self._window], prediction.view(*stored.shape[:-1], -1)], dim=-1)
