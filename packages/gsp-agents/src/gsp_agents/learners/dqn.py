"""DQN (Mnih et al., 2015) and Double DQN (van Hasselt et al., 2016)."""

import math

import torch
from torch import Tensor, nn

from gsp_agents.backprop import Backprop
from gsp_agents.config import LearnerConfig
from gsp_agents.learners.learner import Head, Learner, Update, value_loss_and_grad
from gsp_agents.networks import TargetUpdater
from gsp_agents.optimizer import Descent, LrShare
from gsp_buffers import Batch


class GreedyHead(Head):
    def __init__(self, q: nn.Module) -> None:
        super().__init__()
        self.q = q

    def forward(self, inputs: Tensor, memory: Tensor, action_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return _masked(self.q(inputs), action_mask).argmax(dim=1), memory


class Dqn(Learner):
    head: GreedyHead

    def __init__(self, config: LearnerConfig, device: torch.device, q: nn.Module, target: nn.Module) -> None:
        """Both networks must be MLPs that are on the device already."""
        super().__init__(device)
        if config.cuda_graphs:
            self._enable_cuda_graphs()
        self._config = config
        self.head, self.target = GreedyHead(q), target
        self.descent = Descent(self.head.parameters(), config.lr, config)
        self._q, self._target = Backprop(q), Backprop(target)
        self._target_updater = TargetUpdater((target, q))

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

    def _masked_step(self, update_targets: bool, lr_share: LrShare, next_mask: Tensor, *batch: Tensor) -> Update:
        return self._step(update_targets, lr_share, *batch, next_mask=next_mask)

    def _step(
        self,
        update_targets: bool,
        lr_share: LrShare,
        inputs: Tensor,
        action: Tensor,
        reward: Tensor,
        next_obs: Tensor,
        discount: Tensor,
        weight: Tensor | None = None,
        *,
        next_mask: Tensor | None = None,
    ) -> Update:
        config, descent = self._config, self.descent
        next_values = self._target.forward(next_obs)[-1]
        if config.learning_scheme == "DDQN":
            online_values = _masked(self._q.forward(next_obs)[-1], next_mask)
            best = next_values.gather(0, online_values.argmax(dim=0, keepdim=True))
        else:
            best = _masked(next_values, next_mask).amax(dim=0, keepdim=True)
        target = torch.addcmul(reward, discount, best)
        activations = self._q.forward(inputs)
        value = activations[-1].gather(0, action)
        loss, grad = value_loss_and_grad(value, target, weight, huber=config.huber)
        self._q.write_gradients(activations, activations[-1].zero_().scatter_(0, action, grad), descent.gradients)
        descent.step(lr_share)
        if update_targets:
            self._target_updater.update(1.0)
        return Update({"value_loss": loss, "value": target.mean()}, target.sub_(value)[0])


def _masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else torch.where(mask, values, -math.inf)
