"""DDPG (Lillicrap et al., 2016), and TD3 (Fujimoto et al., 2018): twin critics, target noise and a delayed actor."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from gsp_agents.compiled import Results
from gsp_agents.config import LearnerConfig
from gsp_agents.learners.learner import CompiledLearner, Head, Update, transition, value_loss
from gsp_agents.networks import BoundedMlp, Mlp, TargetUpdater, by_kind, frozen_copy
from gsp_agents.optimizer import Descent
from gsp_buffers import Batch

TARGET_NOISE = 0.2
TARGET_NOISE_CLIP = 0.5


class DeterministicHead(Head):
    def __init__(self, actor: nn.Module) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(inputs), memory


class ActorCritics(NamedTuple):
    actor: nn.Module
    target_actor: nn.Module
    critics: Sequence[nn.Module]
    """Each takes inputs and actions, and gives [batch, 1]."""
    target_critics: Sequence[nn.Module]
    bound: float
    """The largest action that these networks give and take."""

    @classmethod
    def build(
        cls, config: LearnerConfig, inputs: int, actions: int, actor: nn.Module | None = None, *, kinds: int = 0
    ) -> Self:
        td3 = config.learning_scheme == "TD3"
        actor = actor or by_kind(kinds, BoundedMlp, inputs, config.widths, actions, small_output=not td3)
        critics = [
            by_kind(kinds, Mlp, inputs + actions, config.widths, 1, small_output=not td3) for _ in range(1 + td3)
        ]
        return cls(actor, frozen_copy(actor), critics, [frozen_copy(critic) for critic in critics], 1.0)


class Ddpg(CompiledLearner):
    head: DeterministicHead

    def __init__(self, config: LearnerConfig, device: torch.device, networks: ActorCritics, rng: Generator) -> None:
        super().__init__(config, device)
        self._config, self._rng = config, rng
        self._td3 = td3 = config.learning_scheme == "TD3"
        actor, target_actor, critics, target_critics, self._bound = networks
        self.head = DeterministicHead(actor.to(device))
        self.critics = nn.ModuleList(critics).to(device)
        self.target_actor = target_actor.to(device)  # Makes cuDNN pack the copy of a predictor's LSTM.
        self.target_critics = nn.ModuleList(target_critics).to(device)
        self.actor_descent = Descent(actor.parameters(), config.alpha if td3 else config.lr, config)
        self.critic_descent = Descent(self.critics.parameters(), config.beta if td3 else config.lr, config)
        self._target_updater = TargetUpdater((self.target_actor, actor), (self.target_critics, self.critics))

    def update(self, batch: Batch, number: int, lr_share: float = 1.0) -> Update:
        noise = self._rng.standard_normal(batch.action.shape, np.float32) if self._td3 else None
        updates_actor = not self._td3 or number % self._config.update_actor_iter == 0
        return self._run(lr_share, *transition(batch), noise, updates_actor)

    def target_action(self, next_obs: Tensor, noise: Tensor | None) -> Tensor:
        """`noise` is standard normal, for TD3's target policy smoothing."""
        action: Tensor = self.target_actor(next_obs)
        if noise is None:
            return action
        smoothing = (noise * TARGET_NOISE).clamp(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)
        return (action + smoothing * self._bound).clamp(-self._bound, self._bound)

    def _step(
        self,
        lr_share: Tensor,
        inputs: Tensor,
        action: Tensor,
        reward: Tensor,
        next_obs: Tensor,
        discount: Tensor,
        weight: Tensor | None,
        noise: Tensor | None,
        updates_actor: bool,
    ) -> Results:
        with torch.no_grad():
            next_action = self.target_action(next_obs, noise)
            next_values = (critic(next_obs, next_action)[:, 0] for critic in self.target_critics)
            target = reward + discount * reduce(torch.minimum, next_values)
        values = [critic(inputs, action)[:, 0] for critic in self.critics]
        loss = reduce(torch.add, (value_loss(value, target, weight, huber=self._config.huber) for value in values))
        self.critic_descent.minimise(loss, lr_share)
        results = {"value_loss": loss, "value": target.mean(), "errors": target - values[0]}
        if updates_actor:
            results["actor_loss"] = -self.critics[0](inputs, self.head.actor(inputs)).mean()
            self.actor_descent.minimise(results["actor_loss"], lr_share)
            self._target_updater.update(self._config.tau)
        return results
