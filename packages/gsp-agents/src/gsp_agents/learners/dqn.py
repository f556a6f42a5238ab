"""DQN (Mnih et al., 2015) and Double DQN (van Hasselt et al., 2016)."""

import torch
from torch import Tensor, nn

from gsp_agents.backprop import Backprop
from gsp_agents.config import LearnerConfig
from gsp_agents.descent import Descent, Following
from gsp_agents.learners.learner import Head, Learner, Update, value_loss_and_slope
from gsp_agents.networks import Mlp, frozen_copy
from gsp_buffers import Batch


class Greedy(Head):
    def __init__(self, q: nn.Module) -> None:
        super().__init__()
        self.q = q

    def forward(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.q(inputs).argmax(dim=1), memory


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
        self._config = config
        self.head = Greedy(networks[0] if networks else Mlp(inputs, config.widths, actions).to(device))
        self.target = networks[1] if networks else frozen_copy(self.head.q)
        self.descent = Descent(self.head.parameters(), config.lr, config)
        self._q, self._target = Backprop(self.head.q), Backprop(self.target)
        self._following = Following((self.target, self.head.q))

    @torch.inference_mode()
    def update(self, batch: Batch, number: int, lr_share: float = 1.0) -> Update:
        config = self._config
        inputs, action, reward, following, discount = self._tensors(
            batch.observation, batch.action[:, None], batch.reward, batch.next_observation, batch.discount
        )
        next_values = self._target.forward(following)[-1]
        if config.learning_scheme == "DDQN":
            best = next_values.gather(1, self._q.forward(following)[-1].argmax(dim=1, keepdim=True)).squeeze(1)
        else:
            best = next_values.amax(dim=1)
        target = torch.addcmul(reward, discount, best)
        trace = self._q.forward(inputs)
        error = trace[-1].gather(1, action).squeeze(1).sub_(target)
        loss, slope = value_loss_and_slope(error, batch.weight, huber=config.huber)
        by_output = torch.zeros_like(trace[-1]).scatter_(1, action, slope.unsqueeze(1))
        self.descent.apply_gradients(self._q.weight_gradients(trace, by_output), lr_share)
        if number % config.replace_target_counter == 0:
            self._following.move(1.0)
        return Update({"value_loss": loss, "value": target.mean()}, error.neg_())
