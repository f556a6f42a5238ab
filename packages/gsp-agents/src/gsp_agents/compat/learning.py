"""Our learners at work on the networks of a GSP-RL `networks` dict.

They keep nothing of their own here. Each network's `optimizer` takes the steps and the caller moves the targets, as
GSP-RL's users expect when they schedule a rate or write their own `learn`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gsp_agents.compat.buffers import Steps
from gsp_agents.compat.mlps import DQN, CriticLayers
from gsp_agents.compat.randomness import global_generator
from gsp_agents.compat.recurrent import RDDPGActorNetwork
from gsp_agents.config import ActorConfig
from gsp_agents.descent import Descent, Share
from gsp_agents.learners.ddpg import ActorCritics, Ddpg
from gsp_agents.learners.dqn import Dqn
from gsp_agents.learners.learner import Learner
from gsp_agents.learners.rddpg import Encoding, Rddpg, RecurrentNetworks
from gsp_buffers import Batch, Sequences

Networks = dict[str, Any]

TRAINED = {
    "DQN": ("q_eval",),
    "DDQN": ("q_eval",),
    "DDPG": ("actor", "critic"),
    "RDDPG": ("actor", "critic"),
    "TD3": ("actor", "critic_1", "critic_2"),
    "attention": ("attention",),
    "": (),
}
"""The keys of the networks that each scheme trains."""

# The targets never move, and every step of a sequence is trained.
_FIXED = {"tau": 0.0, "replace_target_counter": 2**62, "burn_in": 0}
_MLP_TENSORS = 6


def with_targets(networks: Networks, keys: Sequence[str]) -> list[tuple[Any, Any]]:
    """Pairs of a target and the network that it follows."""
    return [(networks["q_next" if key == "q_eval" else f"target_{key}"], networks[key]) for key in keys]


class OwnOptimizers(Descent):
    """Steps `parameters` with the optimizers of the networks that hold them."""

    def __init__(self, parameters: Iterable[nn.Parameter], *holders: Any) -> None:
        nn.Module.__init__(self)
        self._trained, self._holders = list(parameters), holders
        self.gradients = [torch.zeros_like(parameter) for parameter in self._trained]

    def minimise(self, loss: Tensor, lr_share: Share = 1.0) -> None:
        self._clear()
        if wanted := [parameter for parameter in self._trained if parameter.requires_grad]:
            loss.backward(inputs=wanted)
        self._step()

    # Moments made in inference mode could not be changed outside it.
    @torch.inference_mode(False)
    def step(self, lr_share: Share) -> None:
        self._clear()
        for parameter, gradient in zip(self._trained, self.gradients, strict=True):
            parameter.grad = gradient.clone() if parameter.requires_grad else None
        self._step()

    def _clear(self) -> None:
        for holder in self._holders:
            holder.zero_grad()

    def _step(self) -> None:
        for holder in self._holders:
            holder.optimizer.step()


class _Encoded(Encoding):
    def __init__(self, network: RDDPGActorNetwork) -> None:
        super().__init__()
        self.encoder, self.actor, self._encode = network.ee, network.actor, network.ee.encode

    def features(self, sequences: Tensor) -> Tensor:
        return self._encode(sequences)


class Learners:
    """A learner for each dict. It is built again if a network is replaced, moved or copied, or a setting changes."""

    def __init__(self) -> None:
        self._built: dict[int, tuple[list[object], Learner]] = {}

    def update(
        self, scheme: str, networks: Networks, steps: Steps, gamma: float, actor_every: int
    ) -> dict[str, Tensor]:
        """Learn from a sample, count the update, and give its figures."""
        pairs = with_targets(networks, TRAINED[scheme])
        huber = "q_eval" in networks and _is_huber(networks["q_eval"].loss)
        made_for: list[object] = [scheme, gamma, actor_every, huber, getattr(pairs[0][1], "min_max_action", None)]
        made_for += [weight.data_ptr() for pair in pairs for network in pair for weight in network.parameters()]
        if self._built.get(id(networks), [None])[0] != made_for:
            settings = {"learning_scheme": scheme, "gamma": gamma, "update_actor_iter": actor_every, "huber": huber}
            config = ActorConfig().model_copy(update=settings | _FIXED)
            self._built[id(networks)] = made_for, _build(config, pairs)
        batch = _sequences(steps) if scheme == "RDDPG" else _transitions(steps, gamma, discrete="q_eval" in networks)
        figures, _ = self._built[id(networks)][1].update(batch, networks["learn_step_counter"] + 1)
        networks["learn_step_counter"] += 1
        return figures


def _build(config: ActorConfig, pairs: list[tuple[Any, Any]]) -> Learner:
    (target, acting), *critic_pairs = pairs
    device = next(acting.parameters()).device
    # The sizes, 0 here, only shape new networks.
    if not config.continuous:
        _require_plain(DQN, acting, target)
        dqn = Dqn(config, 0, 0, device, (acting, target))
        dqn.descent = OwnOptimizers(acting.parameters(), acting)
        return dqn
    target_critics, critics = zip(*critic_pairs, strict=True)
    learner: Ddpg | Rddpg
    if config.learning_scheme == "RDDPG":
        recurrent = RecurrentNetworks(_Encoded(acting), _Encoded(target), critics[0].critic, target_critics[0].critic)
        if critics[0].ee is not acting.ee:
            raise ValueError("the actor and the critic of RDDPG must share one encoder")
        learner = Rddpg(config, 0, 0, device, recurrent)
    else:
        _require_plain(CriticLayers, *critics, *target_critics)
        networks = ActorCritics(acting, target, critics, target_critics, acting.min_max_action)
        learner = Ddpg(config, 0, 0, device, global_generator(), networks=networks)
    learner.actor_descent = OwnOptimizers(learner.head.actor.parameters(), acting)
    learner.critic_descent = OwnOptimizers((weight for critic in critics for weight in critic.parameters()), *critics)
    return learner


def _require_plain(kind: type[nn.Module], *networks: nn.Module) -> None:
    """These are differentiated by hand, which would go wrong unseen on any other function."""
    for network in networks:
        if type(network).forward is not kind.forward or len(list(network.parameters())) != _MLP_TENSORS:
            raise TypeError(
                f"{type(network).__name__} has layers or a forward pass of its own, so it needs its own learn method"
            )


def _is_huber(loss: Any) -> bool:
    """A Q network's `loss` may be replaced, by one of those that our learner differentiates."""
    threshold = getattr(loss, "delta", getattr(loss, "beta", 1.0))
    if type(loss) not in (nn.MSELoss, nn.HuberLoss, nn.SmoothL1Loss) or loss.reduction != "mean" or threshold != 1:
        raise TypeError("a loss other than the default MSELoss, HuberLoss or SmoothL1Loss needs its own learn method")
    return type(loss) is not nn.MSELoss


def _transitions(steps: Steps, gamma: float, *, discrete: bool) -> Batch:
    action = steps.action.astype(np.int64) if discrete else steps.action
    discount = np.where(steps.done, 0, gamma).astype(np.float32)
    return Batch(steps.state, action, steps.reward, steps.next_state, discount, None, np.arange(len(action)))


def _sequences(chunks: Steps) -> Sequences:
    """Chunks, split wherever a step does not start from where the one before it ended, as when robots take turns."""
    begins = np.ones(chunks.done.shape, bool)
    begins[:, 1:] = (chunks.state[:, 1:] != chunks.next_state[:, :-1]).any(axis=2)
    starts = np.flatnonzero(begins)
    lengths = np.diff(starts, append=begins.size)
    real = np.arange(lengths.max()) < lengths[:, None]
    # Padding repeats a sequence's first step, which the mask leaves out.
    places = starts[:, None] + real * np.arange(lengths.max())
    steps = Steps(*(field.reshape(begins.size, *field.shape[2:])[places] for field in chunks))
    observation = np.concatenate([steps.state[:, :1], steps.next_state], axis=1)
    return Sequences(observation, steps.action, steps.reward, steps.done, real, real[:, 0], None, starts)
