"""DDPG with an LSTM's memory (Heess et al., 2015), trained on sequences after a burn-in (Kapturowski et al., 2019)."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from gsp_agents.compiled import Results
from gsp_agents.config import ActorConfig
from gsp_agents.learners.learner import CompiledLearner, Head, Update, value_loss
from gsp_agents.networks import BoundedMlp, RecurrentEncoder, TargetUpdater, by_kind
from gsp_agents.optimizer import Descent
from gsp_buffers import Sequences


class EncoderHead(Head):
    """An actor on top of an encoder, whose features the critic shares."""

    encoder: nn.Module
    actor: nn.Module

    def features(self, sequences: Tensor) -> Tensor:
        """[batch, steps, inputs] to [batch, steps, features]."""
        raise NotImplementedError


class LstmHead(EncoderHead):
    """The features are the inputs, concatenated with the LSTM's summary of the episode so far."""

    encoder: RecurrentEncoder

    def __init__(self, config: ActorConfig, inputs: int, actions: int, kinds: int = 0) -> None:
        super().__init__()
        self.encoder = RecurrentEncoder(inputs, config)
        self.actor = by_kind(
            kinds, BoundedMlp, inputs + config.meta_param_size, config.widths, actions, small_output=True
        )
        self.memory_size = self.encoder.memory_size

    def forward(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        summary, memory = self.encoder.step(inputs, memory)
        return self.actor(torch.cat([inputs, summary], dim=-1)), memory

    def features(self, sequences: Tensor) -> Tensor:
        return torch.cat([sequences, self.encoder(sequences)], dim=-1)


class Rddpg(CompiledLearner):
    """Only the critic's loss trains the shared encoder. The actor's could raise Q by distorting the features."""

    head: EncoderHead

    def __init__(
        self, config: ActorConfig, device: torch.device, heads: Sequence[EncoderHead], critics: Sequence[nn.Module]
    ) -> None:
        """`heads` and `critics` are each the online network and its target."""
        super().__init__(config, device)
        self._config = config
        head, target_head = heads
        self.target_head = target_head.to(device)  # Moved after copying, so that cuDNN packs both LSTMs.
        self.head = head.to(device)
        self.critic, self.target_critic = (critic.to(device) for critic in critics)
        self.actor_descent = Descent(head.actor.parameters(), config.lr, config)
        self.critic_descent = Descent(chain(self.critic.parameters(), head.encoder.parameters()), config.lr, config)
        self._target_updater = TargetUpdater((self.target_head, head), (self.target_critic, self.critic))

    def update(self, batch: Sequences, number: int, lr_share: float = 1.0) -> Update:
        arrays = batch.observation, batch.action, batch.reward, batch.terminated, batch.mask, batch.starts_episode
        return self._run(lr_share, *arrays, batch.weight)

    def _step(
        self,
        lr_share: Tensor,
        inputs: Tensor,
        action: Tensor,
        reward: Tensor,
        terminated: Tensor,
        mask: Tensor,
        from_start: Tensor,
        importance: Tensor | None,
    ) -> Results:
        config = self._config
        with torch.no_grad():
            next_features = self.target_head.features(inputs)[:, 1:]
            next_value = self.target_critic(next_features, self.target_head.actor(next_features))[..., 0]
            target = n_step_targets(reward, config.gamma * ~terminated, next_value, mask, config.n_step)
            after_burn_in = torch.arange(float(mask.shape[1]), device=mask.device) >= config.burn_in
            trained = (mask & (after_burn_in | from_start[:, None])).float()
            # With this weight, a mean over all steps is the mean over the trained ones.
            step_weight = trained * (trained.numel() / trained.sum().clamp(min=1))

        features = self.head.features(inputs[:, :-1])
        value = self.critic(features, action)[..., 0]
        weight = step_weight if importance is None else step_weight * importance[:, None]
        loss = value_loss(value, target, weight, huber=config.huber)
        self.critic_descent.minimise(loss, lr_share)

        features = features.detach()
        actor_loss = -(self.critic(features, self.head.actor(features))[..., 0] * step_weight).mean()
        self.actor_descent.minimise(actor_loss, lr_share)
        self._target_updater.update(config.tau)

        errors = ((target - value).abs() * trained).sum(dim=1) / trained.sum(dim=1).clamp(min=1)
        return {"value_loss": loss, "value": (target * step_weight).mean(), "actor_loss": actor_loss, "errors": errors}


def n_step_targets(reward: Tensor, discount: Tensor, next_value: Tensor, mask: Tensor, n: int) -> Tensor:
    """All [batch, steps]. A return bootstraps early where its sequence's padding begins."""
    target = reward + discount * next_value
    for _ in range(min(n, mask.shape[1]) - 1):
        later = torch.where(mask[:, 1:], target[:, 1:], next_value[:, :-1])
        target = reward + discount * torch.cat([later, next_value[:, -1:]], dim=1)
    return target
