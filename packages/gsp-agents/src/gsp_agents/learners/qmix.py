"""QMIX (Rashid et al., 2018), with double Q-learning and a mixer that takes any number of robots."""

import torch
from torch import Tensor, nn
from torch.nn.functional import elu

from gsp_agents.compiled import Results
from gsp_agents.config import LearnerConfig
from gsp_agents.environment import Spec
from gsp_agents.joint_state import joint_state_size
from gsp_agents.learners.dqn import GreedyHead
from gsp_agents.learners.learner import CompiledLearner, Update, chosen, masked, value_loss
from gsp_agents.networks import Mlp, TargetUpdater, TeamEncoder, by_kind, frozen_copy, team_mean
from gsp_agents.optimizer import Descent
from gsp_agents.stores.teams import TeamBatch


class Mixer(nn.Module):
    """The team's value rises with each robot's, because the weights that the hypernetworks give are positive."""

    def __init__(self, inputs: int, state_size: int, width: int) -> None:
        super().__init__()
        self.encoder = TeamEncoder(inputs, state_size, width, width)
        self.first_weights, self.first_bias = nn.Linear(width, width), nn.Linear(width, width)
        self.second_weights, self.second_bias = nn.Linear(width, width), Mlp(width, [width], 1)

    def forward(self, values: Tensor, inputs: Tensor, present: Tensor, state: Tensor) -> Tensor:
        """`values`, `inputs` and `present` are [robots, batch, ...], and `state` is [batch, state_size]."""
        robots = self.encoder(inputs, present, state)
        team = team_mean(robots, present)
        hidden = elu(team_mean(values[..., None] * self.first_weights(robots).abs(), present) + self.first_bias(team))
        mixed: Tensor = (hidden * self.second_weights(team).abs()).sum(dim=-1) + self.second_bias(team)[:, 0]
        return mixed


class Qmix(CompiledLearner):
    head: GreedyHead

    def __init__(self, config: LearnerConfig, inputs: int, spec: Spec, device: torch.device) -> None:
        super().__init__(config, device)
        self._config = config
        self.head = GreedyHead(by_kind(len(spec.kinds), Mlp, inputs, config.widths, spec.action_count))
        self.mixer = Mixer(inputs, joint_state_size(spec), config.mixer_size)
        self.target, self.target_mixer = frozen_copy(self.head.q), frozen_copy(self.mixer)
        self.to(device)
        self.descent = Descent([*self.head.parameters(), *self.mixer.parameters()], config.lr, config)
        self._target_updater = TargetUpdater((self.target, self.head.q), (self.target_mixer, self.mixer))

    def update(self, batch: TeamBatch, number: int, lr_share: float = 1.0) -> Update:
        arrays = [batch.observation, batch.present, batch.action, batch.next_observation, batch.next_present]
        by_robot = [None if each is None else each.swapaxes(0, 1) for each in (*arrays, batch.next_action_mask)]
        update = self._run(
            lr_share, *by_robot, batch.state, batch.next_state, batch.reward, batch.discount, batch.weight
        )
        if number % self._config.replace_target_counter == 0:
            self._target_updater.update(1.0)
        return update

    def _step(
        self,
        lr_share: Tensor,
        inputs: Tensor,
        present: Tensor,
        action: Tensor,
        next_obs: Tensor,
        next_present: Tensor,
        next_mask: Tensor | None,
        state: Tensor,
        next_state: Tensor,
        reward: Tensor,
        discount: Tensor,
        weight: Tensor | None,
    ) -> Results:
        with torch.no_grad():
            next_values = chosen(self.target(next_obs), masked(self.head.q(next_obs), next_mask).argmax(dim=-1))
            target = reward + discount * self.target_mixer(next_values, next_obs, next_present, next_state)
        value = self.mixer(chosen(self.head.q(inputs), action), inputs, present, state)
        loss = value_loss(value, target, weight, huber=self._config.huber)
        self.descent.minimise(loss, lr_share)
        return {"value_loss": loss, "value": target.mean(), "errors": target - value}
