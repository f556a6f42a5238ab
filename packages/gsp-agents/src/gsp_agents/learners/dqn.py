"""DQN (Mnih et al., 2015) and Double DQN (van Hasselt et al., 2016)."""

import torch
from torch import Tensor

from gsp_agents.config import LearnerConfig
from gsp_agents.descent import Descent, Following
from gsp_agents.learners.learner import Head, Learner, Update, value_loss
from gsp_agents.networks import Mlp, frozen_copy
from gsp_buffers import Batch


class Greedy(Head):
    def __init__(self, q: Mlp) -> None:
        super().__init__()
        self.q = q

    def forward(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.q(inputs).argmax(dim=1), memory


class Dqn(Learner):
    head: Greedy

    def __init__(self, config: LearnerConfig, inputs: int, actions: int, device: torch.device) -> None:
        super().__init__(device)
        self._config = config
        self.head = Greedy(Mlp(inputs, config.widths, actions).to(device))
        self.target = frozen_copy(self.head.q)
        self.descent = Descent(self.head.parameters(), config.lr, config)
        self._following = Following((self.target, self.head.q))

    def update(self, batch: Batch, number: int, lr_share: float = 1.0) -> Update:
        config, q = self._config, self.head.q
        inputs, action, reward, following, discount = self._tensors(
            batch.observation, batch.action, batch.reward, batch.next_observation, batch.discount
        )
        with torch.no_grad():
            next_values = self.target(following)
            if config.learning_scheme == "DDQN":
                best = next_values.gather(1, q(following).argmax(dim=1, keepdim=True)).squeeze(1)
            else:
                best = next_values.amax(dim=1)
            target = torch.addcmul(reward, discount, best)
        value = q(inputs).gather(1, action[:, None]).squeeze(1)
        loss = value_loss(value, target, batch.weight, huber=config.huber)
        self.descent.minimise(loss, lr_share)
        if number % config.replace_target_counter == 0:
            self._following.move(1.0)
        return Update({"value_loss": loss.detach(), "value": target.mean()}, target - value.detach())
