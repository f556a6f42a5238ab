"""The kinds of predictor, and the two ways to train one. Predictions and labels are within -1 and 1 here.

A predictor's input is a window of a robot's received messages. It is flat, [robots, steps * heard], oldest step first,
with zeros before the episode's start.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from gsp_agents.compiled import Results
from gsp_agents.config import ATTENTION_HEADS, ActorConfig
from gsp_agents.environment import Array
from gsp_agents.learners.ddpg import ActorCritics, Ddpg
from gsp_agents.learners.learner import compiled_for
from gsp_agents.networks import BoundedMlp, Mlp, RecurrentEncoder
from gsp_agents.optimizer import Descent
from gsp_agents.parts import Parts, require_shape
from gsp_agents.sizes import PROBE_ROBOTS, Sizes
from gsp_buffers import LabelledSequenceBuffer, ReplayBuffer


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


class LabelledPredictions(NamedTuple):
    """Predictions whose true values have arrived, one row a robot."""

    streams: Array
    window: Array
    prediction: Array
    label: Array
    next_window: Array
    terminated: Array
    truncated: Array


class RegressionTrainer(nn.Module):
    def __init__(
        self, config: ActorConfig, predictor: nn.Module, sizes: Sizes, device: torch.device, seed: int
    ) -> None:
        super().__init__()
        self._config, self._heard = config, sizes.heard
        self.predictor = predictor.to(device)
        self.descent = Descent(predictor.parameters(), config.gsp_lr or config.lr, config)
        self._compiled = compiled_for(self._step, config, device)
        self.buffer = LabelledSequenceBuffer(
            config.mem_size, sizes.heard, sizes.predicted, length=sizes.steps, streams=sizes.streams, seed=seed
        )

    def record(self, rows: LabelledPredictions) -> None:
        ended = rows.terminated | rows.truncated
        self.buffer.add(rows.window[:, -self._heard :], rows.label, ended, streams=rows.streams)

    def update(self, lr_share: float) -> Tensor:
        batch = self.buffer.sample(self._config.gsp_batch_size)
        return self._compiled(np.array(lr_share, np.float32), batch.inputs, batch.labels)["loss"]

    def _step(self, lr_share: Tensor, window: Tensor, label: Tensor) -> Results:
        loss = mse_loss(self.predictor(window.flatten(1)), label)
        self.descent.minimise(loss, lr_share)
        return {"loss": loss}


class DdpgTrainer(nn.Module):
    """As published: a prediction is a DDPG agent's action, and its reward is minus the squared error."""

    _MIN_REWARD = -2.0

    def __init__(
        self, config: ActorConfig, predictor: nn.Module, sizes: Sizes, device: torch.device, seed: int, rng: Generator
    ) -> None:
        super().__init__()
        self._config, self._rng = config, rng
        shape = sizes.window, sizes.predicted
        overrides = {
            "learning_scheme": "DDPG",
            "hidden_sizes": config.gsp_hidden_sizes,
            "lr": config.gsp_lr or config.lr,
        }
        agent_config = config.model_copy(update=overrides)
        self.agent = Ddpg(agent_config, device, ActorCritics.build(agent_config, *shape, predictor), rng)
        self.buffer = ReplayBuffer(config.mem_size, *shape, gamma=config.gamma, streams=sizes.streams, seed=seed)

    def record(self, rows: LabelledPredictions) -> None:
        # The reward of any action can be computed, so noise is added only here and the policy never sees it.
        noise = self._config.noise * self._rng.standard_normal(rows.prediction.shape, np.float32)
        action = np.clip(rows.prediction + noise, -1, 1)
        error = (action - rows.label) * self._config.gsp_min_max_action
        reward = np.maximum(-(error**2).mean(axis=1), self._MIN_REWARD)
        ends = rows.terminated, rows.truncated
        self.buffer.add(rows.window, action, reward, rows.next_window, *ends, streams=rows.streams)

    def update(self, lr_share: float) -> Tensor:
        batch = self.buffer.sample(self._config.gsp_batch_size)
        return self.agent.update(batch, 1, lr_share).metrics["value_loss"]
