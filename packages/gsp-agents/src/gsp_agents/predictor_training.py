"""The two ways to train a predictor. Labels and predictions are normalised to [-1, 1] here."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array
from gsp_agents.learners.ddpg import Ddpg
from gsp_agents.optimizer import Descent
from gsp_agents.sizes import Sizes
from gsp_buffers import LabelledSequenceBuffer, ReplayBuffer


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
        self._config, self._heard, self._device = config, sizes.heard, device
        self.predictor = predictor.to(device)
        self.descent = Descent(predictor.parameters(), config.gsp_lr or config.lr, config)
        self.buffer = LabelledSequenceBuffer(
            config.mem_size, sizes.heard, sizes.predicted, length=sizes.steps, streams=sizes.streams, seed=seed
        )

    def record(self, rows: LabelledPredictions) -> None:
        ended = rows.terminated | rows.truncated
        self.buffer.add(rows.window[:, -self._heard :], rows.label, ended, streams=rows.streams)

    def update(self, lr_share: float) -> Tensor:
        batch = self.buffer.sample(self._config.gsp_batch_size)
        window, label = (torch.as_tensor(array, device=self._device) for array in (batch.inputs, batch.labels))
        loss = mse_loss(self.predictor(window.flatten(1)), label)
        self.descent.minimise(loss, lr_share)
        return loss.detach()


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
        self.agent = Ddpg(config.model_copy(update=overrides), *shape, device, rng, predictor)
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
