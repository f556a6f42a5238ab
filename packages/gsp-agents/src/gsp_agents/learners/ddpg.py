"""DDPG (Lillicrap et al., 2016), and TD3 (Fujimoto et al., 2018): twin critics, target noise and a delayed actor."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from gsp_agents.backprop import Backprop
from gsp_agents.config import LearnerConfig
from gsp_agents.environment import Array
from gsp_agents.learners.learner import Head, Learner, Update, value_loss_and_grad
from gsp_agents.networks import BoundedMlp, Critic, TargetUpdater, frozen_copy
from gsp_agents.optimizer import Descent, LrShare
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
    """The critics must be MLPs."""

    actor: nn.Module
    target_actor: nn.Module
    critics: Sequence[nn.Module]
    target_critics: Sequence[nn.Module]
    bound: float
    """The largest action that these networks give and take."""

    @classmethod
    def build(cls, config: LearnerConfig, inputs: int, actions: int, actor: nn.Module | None = None) -> Self:
        td3 = config.learning_scheme == "TD3"
        actor = actor or BoundedMlp(inputs, config.widths, actions, small_output=not td3)
        critics = [Critic(inputs, actions, config.widths, small_output=not td3) for _ in range(2 if td3 else 1)]
        return cls(actor, frozen_copy(actor), critics, [frozen_copy(critic) for critic in critics], 1.0)


class Ddpg(Learner):
    head: DeterministicHead

    def __init__(self, config: LearnerConfig, device: torch.device, networks: ActorCritics, rng: Generator) -> None:
        super().__init__(device)
        if config.cuda_graphs:
            self._enable_cuda_graphs()
        self._config, self._rng = config, rng
        self._td3 = td3 = config.learning_scheme == "TD3"
        actor, target_actor, critics, target_critics, self._bound = networks
        self.head = DeterministicHead(actor.to(device))
        self.critics = nn.ModuleList(critics).to(device)
        self.target_actor = target_actor.to(device)  # Makes cuDNN pack the copy of a predictor's LSTM.
        self.target_critics = nn.ModuleList(target_critics).to(device)
        self.actor_descent = Descent(actor.parameters(), config.alpha if td3 else config.lr, config)
        self.critic_descent = Descent(self.critics.parameters(), config.beta if td3 else config.lr, config)
        self._critics = [Backprop(critic) for critic in critics]
        self._target_critics = [Backprop(critic) for critic in target_critics]
        # Any actor that is not a plain MLP goes through autograd.
        self._actor, self._target_actor = (
            Backprop(each) if isinstance(each, BoundedMlp) else None for each in (actor, self.target_actor)
        )
        self._target_updater = TargetUpdater((self.target_actor, actor), (self.target_critics, self.critics))

    def update(self, batch: Batch, number: int, lr_share: float = 1.0) -> Update:
        return self._run(
            self._step,
            not self._td3 or number % self._config.update_actor_iter == 0,
            lr_share,
            *(batch.observation.T, batch.action.T, batch.reward, batch.next_observation.T, batch.discount),
            self.target_noise(batch.action.shape).T,
            batch.weight,
        )

    def target_noise(self, shape: tuple[int, ...]) -> Array:
        """TD3's target policy smoothing noise, as a fraction of the action bound."""
        if not self._td3:
            return np.empty(0, np.float32)
        noise = self._rng.standard_normal(shape, np.float32) * TARGET_NOISE
        return noise.clip(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)

    @torch.no_grad()
    def target_action(self, next_obs: Tensor, noise: Tensor) -> Tensor:
        """Tensors are [features, batch]."""
        fast = self._target_actor
        action: Tensor = fast.forward(next_obs)[-1].tanh_() if fast else self.target_actor(next_obs.T).T
        return action.add_(noise, alpha=self._bound).clamp_(-self._bound, self._bound) if self._td3 else action

    def _step(
        self,
        update_targets: bool,
        lr_share: LrShare,
        inputs: Tensor,
        action: Tensor,
        reward: Tensor,
        next_obs: Tensor,
        discount: Tensor,
        noise: Tensor,
        weight: Tensor | None = None,
    ) -> Update:
        # Tensors are [features, batch]. First the TD target, then the critics, then the actor and the targets.
        next_inputs = torch.cat([next_obs, self.target_action(next_obs, noise)])
        next_value = reduce(torch.minimum, (critic.forward(next_inputs)[-1] for critic in self._target_critics))
        target, critic_inputs = torch.addcmul(reward, discount, next_value), torch.cat([inputs, action])
        values, losses, gradients = [], [], self.critic_descent.gradients
        for index, critic in enumerate(self._critics):
            activations = critic.forward(critic_inputs)
            loss, grad = value_loss_and_grad(activations[-1], target, weight, huber=self._config.huber)
            critic.write_gradients(activations, grad, gradients[index * len(gradients) // len(self._critics) :])
            values.append(activations[-1])
            losses.append(loss)
        self.critic_descent.step(lr_share)
        metrics = {"value_loss": reduce(torch.add, losses), "value": target.mean()}
        if update_targets:
            metrics["actor_loss"] = self._update_actor(inputs, lr_share)
            self._target_updater.update(self._config.tau)
        return Update(metrics, target.sub_(values[0])[0])

    def _update_actor(self, inputs: Tensor, lr_share: LrShare) -> Tensor:
        """The deterministic policy gradient: maximise the first critic's value of the actor's actions."""
        if self._actor is None:
            action = self.head.actor(inputs.T).T
        else:
            actor_activations = self._actor.forward(inputs)
            action = actor_activations[-1].tanh()
        activations = self._critics[0].forward(torch.cat([inputs, action.detach()]))
        value_grad = torch.full_like(activations[-1], -1 / inputs.shape[1])
        action_grad = self._critics[0].input_gradient(activations, value_grad, first=len(inputs))
        if self._actor is None:
            self.actor_descent.minimise((action * action_grad).sum(), lr_share)
        else:
            self._actor.write_gradients(
                actor_activations, action_grad * (1 - action * action), self.actor_descent.gradients
            )
            self.actor_descent.step(lr_share)
        return -activations[-1].mean()
