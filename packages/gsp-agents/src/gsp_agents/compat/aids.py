"""GSP-RL's `NetworkAids`: making, running and training the networks of any `networks` dict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gsp_agents.compat.attention import AttentionEncoder
from gsp_agents.compat.buffers import Steps
from gsp_agents.compat.hyperparameters import Hyperparameters
from gsp_agents.compat.learning import TRAINED, Learners, Networks, OwnOptimizers, with_targets
from gsp_agents.compat.mlps import DDQN, DQN, DDPGActorNetwork, DDPGCriticNetwork, TD3ActorNetwork, TD3CriticNetwork
from gsp_agents.compat.recurrent import EnvironmentEncoder, RDDPGActorNetwork, RDDPGCriticNetwork
from gsp_agents.descent import Following
from gsp_agents.environment import Array
from gsp_agents.learners.learner import value_loss

Arguments = Mapping[str, Any]


class NetworkAids(Hyperparameters):
    """A `learn_` method takes one update, and leaves the target networks where they are."""

    gsp_networks: Any = None

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.__learners = Learners()

    def make_DQN_networks(self, nn_args: Arguments) -> Networks:
        return _synced("DQN", {key: DQN(**nn_args) for key in ("q_eval", "q_next")})

    def make_DDQN_networks(self, nn_args: Arguments) -> Networks:
        return _synced("DDQN", {key: DDQN(**nn_args) for key in ("q_eval", "q_next")})

    def make_DDPG_networks(self, actor_nn_args: Arguments, critic_nn_args: Arguments) -> Networks:
        actors = {key: DDPGActorNetwork(**actor_nn_args, name=key) for key in _both("actor")}
        critics = {key: DDPGCriticNetwork(**critic_nn_args, name=f"{key}_1") for key in _both("critic")}
        return _synced("DDPG", {**actors, **critics})

    def make_TD3_networks(self, actor_nn_args: Arguments, critic_nn_args: Arguments) -> Networks:
        actors = {key: TD3ActorNetwork(**actor_nn_args, name=key) for key in _both("actor")}
        critics = {key: TD3CriticNetwork(**critic_nn_args, name=key) for key in _both("critic_1") + _both("critic_2")}
        return _synced("TD3", {**actors, **critics})

    def make_RDDPG_networks(
        self, lstm_nn_args: Arguments, actor_nn_args: Arguments, critic_nn_args: Arguments
    ) -> Networks:
        """The actor and the critic share an encoder, and each target has one of its own."""
        shared = EnvironmentEncoder(**lstm_nn_args)
        networks: Networks = {}
        for key in _both("actor") + _both("critic"):
            encoder = EnvironmentEncoder(**lstm_nn_args) if key.startswith("target") else shared
            if key.endswith("actor"):
                networks[key] = RDDPGActorNetwork(encoder, DDPGActorNetwork(**actor_nn_args, name=key))
            else:
                networks[key] = RDDPGCriticNetwork(encoder, DDPGCriticNetwork(**critic_nn_args, name=key))
        return _synced("RDDPG", networks)

    def make_Environmental_Encoder(self, nn_args: Arguments) -> Networks:
        return {"ee": EnvironmentEncoder(**nn_args)}

    def make_Attention_Encoder(self, nn_args: Arguments) -> Networks:
        return {"attention": AttentionEncoder(**nn_args)}

    def update_DDPG_network_parameters(self, tau: float, networks: Networks) -> Networks:
        return move_targets("DDPG", networks, tau)

    def update_TD3_network_parameters(self, tau: float, networks: Networks) -> Networks:
        return move_targets("TD3", networks, tau)

    @torch.no_grad()
    def DQN_DDQN_choose_action(self, observation: ArrayLike, networks: Networks) -> int:
        return int(_run(networks["q_eval"], observation).argmax())

    def DDPG_choose_action(self, observation: ArrayLike, networks: Networks) -> Tensor:
        """The actor's output, under a new first axis."""
        return _run(networks["actor"], observation).unsqueeze(0)

    @torch.no_grad()
    def TD3_choose_action(self, observation: ArrayLike, networks: Networks, n_actions: int) -> Array:
        """[1, n_actions], exploring. During the warm-up, more noise stands in for the actor."""
        actor, warming_up = networks["actor"], self.time_step < self.warmup
        action = self._noisy(np.zeros(n_actions)) if warming_up else _run(actor, observation).cpu().numpy()
        self.time_step += 1
        return self._noisy(action).clip(-actor.min_max_action, actor.min_max_action)[None]

    @torch.no_grad()
    def Attention_choose_action(self, observation: ArrayLike, networks: Networks) -> Array:
        return _run(networks["attention"], observation).cpu().numpy()

    def learn_DQN(self, networks: Networks) -> float:
        return self.__learn_values("DQN", networks)

    def learn_DDQN(self, networks: Networks) -> float:
        return self.__learn_values("DDQN", networks)

    def learn_DDPG(self, networks: Networks, gsp: bool = False, recurrent: bool = False) -> float:
        return float(self.__update("DDPG", networks)["actor_loss"])

    def learn_RDDPG(self, networks: Networks, gsp: bool = False, recurrent: bool = False) -> float:
        return float(self.__update("RDDPG", networks)["actor_loss"])

    def learn_TD3(self, networks: Networks, gsp: bool = False) -> float | tuple[int, int]:
        """The actor's loss, or (0, 0) if only the critics learned."""
        figures = self.__update("TD3", networks)
        return float(figures["actor_loss"]) if "actor_loss" in figures else (0, 0)

    def learn_attention(self, networks: Networks) -> float:
        if networks["replay"].mem_ctr < self.gsp_batch_size:
            return 0
        predictor = networks["attention"]
        windows, labels = self.sample_attention_memory(networks)
        predictions = predictor(windows)
        loss = value_loss(predictions, labels[:, None].expand_as(predictions), None, huber=False)
        OwnOptimizers(predictor.parameters(), predictor).minimise(loss)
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

    def _noisy(self, action: Array) -> Array:
        return np.random.normal(action, self.noise).astype(np.float32)

    def __learn_values(self, scheme: str, networks: Networks) -> float:
        loss = float(self.__update(scheme, networks)["value_loss"])
        self.decrement_epsilon()
        return loss

    def __update(self, scheme: str, networks: Networks) -> dict[str, Tensor]:
        # Through sample_memory, which a subclass may have replaced.
        steps = Steps(*(tensor.detach().cpu().numpy() for tensor in self.sample_memory(networks)))
        return self.__learners.update(scheme, networks, steps, self.gamma, self.update_actor_iter)


def move_targets(scheme: str, networks: Networks, share: float) -> Networks:
    Following(*with_targets(networks, TRAINED[scheme])).move(share)
    return networks


def _synced(scheme: str, networks: Networks) -> Networks:
    return move_targets(scheme, networks, 1.0)


def _both(key: str) -> list[str]:
    return [key, f"target_{key}"]


def _tensor(network: Any, values: ArrayLike | Tensor) -> Tensor:
    given = values if isinstance(values, Tensor) else np.array(values, np.float32)
    return torch.as_tensor(given, dtype=torch.float32, device=network.device)


def _run(network: Any, observation: ArrayLike) -> Tensor:
    output: Tensor = network(_tensor(network, observation))
    return output
