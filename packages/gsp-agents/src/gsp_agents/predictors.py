"""The kinds of predictor. Each maps a window of a robot's received messages to numbers within -1 and 1.

A window is flat, [robots, steps * heard], oldest step first, with zeros before the episode's start.
"""

import torch
from torch import Tensor, nn

from gsp_agents.config import ATTENTION_HEADS, ActorConfig
from gsp_agents.networks import BoundedMlp, Mlp, RecurrentEncoder
from gsp_agents.parts import Parts, require_shape
from gsp_agents.sizes import PROBE_ROBOTS, Sizes


class RecurrentPredictor(nn.Module):
    def __init__(self, config: ActorConfig, sizes: Sizes) -> None:
        super().__init__()
        self._heard = sizes.heard
        self.encoder = RecurrentEncoder(sizes.heard, config)
        self.output = BoundedMlp(config.meta_param_size, config.gsp_hidden_sizes, sizes.predicted, small_output=True)

    def forward(self, window: Tensor) -> Tensor:
        return self.output.forward(self.encoder(window.unflatten(1, (-1, self._heard)))[:, -1])


class AttentionPredictor(nn.Module):
    """One post-norm transformer layer over the window's steps."""

    def __init__(self, config: ActorConfig, sizes: Sizes) -> None:
        super().__init__()
        width, steps = config.attention_embedding_size, sizes.steps
        self._heard = sizes.heard
        self.embedding = Mlp(sizes.heard, [width], width)
        # Small, or the positions would drown out messages that are themselves well under 1.
        self.positions = nn.Parameter(0.02 * torch.randn(steps, width))
        self.layer = nn.TransformerEncoderLayer(width, ATTENTION_HEADS, 4 * width, dropout=0.0, batch_first=True)
        self.output = BoundedMlp(steps * width, [], sizes.predicted, small_output=True)

    def forward(self, window: Tensor) -> Tensor:
        steps = self.embedding(window.unflatten(1, (-1, self._heard))) + self.positions
        return self.output.forward(self.layer(steps).flatten(1))


class CustomPredictor(nn.Module):
    def __init__(self, module: nn.Module, sizes: Sizes) -> None:
        super().__init__()
        if not isinstance(module, nn.Module) or not list(module.parameters()):
            raise ValueError(f"Your predictor should give a torch module with weights, not {type(module).__name__}.")
        module.eval()  # A robot acts without dropout, and without batch statistics that would mix robots.
        output = module(torch.zeros(PROBE_ROBOTS, sizes.steps, sizes.heard))
        require_shape("predictor", output, PROBE_ROBOTS, sizes.predicted, meaning=f"[robots, {sizes.predicted}]")
        self.module, self._heard = module, sizes.heard

    def forward(self, window: Tensor) -> Tensor:
        return torch.tanh(self.module(window.unflatten(1, (-1, self._heard))))


def build_predictor(config: ActorConfig, sizes: Sizes, parts: Parts) -> nn.Module:
    if parts.predictor:
        return CustomPredictor(parts.predictor(sizes.steps, sizes.heard, sizes.predicted), sizes)
    if config.recurrent:
        return RecurrentPredictor(config, sizes)
    if config.attention:
        return AttentionPredictor(config, sizes)
    return BoundedMlp(sizes.heard, config.gsp_hidden_sizes, sizes.predicted, small_output=True)
