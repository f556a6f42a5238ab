"""DDPG (Lillicrap et al., 2016), and TD3 (Fujimoto et al., 2018): twin critics, target noise and a delayed actor."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gsp_agents.backprop import Backprop
from gsp_agents.config import LearnerConfig
from gsp_agents.descent import Descent, Following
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
        config = self._config
        inputs, action, reward, following, discount = self._tensors(
            batch.observation, batch.action, batch.reward, batch.next_observation, batch.discount
        )
        target = torch.addcmul(reward, discount, self._next_value(following))
        taken = torch.cat([inputs, action], dim=1)
        errors, losses, gradients = [], [], []
        for critic in self._critics:
            trace = critic.forward(taken)
            errors.append(trace[-1].squeeze(1) - target)
            loss, slope = value_loss_and_slope(errors[-1], batch.weight, huber=config.huber)
            losses.append(loss)
            gradients += critic.weight_gradients(trace, slope.unsqueeze(1))
        self.critic_descent.apply_gradients(gradients, lr_share)
        figures = {"value_loss": reduce(torch.add, losses), "value": target.mean()}

        if not self._td3 or number % config.update_actor_iter == 0:
            figures["actor_loss"] = self._improve_actor(inputs, lr_share)
            self._following.move(config.tau)
        return Update(figures, errors[0].neg_())

    def _improve_actor(self, inputs: Tensor, lr_share: float) -> Tensor:
        """Climb the first critic's value of the actor's own actions."""
        if self._actor is None:
            action = self.head.actor(inputs)
        else:
            own_trace = self._actor.forward(inputs)
            action = own_trace[-1].tanh()
        trace = self._critics[0].forward(torch.cat([inputs, action.detach()], dim=1))
        by_value = torch.full_like(trace[-1], -1 / len(inputs))
        by_action = self._critics[0].input_gradient(trace, by_value)[:, inputs.shape[1] :]
        if self._actor is None:
            self.actor_descent.minimise((action * by_action).sum(), lr_share)
        else:
            gradients = self._actor.weight_gradients(own_trace, by_action * (1 - action * action))
            self.actor_descent.apply_gradients(gradients, lr_share)
        return -trace[-1].mean()

    @torch.no_grad()
    def target_action(self, following: Tensor) -> Tensor:
        fast = self._target_actor
        action: Tensor = fast.forward(following)[-1].tanh_() if fast else self.target_actor(following)
        if not self._td3:
            return action
        noise = self._rng.standard_normal(tuple(action.shape), np.float32) * TARGET_NOISE
        (shares,) = self._tensors(noise.clip(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP))
        return action.add_(shares, alpha=self._bound).clamp_(-self._bound, self._bound)

    def _next_value(self, following: Tensor) -> Tensor:
        inputs = torch.cat([following, self.target_action(following)], dim=1)
        return reduce(torch.minimum, (critic.forward(inputs)[-1] for critic in self._target_critics)).squeeze(1)
