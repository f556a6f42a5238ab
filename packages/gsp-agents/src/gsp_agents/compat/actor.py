"""GSP-RL's `Actor`: a policy in `networks`, and optionally a GSP predictor in `gsp_networks`."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from gsp_agents.compat import checkpoints
from gsp_agents.compat.aids import Arguments, NetworkAids, update_targets
from gsp_agents.compat.buffers import AttentionSequenceReplayBuffer, ReplayBuffer, SequenceReplayBuffer
from gsp_agents.compat.checkpoints import Checkpoint, Progress
from gsp_agents.compat.learning import TRAINED, Networks, with_targets
from gsp_agents.environment import Array
from gsp_agents.storage import PathLike

_DISCRETE = ("DQN", "DDQN")
_ACTOR_CRITIC = ("DDPG", "RDDPG", "TD3")
_TD3_WIDTHS = {"fc1_dims": 400, "fc2_dims": 300}
_ATTENTION = {
    "encode_size": 2,
    "embed_size": 256,
    "hidden_size": 256,
    "heads": 8,
    "forward_expansion": 4,
    "dropout": 0,
}


class Actor(NetworkAids):
    """With `gsp`, the caller appends the prediction to each observation.

    When several robots share an actor, pass `robot=` so that each has its own attention window and sequences.
    """

    def __init__(
        self,
        id: int,
        config: Mapping[str, Any],
        network: str,
        input_size: int,
        output_size: int,
        min_max_action: float,
        meta_param_size: int,
        gsp: bool = False,
        recurrent_gsp: bool = False,
        attention: bool = False,
        recurrent_hidden_size: int = 256,
        recurrent_embedding_size: int = 256,
        recurrent_num_layers: int = 5,
        gsp_input_size: int = 6,
        gsp_output_size: int = 1,
        gsp_min_max_action: float = 1.0,
        gsp_look_back: int = 2,
        gsp_sequence_length: int = 5,
    ) -> None:
        super().__init__(config)
        self.id, self.input_size, self.output_size = id, input_size, output_size
        self.min_max_action, self.gsp_min_max_action = float(min_max_action), float(gsp_min_max_action)
        self.action_space, self.failure_action_code = list(range(output_size)), output_size
        self.gsp, self.recurrent_gsp, self.attention_gsp = gsp, recurrent_gsp, attention
        self.gsp_network_input = self.recurrent_gsp_network_input = gsp_input_size
        self.gsp_network_output = gsp_output_size
        self.gsp_look_back, self.gsp_sequence_length = gsp_look_back, gsp_sequence_length
        self.meta_param_size, self.recurrent_num_layers = meta_param_size, recurrent_num_layers
        self.recurrent_hidden_size, self.recurrent_embedding_size = recurrent_hidden_size, recurrent_embedding_size
        self.network_input_size = input_size + (gsp_output_size if gsp else 0)
        self.attention_observation = self.__empty_window()
        self.__other_windows: dict[Hashable, list[Any]] = {}
        self.gsp_sequence = self.__empty_window()
        self.build_networks(network)
        if gsp:
            self.build_gsp_network("DDPG")

    def build_networks(self, learning_scheme: str) -> None:
        """DQN, DDQN, DDPG, TD3, RDDPG, or 'None' for no policy."""
        inputs, outputs, bound = self.network_input_size, self.output_size, self.min_max_action
        if learning_scheme == "None":
            self.networks: Networks = {"learning_scheme": "", "learn_step_counter": 0}
            return
        if learning_scheme in _DISCRETE:
            build = self.build_DQN if learning_scheme == "DQN" else self.build_DDQN
            networks = build(self.__sizes(inputs, outputs) | {"lr": self.lr})
            replay: object = ReplayBuffer(self.mem_size, inputs, 1, "Discrete")
        elif learning_scheme == "DDPG":
            networks = self.build_DDPG(*self.__ddpg_arguments(inputs, outputs, bound))
            replay = ReplayBuffer(self.mem_size, inputs, outputs, "Continuous")
        elif learning_scheme == "TD3":
            networks = self.build_TD3(
                self.__sizes(inputs, outputs) | _TD3_WIDTHS | {"alpha": self.alpha, "min_max_action": bound},
                self.__sizes(inputs + outputs, 1) | _TD3_WIDTHS | {"beta": self.beta},
            )
            replay = ReplayBuffer(self.mem_size, inputs, outputs, "Continuous")
        elif learning_scheme == "RDDPG":
            networks = self.build_RDDPG(*self.__rddpg_arguments(inputs, outputs, bound))
            for network in networks.values():
                network.ee.remembers = True  # GSP-RL cannot build this policy, so none of its files constrain it.
            length = self.gsp_sequence_length
            replay = SequenceReplayBuffer(max(self.mem_size // length, 1), inputs, outputs, length)
        else:
            raise ValueError(f"network must be DQN, DDQN, DDPG, TD3, RDDPG or 'None', not {learning_scheme!r}")
        self.networks = _with_replay(networks, learning_scheme, replay, outputs)

    def build_gsp_network(self, learning_scheme: str | None = None) -> None:
        """Builds an attention predictor if `attention_gsp`, else a recurrent one if `recurrent_gsp`, else an MLP."""
        inputs, outputs, length = self.gsp_network_input, self.gsp_network_output, self.gsp_sequence_length
        if self.attention_gsp:
            sizes = {"input_size": inputs, "output_size": outputs, "max_length": length}
            networks = self.make_Attention_Encoder(sizes | _ATTENTION | {"min_max_action": self.gsp_min_max_action})
            replay: object = AttentionSequenceReplayBuffer(inputs, length)
        elif learning_scheme != "DDPG":
            raise ValueError(f"a predictor without attention learns by 'DDPG', not {learning_scheme!r}")
        elif self.recurrent_gsp:
            replay, networks = SequenceReplayBuffer(self.mem_size, inputs, outputs, length), self.build_RDDPG_gsp()
        else:
            replay, networks = ReplayBuffer(self.mem_size, inputs, outputs, "Continuous"), self.build_DDPG_gsp()
        scheme = "attention" if self.attention_gsp else "RDDPG" if self.recurrent_gsp else "DDPG"
        self.gsp_networks = _with_replay(networks, scheme, replay, outputs)

    def build_DQN(self, nn_args: Arguments) -> Networks:
        return self.make_DQN_networks(nn_args)

    def build_DDQN(self, nn_args: Arguments) -> Networks:
        return self.make_DDQN_networks(nn_args)

    def build_DDPG(self, actor_nn_args: Arguments, critic_nn_args: Arguments) -> Networks:
        return self.make_DDPG_networks(actor_nn_args, critic_nn_args)

    def build_TD3(self, actor_nn_args: Arguments, critic_nn_args: Arguments) -> Networks:
        return self.make_TD3_networks(actor_nn_args, critic_nn_args)

    def build_RDDPG(self, lstm_nn_args: Arguments, actor_nn_args: Arguments, critic_nn_args: Arguments) -> Networks:
        return self.make_RDDPG_networks(lstm_nn_args, actor_nn_args, critic_nn_args)

    def build_DDPG_gsp(self) -> Networks:
        sizes = self.gsp_network_input, self.gsp_network_output
        networks = self.make_DDPG_networks(*self.__ddpg_arguments(*sizes, self.gsp_min_max_action))
        networks["actor"].gsp_rl_bound = networks["target_actor"].gsp_rl_bound = self.min_max_action
        return networks

    def build_RDDPG_gsp(self) -> Networks:
        sizes = self.gsp_network_input, self.gsp_network_output
        networks = self.make_RDDPG_networks(*self.__rddpg_arguments(*sizes, self.gsp_min_max_action))
        networks["actor"].actor.gsp_rl_bound = networks["target_actor"].actor.gsp_rl_bound = self.min_max_action
        return networks

    @torch.no_grad()
    def choose_action(
        self, observation: ArrayLike, networks: Networks, test: bool = False, *, robot: Hashable = 0
    ) -> Any:
        """An action from `self.networks`, or a prediction from `self.gsp_networks`. `test` disables exploration.

        DQN and DDQN give an int, and DDPG and TD3 [outputs]. RDDPG takes a window and gives [steps, 1, outputs], or
        takes one observation and gives [outputs]. Attention keeps the window itself, and gives [1, outputs].
        """
        scheme = _require_networks(networks)["learning_scheme"]
        if scheme in _DISCRETE:
            if test or np.random.random() >= self.epsilon:
                return self.DQN_DDQN_choose_action(observation, networks)
            return self.action_space[np.random.randint(len(self.action_space))]
        if scheme == "attention":
            return self.Attention_choose_action(self.__push_to_window(observation, robot)[None], networks)
        if scheme not in _ACTOR_CRITIC:
            raise ValueError(f"the learning scheme {scheme or 'None'!r} chooses no actions")
        if scheme == "TD3" and not test:
            return self.TD3_choose_action(observation, networks, self.output_size)[0]
        if scheme == "RDDPG" and np.ndim(observation) == 1 and np.size(observation) == networks["actor"].ee.input_size:
            outputs = self.DDPG_choose_action(np.asarray(observation)[None], networks)[0, 0]
        else:
            outputs = self.DDPG_choose_action(observation, networks)
        action, bound = outputs[0].cpu().numpy(), networks["actor"].min_max_action
        return action if test else self._add_noise(action).clip(-bound, bound)

    def store_agent_transition(
        self, s: ArrayLike, a: ArrayLike, r: ArrayLike, s_: ArrayLike, d: ArrayLike, *, robot: Hashable = 0
    ) -> None:
        self.__store(self.networks, (s, a, r, s_, d), robot)

    def store_gsp_transition(
        self, s: ArrayLike, a: ArrayLike, r: ArrayLike, s_: ArrayLike, d: ArrayLike, *, robot: Hashable = 0
    ) -> None:
        """`a` is the prediction and `r` its reward. For attention, `a` is the label, and `r` and `s_` are not used."""
        networks = _require_networks(self.gsp_networks)
        if not self.attention_gsp:
            self.__store(networks, (s, a, r, s_, d), robot)
        elif robot == 0 and not np.any(d):
            self.store_attention_transition(s, a, networks)
        else:
            networks["replay"].store_transition(s, a, done=d, robot=robot)

    def learn(self) -> float | tuple[int, int] | None:
        """One update of the policy, and of the predictor when it is due.

        Returns the Q loss or the actor's loss, (0, 0) if only TD3's critics learned, or None until a batch is stored.
        """
        networks, scheme = self.networks, self.networks["learning_scheme"]
        if not scheme or networks["replay"].mem_ctr < self.batch_size:
            return None
        if self.gsp and networks["learn_step_counter"] % self.gsp_learning_offset == 0:
            self.learn_gsp()
        if scheme in _DISCRETE:
            self.replace_target_network()
        loss: float | tuple[int, int] = getattr(self, f"learn_{scheme}")(networks)
        if scheme != "TD3" or networks["learn_step_counter"] % self.update_actor_iter == 0:
            self.update_network_parameters()
        return loss

    def learn_gsp(self) -> None:
        networks = _require_networks(self.gsp_networks)
        if networks["replay"].mem_ctr < self.gsp_batch_size:
            return
        if networks["learning_scheme"] == "attention":
            self.learn_attention(networks)
        else:
            getattr(self, f"learn_{networks['learning_scheme']}")(networks, self.gsp, self.recurrent_gsp)

    def update_network_parameters(self, tau: float | None = None) -> None:
        """Soft-update the target actors and critics of both the policy and the predictor."""
        for networks in self.__network_dicts():
            if (scheme := networks["learning_scheme"]) in _ACTOR_CRITIC:
                move = self.update_TD3_network_parameters if scheme == "TD3" else self.update_DDPG_network_parameters
                move(self.tau if tau is None else tau, networks)

    def replace_target_network(self) -> None:
        """Copy the Q network to its target, if that is due."""
        if self.networks["learn_step_counter"] % self.replace_target_ctr == 0:
            update_targets("DQN", self.networks)

    def reset_gsp_sequence(self) -> None:
        self.gsp_sequence = self.__empty_window()

    def add_gsp_sequence(self, obs: ArrayLike) -> None:
        self.gsp_sequence[:] = [*self.gsp_sequence[1:], obs]

    def reset_attention_windows(self) -> None:
        """Clear every robot's attention window. Call this at the start of an episode."""
        self.attention_observation, self.__other_windows = self.__empty_window(), {}

    def save_model(self, path: PathLike) -> None:
        """Writes one file per network, named `{path}_{name}`. The replay buffer is not saved."""
        progress = Progress(
            epsilon=self.epsilon,
            time_step=self.time_step,
            updates=self.networks["learn_step_counter"],
            predictor_updates=(self.gsp_networks or {}).get("learn_step_counter", 0),
        )
        checkpoints.save(self.__checkpoint_files(path), str(self.id), progress)

    def load_model(self, path: PathLike) -> None:
        """Reads our files or GSP-RL's. If one is missing, unsafe or mismatched, raises and changes nothing."""
        progress = checkpoints.load(self.__checkpoint_files(path), str(self.id))
        if self.networks["learning_scheme"] in _DISCRETE:
            update_targets("DQN", self.networks)
        if progress:
            self.epsilon, self.time_step = progress.epsilon, progress.time_step
            self.networks["learn_step_counter"] = progress.updates
            if self.gsp_networks:
                self.gsp_networks["learn_step_counter"] = progress.predictor_updates

    def __network_dicts(self) -> list[Networks]:
        return [self.networks, self.gsp_networks] if self.gsp_networks else [self.networks]

    def __checkpoint_files(self, path: PathLike) -> list[Checkpoint]:
        files: list[Checkpoint] = []
        for networks in self.__network_dicts():
            scheme = networks["learning_scheme"]
            if scheme in _ACTOR_CRITIC:
                # A network and its target share the encoder's file name and the first one wins, so targets go last.
                saved = [each for pair in with_targets(networks, TRAINED[scheme]) for each in reversed(pair)]
            else:
                saved = [networks[key] for key in TRAINED[scheme]]
            intention = networks is self.gsp_networks and scheme != "attention"
            files += [file for network in saved for file in network.checkpoint_files(path, intention)]
        return files

    def __store(self, networks: Networks, step: tuple[Any, Any, Any, Any, Any], robot: Hashable) -> None:
        if robot != 0 and isinstance(networks["replay"], SequenceReplayBuffer):
            networks["replay"].store_transition(*step, robot=robot)
        else:
            self.store_transition(*step, networks)

    def __empty_window(self) -> list[Any]:
        return list(np.zeros((self.gsp_sequence_length, self.gsp_network_input)))

    def __push_to_window(self, observation: ArrayLike, robot: Hashable) -> Array:
        newest = np.array(observation, np.float32).ravel()
        if len(newest) != self.gsp_network_input:
            raise ValueError(f"the predictor takes {self.gsp_network_input} number(s) a step, not {len(newest)}")
        window = self.attention_observation
        if robot != 0:
            window = self.__other_windows.setdefault(robot, self.__empty_window())
        window[:] = [*window[1:], newest]
        return np.array(window, np.float32)

    def __sizes(self, inputs: int, outputs: int) -> dict[str, Any]:
        return {"id": self.id, "input_size": inputs, "output_size": outputs}

    def __ddpg_arguments(self, inputs: int, outputs: int, bound: float) -> tuple[Arguments, Arguments]:
        actor = self.__sizes(inputs, outputs) | {"lr": self.lr, "min_max_action": bound}
        return actor, self.__sizes(inputs + outputs, 1) | {"lr": self.lr}

    def __rddpg_arguments(self, inputs: int, outputs: int, bound: float) -> tuple[Arguments, Arguments, Arguments]:
        encoder = {
            "input_size": inputs,
            "embedding_size": self.recurrent_embedding_size,
            "hidden_size": self.recurrent_hidden_size,
            "num_layers": self.recurrent_num_layers,
            "output_size": self.meta_param_size,
            "batch_size": self.batch_size,
            "lr": self.lr,
        }
        return encoder, *self.__ddpg_arguments(self.meta_param_size, outputs, bound)


def _with_replay(networks: Networks, scheme: str, replay: object, outputs: int) -> Networks:
    return networks | {"learning_scheme": scheme, "replay": replay, "output_size": outputs, "learn_step_counter": 0}


def _require_networks(networks: Networks | None) -> Networks:
    if networks is None:
        raise ValueError("this actor has no predictor: make it with gsp=True")
    return networks
