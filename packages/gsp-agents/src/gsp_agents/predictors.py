"""The three kinds of predictor. Each maps a window of what a robot heard to one number within -1 and 1.

A window is flat, [robots, steps * heard], oldest step first, with zeros before the episode's start.
"""

import torch
from torch import Tensor, nn

from gsp_agents.config import ATTENTION_HEADS, ActorConfig
from gsp_agents.networks import BoundedMlp, Mlp, RecurrentEncoder


class RecurrentPredictor(nn.Module):
    def __init__(self, config: ActorConfig, heard: int) -> None:
        super().__init__()
        self._heard = heard
        self.encoder = RecurrentEncoder(heard, config)
        self.output = BoundedMlp(config.meta_param_size, config.gsp_hidden_sizes, 1, small_output=True)

    def forward(self, window: Tensor) -> Tensor:
        return self.output.forward(self.encoder(window.unflatten(1, (-1, self._heard)))[:, -1])


class AttentionPredictor(nn.Module):
    """One post-norm transformer layer over the window's steps."""

    def __init__(self, config: ActorConfig, heard: int) -> None:
        super().__init__()
        width, steps = config.attention_embedding_size, config.gsp_sequence_length
        self._heard = heard
        self.embedding = Mlp(heard, [width], width)
        # Small, or the positions would drown out messages that are themselves well under 1.
        self.positions = nn.Parameter(0.02 * torch.randn(steps, width))
        self.layer = nn.TransformerEncoderLayer(width, ATTENTION_HEADS, 4 * width, dropout=0.0, batch_first=True)
        self.output = BoundedMlp(steps * width, [], 1, small_output=True)

    def forward(self, window: Tensor) -> Tensor:
        steps = self.embedding(window.unflatten(1, (-1, self._heard))) + self.positions
        return self.output.forward(self.layer(steps).flatten(1))


def build_predictor(config: ActorConfig, heard: int) -> nn.Module:
    if config.recurrent:
        return RecurrentPredictor(config, heard)
    if config.attention:
        return AttentionPredictor(config, heard)
    return BoundedMlp(heard, config.gsp_hidden_sizes, 1, small_output=True)
