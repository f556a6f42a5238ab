"""DDPG (Lillicrap et al., 2016), and TD3 (Fujimoto et al., 2018): twin critics, target noise and a delayed actor."""

from functools import reduce
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from gsp_agents.config import LearnerConfig
from gsp_agents.descent import Descent, Following
from gsp_agents.learners.learner import Head, Learner, Update, value_loss
from gsp_agents.networks import BoundedMlp, Critic, frozen_copy
from gsp_buffers import Batch

TARGET_NOISE = 0.2
TARGET_NOISE_CLIP = 0.5


class Deterministic(Head):
    def __init__(self, actor: nn.Module) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(inputs), memory


class Ddpg(Learner):
    head: Deterministic

    def __init__(
        self,
        config: LearnerConfig,
        inputs: int,
        actions: int,
        device: torch.device,
        rng: np.random.Generator,
        actor: nn.Module | None = None,
    ) -> None:
        """`actor` replaces the usual MLP."""
        super().__init__(device)
        self._config, self._rng = config, rng
        self._td3 = td3 = config.learning_scheme == "TD3"
        actor = actor or BoundedMlp(inputs, config.widths, actions, small_output=not td3)
        critics = [Critic(inputs, actions, config.widths, small_output=not td3) for _ in range(2 if td3 else 1)]
        self.head = Deterministic(actor.to(device))
        self.critics = nn.ModuleList(critics).to(device)
        self.target_actor = frozen_copy(actor).to(device)  # Makes cuDNN pack the copy of a predictor's LSTM.
        self.target_critics = frozen_copy(self.critics)
        self.actor_descent = Descent(actor.parameters(), config.alpha if td3 else config.lr, config)
        self.critic_descent = Descent(self.critics.parameters(), config.beta if td3 else config.lr, config)
        self._following = Following((self.target_actor, actor), (self.target_critics, self.critics))

    def update(self, batch: Batch, number: int, lr_share: float = 1.0) -> Update:
        config, critics = self._config, cast(list[Critic], list(self.critics))
        inputs, action, reward, following, discount = self._tensors(
            batch.observation, batch.action, batch.reward, batch.next_observation, batch.discount
        )
        target = torch.addcmul(reward, discount, self._next_value(following))
        values = [critic.value(inputs, action) for critic in critics]
        loss = reduce(torch.add, (value_loss(value, target, batch.weight, huber=config.huber) for value in values))
        self.critic_descent.minimise(loss, lr_share)
        figures = {"value_loss": loss.detach(), "value": target.mean()}

        if not self._td3 or number % config.update_actor_iter == 0:
            actor_loss = -critics[0].value(inputs, self.head.actor(inputs)).mean()
            self.actor_descent.minimise(actor_loss, lr_share)
            self._following.move(config.tau)
            figures["actor_loss"] = actor_loss.detach()
        return Update(figures, target - values[0].detach())

    @torch.no_grad()
    def target_action(self, following: Tensor) -> Tensor:
        action: Tensor = self.target_actor(following)
        if not self._td3:
            return action
        noise = self._rng.standard_normal(tuple(action.shape), np.float32) * TARGET_NOISE
        return action.add_(*self._tensors(noise.clip(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP))).clamp_(-1, 1)

    @torch.no_grad()
    def _next_value(self, following: Tensor) -> Tensor:
        action = self.target_action(following)
        return reduce(torch.minimum, (cast(Critic, critic).value(following, action) for critic in self.target_critics))
