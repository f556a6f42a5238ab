"""DDPG (Lillicrap et al., 2016), and TD3 (Fujimoto et al., 2018): twin critics, target noise and a delayed actor."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gsp_agents.backprop import Backprop
from gsp_agents.config import LearnerConfig
from gsp_agents.descent import Descent, Following, Share
from gsp_agents.environment import Array
from gsp_agents.learners.learner import Head, Learner, Update, value_loss_and_slope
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


class ActorCritics(NamedTuple):
    """A caller's own networks. The critics are MLPs."""

    actor: nn.Module
    target_actor: nn.Module
    critics: Sequence[nn.Module]
    target_critics: Sequence[nn.Module]
    bound: float
    """Of the actions that these networks give and take."""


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
        *,
        networks: ActorCritics | None = None,
    ) -> None:
        """`actor` replaces the usual MLP, and `networks` all that would be built."""
        super().__init__(device)
        if config.cuda_graphs and actor is None:
            self._capture_updates()
        self._config, self._rng = config, rng
        self._td3 = td3 = config.learning_scheme == "TD3"
        if networks is None:
            actor = actor or BoundedMlp(inputs, config.widths, actions, small_output=not td3)
            new = [Critic(inputs, actions, config.widths, small_output=not td3) for _ in range(2 if td3 else 1)]
            networks = ActorCritics(actor, frozen_copy(actor), new, [frozen_copy(critic) for critic in new], 1.0)
        actor, target_actor, critics, target_critics, self._bound = networks
        self.head = Deterministic(actor.to(device))
        self.critics = nn.ModuleList(critics).to(device)
        self.target_actor = target_actor.to(device)  # Makes cuDNN pack the copy of a predictor's LSTM.
        self.target_critics = nn.ModuleList(target_critics).to(device)
        self.actor_descent = Descent(actor.parameters(), config.alpha if td3 else config.lr, config)
        self.critic_descent = Descent(self.critics.parameters(), config.beta if td3 else config.lr, config)
        self._critics = [Backprop(critic) for critic in critics]
        self._target_critics = [Backprop(critic) for critic in target_critics]
        # Autograd takes an actor of any other kind.
        self._actor, self._target_actor = (
            Backprop(each) if isinstance(each, BoundedMlp) else None for each in (actor, self.target_actor)
        )
        self._following = Following((self.target_actor, actor), (self.target_critics, self.critics))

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
        """For TD3's target actions, as shares of their bound."""
        if not self._td3:
            return np.empty(0, np.float32)
        noise = self._rng.standard_normal(shape, np.float32) * TARGET_NOISE
        return noise.clip(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)

    @torch.no_grad()
    def target_action(self, following: Tensor, noise: Tensor) -> Tensor:
        """All are [features, batch]."""
        fast = self._target_actor
        action: Tensor = fast.forward(following)[-1].tanh_() if fast else self.target_actor(following.T).T
        return action.add_(noise, alpha=self._bound).clamp_(-self._bound, self._bound) if self._td3 else action

    def _step(
        self,
        moves_targets: bool,
        lr_share: Share,
        inputs: Tensor,
        action: Tensor,
        reward: Tensor,
        following: Tensor,
        discount: Tensor,
        noise: Tensor,
        weight: Tensor | None = None,
    ) -> Update:
        ahead = torch.cat([following, self.target_action(following, noise)])
        next_value = reduce(torch.minimum, (critic.forward(ahead)[-1] for critic in self._target_critics))
        target, taken = torch.addcmul(reward, discount, next_value), torch.cat([inputs, action])
        values, losses, gradients = [], [], self.critic_descent.gradients
        for index, critic in enumerate(self._critics):
            trace = critic.forward(taken)
            loss, slope = value_loss_and_slope(trace[-1], target, weight, huber=self._config.huber)
            critic.write_gradients(trace, slope, gradients[index * len(gradients) // len(self._critics) :])
            values.append(trace[-1])
            losses.append(loss)
        self.critic_descent.step(lr_share)
        figures = {"value_loss": reduce(torch.add, losses), "value": target.mean()}
        if moves_targets:
            figures["actor_loss"] = self._improve_actor(inputs, lr_share)
            self._following.move(self._config.tau)
        return Update(figures, target.sub_(values[0])[0])

    def _improve_actor(self, inputs: Tensor, lr_share: Share) -> Tensor:
        """Climb the first critic's value of the actor's own actions."""
        if self._actor is None:
            action = self.head.actor(inputs.T).T
        else:
            own_trace = self._actor.forward(inputs)
            action = own_trace[-1].tanh()
        trace = self._critics[0].forward(torch.cat([inputs, action.detach()]))
        by_value = torch.full_like(trace[-1], -1 / inputs.shape[1])
        by_action = self._critics[0].input_gradient(trace, by_value, first=len(inputs))
        if self._actor is None:
            self.actor_descent.minimise((action * by_action).sum(), lr_share)
        else:
            self._actor.write_gradients(own_trace, by_action * (1 - action * action), self.actor_descent.gradients)
            self.actor_descent.step(lr_share)
        return -trace[-1].mean()
