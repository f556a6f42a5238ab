"""SAC with a learned temperature (Haarnoja et al., 2018), and its discrete form (Christodoulou, 2019)."""

import math
from functools import reduce

import torch
from numpy.random import Generator
from torch import Tensor, nn

from gsp_agents.compiled import Results
from gsp_agents.config import LearnerConfig
from gsp_agents.environment import Spec
from gsp_agents.learners.distributions import Categorical, SquashedGaussian
from gsp_agents.learners.learner import CompiledLearner, Update, chosen, transition, value_loss
from gsp_agents.learners.stochastic_head import StochasticHead
from gsp_agents.networks import Mlp, TargetUpdater, by_kind, frozen_copy
from gsp_agents.optimizer import Descent
from gsp_buffers import Batch

# The default target for discrete actions, as a share of the entropy of a uniform choice among the allowed ones.
DISCRETE_ENTROPY_SHARE = 0.3


class Sac(CompiledLearner):
    head: StochasticHead

    def __init__(self, config: LearnerConfig, inputs: int, spec: Spec, device: torch.device, rng: Generator) -> None:
        super().__init__(config, device)
        self._config, self._spec, self._rng = config, spec, rng
        kinds, actions = len(spec.kinds), len(spec.action_low)
        self._distribution = Categorical(spec.action_count) if spec.action_count else SquashedGaussian(actions)
        actor = by_kind(kinds, Mlp, inputs, config.widths, self._distribution.size, small_output=True)
        self.head = StochasticHead(actor, self._distribution)
        self.critics = nn.ModuleList(
            by_kind(kinds, Mlp, inputs + actions, config.widths, spec.action_count or 1) for _ in range(2)
        )
        self.target_critics = frozen_copy(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor([math.log(config.initial_temperature)]))
        self.to(device)
        self.actor_descent = Descent(actor.parameters(), config.lr, config)
        self.critic_descent = Descent(self.critics.parameters(), config.lr, config)
        self.temperature_descent = Descent(
            [self.log_temperature], config.lr, config.model_copy(update={"weight_decay": 0})
        )
        self._target_updater = TargetUpdater((self.target_critics, self.critics))

    def update(self, batch: Batch, number: int, lr_share: float = 1.0) -> Update:
        rows = len(batch.reward)
        noises = [None if self._spec.action_count else self._distribution.noise(self._rng, rows) for _ in range(2)]
        return self._run(lr_share, *transition(batch), batch.action_mask, batch.next_action_mask, *noises)

    def _step(
        self,
        lr_share: Tensor,
        inputs: Tensor,
        action: Tensor,
        reward: Tensor,
        next_obs: Tensor,
        discount: Tensor,
        weight: Tensor | None,
        mask: Tensor | None,
        next_mask: Tensor | None,
        noise: Tensor | None,
        next_noise: Tensor | None,
    ) -> Results:
        with torch.no_grad():
            temperature = self.log_temperature.exp()
            next_value, next_entropy = self._value_and_entropy(self.target_critics, next_obs, next_mask, next_noise)
            target = reward + discount * (next_value + temperature * next_entropy)
        is_discrete = self._spec.action_count
        values = [
            chosen(critic(inputs), action) if is_discrete else critic(inputs, action)[:, 0] for critic in self.critics
        ]
        loss = reduce(torch.add, (value_loss(value, target, weight, huber=self._config.huber) for value in values))
        self.critic_descent.minimise(loss, lr_share)

        value, entropy = self._value_and_entropy(self.critics, inputs, mask, noise)
        actor_loss = -(value + temperature * entropy).mean()
        self.actor_descent.minimise(actor_loss, lr_share)
        excess = (entropy.detach() - self._target_entropy(mask)).mean()
        self.temperature_descent.minimise(self.log_temperature[0] * excess, lr_share)
        self._target_updater.update(self._config.tau)
        metrics = {"value_loss": loss, "value": target.mean(), "actor_loss": actor_loss, "entropy": entropy.mean()}
        return metrics | {"temperature": temperature[0], "errors": target - values[0]}

    def _value_and_entropy(
        self, critics: nn.ModuleList, inputs: Tensor, mask: Tensor | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Of the policy, by the lesser critic: exact for discrete actions, and from one draw for continuous ones."""
        outputs, distribution = self.head.actor(inputs), self._distribution
        if isinstance(distribution, Categorical):
            log_probs = distribution.log_probs(outputs, mask)
            probs, values = log_probs.exp(), torch.minimum(*(critic(inputs) for critic in critics))
            return (probs * values).sum(dim=1), -(probs * log_probs).sum(dim=1)
        assert noise is not None
        action, log_prob = distribution.sample(outputs, None, noise)
        return torch.minimum(*(critic(inputs, action)[:, 0] for critic in critics)), -log_prob

    def _target_entropy(self, mask: Tensor | None) -> Tensor | float:
        if self._config.target_entropy is not None:
            return self._config.target_entropy
        if not (count := self._spec.action_count):
            return -len(self._spec.action_low)
        return DISCRETE_ENTROPY_SHARE * (math.log(count) if mask is None else mask.float().sum(dim=1).log())
