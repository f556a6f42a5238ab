"""DQN (Mnih et al., 2015) and Double DQN (van Hasselt et al., 2016)."""

import math

import torch
from torch import Tensor, nn

from gsp_agents.backprop import Backprop
from gsp_agents.config import LearnerConfig
from gsp_agents.descent import Descent, Following, Share
from gsp_agents.learners.learner import Head, Learner, Update, value_loss_and_slope
from gsp_agents.networks import Mlp, frozen_copy
from gsp_buffers import Batch


class Greedy(Head):
    def __init__(self, q: nn.Module) -> None:
        super().__init__()
        self.q = q

    def forward(self, inputs: Tensor, memory: Tensor, action_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return _masked(self.q(inputs), action_mask).argmax(dim=1), memory


class Dqn(Learner):
    head: Greedy

    def __init__(
        self,
        config: LearnerConfig,
        inputs: int,
        actions: int,
        device: torch.device,
        networks: tuple[nn.Module, nn.Module] | None = None,
    ) -> None:
        """`networks` are the caller's own MLP and its target, in place of new ones."""
        super().__init__(device)
        if config.cuda_graphs:
            self._capture_updates()
        self._config = config
        self.head = Greedy(networks[0] if networks else Mlp(inputs, config.widths, actions).to(device))
        self.target = networks[1] if networks else frozen_copy(self.head.q)
        self.descent = Descent(self.head.parameters(), config.lr, config)
        self._q, self._target = Backprop(self.head.q), Backprop(self.target)
        self._following = Following((self.target, self.head.q))

    @torch.inference_mode()
    def update(self, batch: Batch, number: int, lr_share: float = 1.0) -> Update:
        masks = () if batch.next_action_mask is None else (batch.next_action_mask.T,)
        return self._run(
            self._masked_step if masks else self._step,
            number % self._config.replace_target_counter == 0,
            lr_share,
            *masks,
            *(batch.observation.T, batch.action[None], batch.reward, batch.next_observation.T, batch.discount),
            batch.weight,
        )

    def _masked_step(self, moves_targets: bool, lr_share: Share, next_mask: Tensor, *batch: Tensor) -> Update:
        return self._step(moves_targets, lr_share, *batch, next_mask=next_mask)

    def _step(
        self,
        moves_targets: bool,
        lr_share: Share,
        inputs: Tensor,
        action: Tensor,
        reward: Tensor,
        following: Tensor,
        discount: Tensor,
        weight: Tensor | None = None,
        *,
        next_mask: Tensor | None = None,
    ) -> Update:
        config, descent = self._config, self.descent
        next_values = self._target.forward(following)[-1]
        if config.learning_scheme == "DDQN":
            online_values = _masked(self._q.forward(following)[-1], next_mask)
            best = next_values.gather(0, online_values.argmax(dim=0, keepdim=True))
        else:
            best = _masked(next_values, next_mask).amax(dim=0, keepdim=True)
        target = torch.addcmul(reward, discount, best)
        trace = self._q.forward(inputs)
        value = trace[-1].gather(0, action)
        loss, slope = value_loss_and_slope(value, target, weight, huber=config.huber)
        self._q.write_gradients(trace, trace[-1].zero_().scatter_(0, action, slope), descent.gradients)
        descent.step(lr_share)
        if moves_targets:
            self._following.move(1.0)
        return Update({"value_loss": loss, "value": target.mean()}, target.sub_(value)[0])


def _masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else torch.where(mask, values, -math.inf)
