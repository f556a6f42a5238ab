"""DQN (Mnih et al., 2015) and Double DQN (van Hasselt et al., 2016)."""

import torch
from torch import Tensor, nn

from gsp_agents.compiled import Results
from gsp_agents.config import LearnerConfig
from gsp_agents.learners.learner import CompiledLearner, Head, Update, chosen, masked, transition, value_loss
from gsp_agents.networks import TargetUpdater
from gsp_agents.optimizer import Descent
from gsp_buffers import Batch


class GreedyHead(Head):
    def __init__(self, q: nn.Module) -> None:
        super().__init__()
        self.q = q

    def forward(self, inputs: Tensor, memory: Tensor, action_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return masked(self.q(inputs), action_mask).argmax(dim=1), memory


class Dqn(CompiledLearner):
    head: GreedyHead

    def __init__(
        self,
        config: LearnerConfig,
        device: torch.device,
        q: nn.Module,
        target: nn.Module,
        end_to_end: nn.Module | None = None,
    ) -> None:
        """Both networks must be on the device already."""
        super().__init__(config, device)
        self._config = config
        self.head, self.target = GreedyHead(q), target
        self.from_stored = (end_to_end or nn.Identity()).to(device)
        self.descent = Descent([*self.head.parameters(), *self.from_stored.parameters()], config.lr, config)
        self._target_updater = TargetUpdater((target, q))

    def update(self, batch: Batch, number: int, lr_share: float = 1.0) -> Update:
        update = self._run(lr_share, *transition(batch), batch.next_action_mask)
        if number % self._config.replace_target_counter == 0:
            self._target_updater.update(1.0)
        return update

    def _step(
        self,
        lr_share: Tensor,
        inputs: Tensor,
        action: Tensor,
        reward: Tensor,
        next_obs: Tensor,
        discount: Tensor,
        weight: Tensor | None,
        next_mask: Tensor | None,
    ) -> Results:
        with torch.no_grad():
            next_obs = self.from_stored(next_obs)
            next_values = self.target(next_obs)
            ranking = self.head.q(next_obs) if self._config.learning_scheme == "DDQN" else next_values
            target = reward + discount * chosen(next_values, masked(ranking, next_mask).argmax(dim=1))
        value = chosen(self.head.q(self.from_stored(inputs)), action)
        loss = value_loss(value, target, weight, huber=self._config.huber)
        self.descent.minimise(loss, lr_share)
        return {"value_loss": loss, "value": target.mean(), "errors": target - value}
