"""Runs our learners on the networks of a GSP-RL `networks` dict.

The learners hold no state here. Each network's `optimizer` takes the steps and the caller updates the targets, as
GSP-RL's users expect when they schedule a learning rate or write their own `learn`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from gsp_agents.compat.buffers import Transitions, global_generator
from gsp_agents.compat.recurrent import RDDPGActorNetwork
from gsp_agents.config import ActorConfig
from gsp_agents.learners.ddpg import ActorCritics, Ddpg
from gsp_agents.learners.dqn import Dqn
from gsp_agents.learners.learner import Learner
from gsp_agents.learners.rddpg import EncoderHead, Rddpg
from gsp_agents.optimizer import Descent, LrShare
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

# These stop the learner from updating the targets itself, and train every step of a sequence. It is not compiled,
# because the networks and optimizers are the user's.
_FIXED = {"tau": 0.0, "replace_target_counter": 2**62, "burn_in": 0, "compile": False, "cuda_graphs": False}


def with_targets(networks: Networks, keys: Sequence[str]) -> list[tuple[Any, Any]]:
    """(target, online network) pairs."""
    return [(networks["q_next" if key == "q_eval" else f"target_{key}"], networks[key]) for key in keys]


class NetworkOptimizers(Descent):
    """Updates `parameters` with the optimizers of the networks that hold them."""

    def __init__(self, parameters: Iterable[nn.Parameter], *networks: Any) -> None:
        nn.Module.__init__(self)
        self._trained, self._networks = list(parameters), networks

    def minimise(self, loss: Tensor, lr_share: LrShare = 1.0) -> None:
        for network in self._networks:
            network.zero_grad()
        if wanted := [parameter for parameter in self._trained if parameter.requires_grad]:
            loss.backward(inputs=wanted)
        for network in self._networks:
            network.optimizer.step()


class _EncoderActor(EncoderHead):
    def __init__(self, network: RDDPGActorNetwork) -> None:
        super().__init__()
        self.encoder, self.actor, self._encode = network.ee, network.actor, network.ee.encode

    def features(self, sequences: Tensor) -> Tensor:
        return self._encode(sequences)


class LearnerCache:
    """One learner per `networks` dict, rebuilt when a network is replaced, moved or copied, or a setting changes."""

    def __init__(self) -> None:
        self._cache: dict[int, tuple[list[object], Learner]] = {}

    def update(
        self, scheme: str, networks: Networks, steps: Transitions, gamma: float, actor_every: int
    ) -> dict[str, Tensor]:
        """Takes one update on a batch, counts it, and returns its metrics."""
        pairs = with_targets(networks, TRAINED[scheme])
        huber = "q_eval" in networks and _is_huber(networks["q_eval"].loss)
        cache_key: list[object] = [scheme, gamma, actor_every, huber, getattr(pairs[0][1], "min_max_action", None)]
        cache_key += [weight.data_ptr() for pair in pairs for network in pair for weight in network.parameters()]
        if self._cache.get(id(networks), [None])[0] != cache_key:
            settings = {"learning_scheme": scheme, "gamma": gamma, "update_actor_iter": actor_every, "huber": huber}
            config = ActorConfig().model_copy(update=settings | _FIXED)
            self._cache[id(networks)] = cache_key, _build(config, pairs)
        batch = _sequences(steps) if scheme == "RDDPG" else _transitions(steps, gamma, discrete="q_eval" in networks)
        metrics, _ = self._cache[id(networks)][1].update(batch, networks["learn_step_counter"] + 1)
        networks["learn_step_counter"] += 1
        return metrics


def _build(config: ActorConfig, pairs: list[tuple[Any, Any]]) -> Learner:
    (target, online), *critic_pairs = pairs
    device = next(online.parameters()).device
    if not config.continuous:
        dqn = Dqn(config, device, online, target)
        dqn.descent = NetworkOptimizers(online.parameters(), online)
        return dqn
    target_critics, critics = zip(*critic_pairs, strict=True)
    learner: Ddpg | Rddpg
    if config.learning_scheme == "RDDPG":
        if critics[0].ee is not online.ee:
            raise ValueError("the actor and the critic of RDDPG must share one encoder")
        heads = _EncoderActor(online), _EncoderActor(target)
        learner = Rddpg(config, device, heads, (critics[0].critic, target_critics[0].critic))
    else:
        networks = ActorCritics(online, target, critics, target_critics, online.min_max_action)
        learner = Ddpg(config, device, networks, global_generator())
    learner.actor_descent = NetworkOptimizers(learner.head.actor.parameters(), online)
    learner.critic_descent = NetworkOptimizers(
        (weight for critic in critics for weight in critic.parameters()), *critics
    )
    return learner


def _is_huber(loss: Any) -> bool:
    """Users may replace a Q network's `loss`, but only with one that our learner implements."""
    threshold = getattr(loss, "delta", getattr(loss, "beta", 1.0))
    if type(loss) not in (nn.MSELoss, nn.HuberLoss, nn.SmoothL1Loss) or loss.reduction != "mean" or threshold != 1:
        raise TypeError("a loss other than the default MSELoss, HuberLoss or SmoothL1Loss needs its own learn method")
    return type(loss) is not nn.MSELoss


def _transitions(steps: Transitions, gamma: float, *, discrete: bool) -> Batch:
    action = steps.action.astype(np.int64) if discrete else steps.action
    discount = np.where(steps.done, 0, gamma).astype(np.float32)
    return Batch(steps.state, action, steps.reward, steps.next_state, discount, None, np.arange(len(action)))


def _sequences(chunks: Transitions) -> Sequences:
    """Splits chunks wherever a state is not the previous step's next state, as when robots take turns to store."""
    begins = np.ones(chunks.done.shape, bool)
    begins[:, 1:] = (chunks.state[:, 1:] != chunks.next_state[:, :-1]).any(axis=2)
    starts = np.flatnonzero(begins)
    lengths = np.diff(starts, append=begins.size)
    mask = np.arange(lengths.max()) < lengths[:, None]
    # Padding repeats a sequence's first step, which the mask leaves out.
    indices = starts[:, None] + mask * np.arange(lengths.max())
    steps = Transitions(*(field.reshape(begins.size, *field.shape[2:])[indices] for field in chunks))
    observation = np.concatenate([steps.state[:, :1], steps.next_state], axis=1)
    return Sequences(observation, steps.action, steps.reward, steps.done, mask, mask[:, 0], None, starts)
