"""PPO (Schulman et al., 2017) for a team.

IPPO's critic sees one robot (de Witt et al., 2020), and MAPPO's the whole team (Yu et al., 2022).
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from gsp_agents.compiled import Results
from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array, Spec
from gsp_agents.joint_state import joint_state_size
from gsp_agents.learners.distributions import Gaussian, distribution_for
from gsp_agents.learners.learner import CompiledLearner, Update, value_loss
from gsp_agents.learners.normalisation import InputScale, ReturnScale
from gsp_agents.learners.stochastic_head import StochasticHead
from gsp_agents.networks import Mlp, RecurrentEncoder, TeamEncoder, by_kind
from gsp_agents.optimizer import Descent
from gsp_buffers import Rollout

INITIAL_LOG_STD = -0.5


class GaussianMlp(Mlp):
    """The deviations are weights of their own, and do not depend on the inputs."""

    def __init__(self, inputs: int, widths: tuple[int, ...], outputs: int, *, small_output: bool) -> None:
        super().__init__(inputs, widths, outputs // 2, small_output=small_output)
        self.log_std = nn.Parameter(torch.full([outputs // 2], INITIAL_LOG_STD))

    def forward(self, inputs: Tensor, *more: Tensor) -> Tensor:
        mean = super().forward(inputs, *more)
        return torch.cat([mean, self.log_std.expand_as(mean)], dim=-1)


class JointCritic(nn.Module):
    def __init__(self, inputs: int, state_size: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        second, *rest = widths[1:] or widths
        self.encoder, self.output = TeamEncoder(inputs, state_size, widths[0], second), Mlp(second, rest, 1)

    def forward(self, inputs: Tensor, present: Tensor, state: Tensor) -> Tensor:
        return self.output.forward(self.encoder(inputs, present, state))


class Ppo(CompiledLearner):
    """With an LSTM, the critic reads its summary too, and both losses train it."""

    head: StochasticHead

    def __init__(
        self,
        config: ActorConfig,
        inputs: int,
        spec: Spec,
        device: torch.device,
        rng: Generator,
        end_to_end: nn.Module | None = None,
    ) -> None:
        super().__init__(config, device)
        self._config, self._rng, self._distribution = config, rng, distribution_for(spec)
        encoder = RecurrentEncoder(inputs, config) if config.use_lstm else None
        features, kinds = inputs + config.use_lstm * config.meta_param_size, len(spec.kinds)
        network = GaussianMlp if isinstance(self._distribution, Gaussian) else Mlp
        actor = by_kind(kinds, network, features, config.widths, self._distribution.size, small_output=True)
        scale = InputScale(inputs, kinds) if config.normalize_observations else None
        self.head = StochasticHead(actor, self._distribution, encoder, scale)
        if config.scheme.is_centralised:
            self.critic: nn.Module = JointCritic(features, joint_state_size(spec), config.widths)
        else:
            self.critic = by_kind(kinds, Mlp, features, config.widths, 1)
        self.return_scale, self.from_stored = ReturnScale(), end_to_end or nn.Identity()
        self.to(device)
        self.descent = Descent(self.parameters(), config.lr, config)

    def update(self, batch: Rollout, number: int, lr_share: float = 1.0) -> Update:
        config, valid = self._config, batch.valid
        if not valid.any():
            return Update({})
        values = self.values(batch)
        advantages = batch.advantages(values, config.gamma, config.gae_lambda)
        returns = advantages + values[:-1]
        self.return_scale.add(returns[valid])
        mean, deviation = self.return_scale.mean_and_deviation
        advantages = (advantages - advantages[valid].mean()) / (advantages[valid].std() + 1e-8)

        steps = [batch.observation, batch.present, valid, batch.action, batch.action_mask, batch.log_prob, advantages]
        columns = [None if each is None else _rows(each, 3) for each in (*steps, (returns - mean) / deviation)]
        memory, state, updates = _rows(batch.memory, 3), _rows(batch.state, 2), []
        for rows, inside in self._minibatches(valid):
            minibatch = [None if column is None else column.take(rows, axis=0) for column in columns]
            minibatch[2] &= inside
            first_memory, states = memory.take(rows[0], axis=0), state.take(rows[:, 0] // valid.shape[2], axis=0)
            updates.append(self._run(lr_share, first_memory, states, *minibatch).metrics)
        if self.head.input_scale is not None:  # Only now, as the rollout's probabilities came from the old scale.
            self.head.input_scale.add(self._inputs(batch.observation[batch.present]))
        metrics = {name: torch.stack([update[name] for update in updates]).mean() for name in updates[0]}
        return Update(metrics | {"value": torch.tensor(float(returns[valid].mean()))})

    @torch.no_grad()
    def values(self, batch: Rollout) -> Array:
        """[steps + 1, worlds, robots], in the rewards' units."""
        inputs, arrays = self._inputs(batch.observation), (batch.memory, batch.present, batch.state)
        memory, present, state = (torch.as_tensor(array, device=self._device) for array in arrays)
        features = self.head.features(inputs.flatten(0, 2), memory.flatten(0, 2))[0].unflatten(0, present.shape)
        values = self._value(features.transpose(1, 2), present.transpose(1, 2), state).transpose(1, 2)
        mean, deviation = self.return_scale.mean_and_deviation
        unscaled: Array = values.cpu().numpy() * deviation + mean
        return unscaled

    @torch.no_grad()
    def _inputs(self, stored: Array) -> Tensor:
        inputs: Tensor = self.from_stored(torch.as_tensor(stored, device=self._device))
        return inputs

    def _value(self, features: Tensor, present: Tensor, state: Tensor) -> Tensor:
        value: Tensor = (
            self.critic(features, present, state) if self._config.scheme.is_centralised else self.critic(features)
        )
        return value[..., 0]

    def _minibatches(self, valid: Array) -> Iterator[tuple[Array, Array]]:
        """Indices of robots' steps as [steps, robots, batch], and which of them lie inside the rollout.

        They span one step unless there is an LSTM, and one robot unless the critic is centralised.
        """
        config, (steps, worlds, robots) = self._config, valid.shape
        length = min(config.sequence_length, config.rollout_length) if config.use_lstm else 1
        together = robots if config.scheme.is_centralised else 1
        per_step = worlds * robots
        padded = np.pad(valid, [(0, -steps % length), (0, 0), (0, 0)])
        chunk, group = np.nonzero(padded.reshape(-1, length, per_step // together, together).any(axis=(1, 3)))
        firsts = chunk * length * per_step + group * together
        offsets = (np.arange(length)[:, None] * per_step + np.arange(together))[..., None]
        # Minibatches are all of one size, so an epoch's last one is filled up from its first.
        size = max(min(config.batch_size, config.rollout_length * per_step) // (length * together), 1)
        for _ in range(config.ppo_epochs):
            for starts in np.resize(self._rng.permutation(firsts), (-(-len(firsts) // size), size)):
                rows = starts + offsets
                yield rows % valid.size, rows < valid.size

    def _step(
        self,
        lr_share: Tensor,
        memory: Tensor,
        state: Tensor,
        inputs: Tensor,
        present: Tensor,
        valid: Tensor,
        action: Tensor,
        mask: Tensor | None,
        old_log_prob: Tensor,
        advantage: Tensor,
        returns: Tensor,
    ) -> Results:
        """Tensors are [steps, robots, batch, ...], but `memory` is the first step's, and `state` has no robots."""
        config, weight = self._config, valid.float()
        weight, inputs = weight / weight.mean(), self.from_stored(inputs)
        features = self._unrolled(inputs, memory, valid) if config.use_lstm else self.head.features(inputs, memory)[0]
        log_prob, entropy = self._distribution.log_prob_and_entropy(self.head.actor(features), mask, action)
        log_ratio = torch.where(valid, log_prob - old_log_prob, 0)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
        actor_loss = -(torch.minimum(ratio * advantage, clipped * advantage) * weight).mean()
        critic_loss = value_loss(self._value(features, present, state), returns, weight, huber=config.huber)
        entropy = (entropy * weight).mean()
        self.descent.minimise(actor_loss + config.value_coef * critic_loss - config.entropy_coef * entropy, lr_share)
        approx_kl = ((ratio - 1 - log_ratio) * weight).mean()
        return {"actor_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy, "approx_kl": approx_kl}

    def _unrolled(self, inputs: Tensor, memory: Tensor, valid: Tensor) -> Tensor:
        """The features of each step. As in acting, the memory is cleared between episodes."""
        steps: list[Tensor] = []
        memory = memory.flatten(0, 1)
        for step, goes_on in zip(inputs.flatten(1, 2), valid.flatten(1, 2), strict=True):
            features, memory = self.head.features(step, memory)
            steps.append(features)
            memory = memory * goes_on[:, None]
        return torch.stack(steps).view(*valid.shape, -1)


def _rows(array: Array, axes: int) -> Array:
    """With its first `axes` as one."""
    return array.reshape(np.prod(array.shape[:axes]), *array.shape[axes:])
