"""GSP-RL's `Hyperparameters`, and its `NetworkAids`: methods that build, run and train a `networks` dict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gsp_agents.compat.attention import AttentionEncoder
from gsp_agents.compat.buffers import Transitions
from gsp_agents.compat.learning import TRAINED, LearnerCache, NetworkOptimizers, Networks, with_targets
from gsp_agents.compat.mlps import DDQN, DQN, DDPGActorNetwork, DDPGCriticNetwork, TD3ActorNetwork, TD3CriticNetwork
from gsp_agents.compat.recurrent import EnvironmentEncoder, RDDPGActorNetwork, RDDPGCriticNetwork
from gsp_agents.config import actor_config
from gsp_agents.environment import Array
from gsp_agents.learners.learner import value_loss
from gsp_agents.networks import TargetUpdater

_KEYS = (
    *("GAMMA", "TAU", "ALPHA", "BETA", "LR", "EPSILON", "EPS_MIN", "EPS_DEC", "NOISE", "WARMUP", "UPDATE_ACTOR_ITER"),
    *("BATCH_SIZE", "MEM_SIZE", "REPLACE_TARGET_COUNTER", "GSP_LEARNING_FREQUENCY", "GSP_BATCH_SIZE"),
)

Arguments = Mapping[str, Any]


class Hyperparameters:
    """Numbers may be strings, because PyYAML reads `3e-05` as one. Keys other than GSP-RL's 16 are ignored."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        given = {key: value for key, value in config.items() if str(key).upper() in _KEYS}
        if missing := [key for key in _KEYS if key not in map(str.upper, given)]:
            raise KeyError(f"the config lacks {', '.join(missing)}")
        checked = actor_config(given)
        self.gamma, self.tau = checked.gamma, checked.tau
        self.lr, self.alpha, self.beta = checked.lr, checked.alpha, checked.beta
        self.epsilon, self.eps_min, self.eps_dec = checked.epsilon, checked.eps_min, checked.eps_dec
        self.noise, self.warmup = checked.noise, checked.warmup
        self.batch_size, self.mem_size = checked.batch_size, checked.mem_size
        self.replace_target_ctr, self.update_actor_iter = checked.replace_target_counter, checked.update_actor_iter
        self.gsp_learning_offset, self.gsp_batch_size = checked.gsp_learning_frequency, checked.gsp_batch_size
        self.time_step = 0  # Counts TD3's noisy actions, for its warm-up.


class NetworkAids(Hyperparameters):
    """Each `learn_` method takes one gradient step and does not update the target networks."""

    gsp_networks: Any = None

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.__learners = LearnerCache()

    def make_DQN_networks(self, nn_args: Arguments) -> Networks:
        return update_targets("DQN", {key: DQN(**nn_args) for key in ("q_eval", "q_next")})

    def make_DDQN_networks(self, nn_args: Arguments) -> Networks:
        return update_targets("DDQN", {key: DDQN(**nn_args) for key in ("q_eval", "q_next")})

    def make_DDPG_networks(self, actor_nn_args: Arguments, critic_nn_args: Arguments) -> Networks:
        actors = {key: DDPGActorNetwork(**actor_nn_args, name=key) for key in _and_targets("actor")}
        critics = {key: DDPGCriticNetwork(**critic_nn_args, name=f"{key}_1") for key in _and_targets("critic")}
        return update_targets("DDPG", {**actors, **critics})

    def make_TD3_networks(self, actor_nn_args: Arguments, critic_nn_args: Arguments) -> Networks:
        actors = {key: TD3ActorNetwork(**actor_nn_args, name=key) for key in _and_targets("actor")}
        critics = {key: TD3CriticNetwork(**critic_nn_args, name=key) for key in _and_targets("critic_1", "critic_2")}
        return update_targets("TD3", {**actors, **critics})

    def make_RDDPG_networks(
        self, lstm_nn_args: Arguments, actor_nn_args: Arguments, critic_nn_args: Arguments
    ) -> Networks:
        """The actor and the critic share an encoder, and each target has one of its own."""
        shared = EnvironmentEncoder(**lstm_nn_args)
        networks: Networks = {}
        for key in _and_targets("actor", "critic"):
            encoder = EnvironmentEncoder(**lstm_nn_args) if key.startswith("target") else shared
            if key.endswith("actor"):
                networks[key] = RDDPGActorNetwork(encoder, DDPGActorNetwork(**actor_nn_args, name=key))
            else:
                networks[key] = RDDPGCriticNetwork(encoder, DDPGCriticNetwork(**critic_nn_args, name=key))
        return update_targets("RDDPG", networks)

    def make_Environmental_Encoder(self, nn_args: Arguments) -> Networks:
        return {"ee": EnvironmentEncoder(**nn_args)}

    def make_Attention_Encoder(self, nn_args: Arguments) -> Networks:
        return {"attention": AttentionEncoder(**nn_args)}

    def update_DDPG_network_parameters(self, tau: float, networks: Networks) -> Networks:
        return update_targets("DDPG", networks, tau)

    def update_TD3_network_parameters(self, tau: float, networks: Networks) -> Networks:
        return update_targets("TD3", networks, tau)

    @torch.no_grad()
    def DQN_DDQN_choose_action(self, observation: ArrayLike, networks: Networks) -> int:
        return int(_forward(networks["q_eval"], observation).argmax())

    def DDPG_choose_action(self, observation: ArrayLike, networks: Networks) -> Tensor:
        """The actor's output, with a leading batch axis added."""
        return _forward(networks["actor"], observation).unsqueeze(0)

    @torch.no_grad()
    def TD3_choose_action(self, observation: ArrayLike, networks: Networks, n_actions: int) -> Array:
        """A noisy action, [1, n_actions]. During the warm-up, Gaussian noise replaces the actor's output."""
        actor, warming_up = networks["actor"], self.time_step < self.warmup
        action = self._add_noise(np.zeros(n_actions)) if warming_up else _forward(actor, observation).cpu().numpy()
        self.time_step += 1
        return self._add_noise(action).clip(-actor.min_max_action, actor.min_max_action)[None]

    @torch.no_grad()
    def Attention_choose_action(self, observation: ArrayLike, networks: Networks) -> Array:
        return _forward(networks["attention"], observation).cpu().numpy()

    def learn_DQN(self, networks: Networks) -> float:
        return self.__learn_q("DQN", networks)

    def learn_DDQN(self, networks: Networks) -> float:
        return self.__learn_q("DDQN", networks)

    def learn_DDPG(self, networks: Networks, gsp: bool = False, recurrent: bool = False) -> float:
        return float(self.__update("DDPG", networks)["actor_loss"])

    def learn_RDDPG(self, networks: Networks, gsp: bool = False, recurrent: bool = False) -> float:
        return float(self.__update("RDDPG", networks)["actor_loss"])

    def learn_TD3(self, networks: Networks, gsp: bool = False) -> float | tuple[int, int]:
        """The actor's loss, or (0, 0) if only the critics learned."""
        metrics = self.__update("TD3", networks)
        return float(metrics["actor_loss"]) if "actor_loss" in metrics else (0, 0)

    def learn_attention(self, networks: Networks) -> float:
        if networks["replay"].mem_ctr < self.gsp_batch_size:
            return 0
        predictor = networks["attention"]
        windows, labels = self.sample_attention_memory(networks)
        predictions = predictor(windows)
        loss = value_loss(predictions, labels[:, None].expand_as(predictions), None, huber=False)
        NetworkOptimizers(predictor.parameters(), predictor).minimise(loss)
        networks["learn_step_counter"] += 1
        return loss.item()

    def decrement_epsilon(self) -> None:
        self.epsilon = max(self.eps_min, self.epsilon - self.eps_dec)

    def store_transition(
        self, s: ArrayLike, a: ArrayLike, r: ArrayLike, s_: ArrayLike, d: ArrayLike, networks: Networks
    ) -> None:
        networks["replay"].store_transition(s, a, r, s_, d)

    def store_attention_transition(self, s: ArrayLike, y: ArrayLike, networks: Networks) -> None:
        networks["replay"].store_transition(s, y)

    def sample_memory(self, networks: Networks) -> tuple[Tensor, ...]:
        """States, actions, rewards and next states as float32, and dones, on the networks' device."""
        size = self.gsp_batch_size if networks is self.gsp_networks else self.batch_size
        *numbers, done = networks["replay"].sample_buffer(size)
        network = networks["q_eval" if "q_eval" in networks else "actor"]
        return *(_tensor(network, array) for array in numbers), torch.as_tensor(done, device=network.device)

    def sample_attention_memory(self, networks: Networks) -> tuple[Tensor, ...]:
        sample = networks["replay"].sample_buffer(self.gsp_batch_size)
        return tuple(_tensor(networks["attention"], array) for array in sample)

    def _add_noise(self, action: Array) -> Array:
        return np.random.normal(action, self.noise).astype(np.float32)

    def __learn_q(self, scheme: str, networks: Networks) -> float:
        loss = float(self.__update(scheme, networks)["value_loss"])
        self.decrement_epsilon()
        return loss

    def __update(self, scheme: str, networks: Networks) -> dict[str, Tensor]:
        # Sample through sample_memory, because a subclass may override it.
        batch = Transitions(*(tensor.detach().cpu().numpy() for tensor in self.sample_memory(networks)))
        return self.__learners.update(scheme, networks, batch, self.gamma, self.update_actor_iter)


def update_targets(scheme: str, networks: Networks, tau: float = 1.0) -> Networks:
    """Polyak averaging. The default copies each network to its target."""
    TargetUpdater(*with_targets(networks, TRAINED[scheme])).update(tau)
    return networks


def _and_targets(*keys: str) -> list[str]:
    return [name for key in keys for name in (key, f"target_{key}")]


def _tensor(network: Any, values: ArrayLike | Tensor) -> Tensor:
    given = values if isinstance(values, Tensor) else np.array(values, np.float32)
    return torch.as_tensor(given, dtype=torch.float32, device=network.device)


def _forward(network: Any, observation: ArrayLike) -> Tensor:
    output: Tensor = network(_tensor(network, observation))
    return output
