"""GSP-RL's LSTM encoder, and the RDDPG actor and critic built on it."""

import os

from torch import Tensor

from gsp_agents.compat.checkpoints import Checkpoint
from gsp_agents.compat.mlps import DDPGActorNetwork, DDPGCriticNetwork
from gsp_agents.compat.network import Network
from gsp_agents.config import EncoderConfig
from gsp_agents.networks import RecurrentEncoder
from gsp_agents.storage import PathLike


class EnvironmentEncoder(Network):
    """A window, [steps, input_size], to [steps, 1, output_size]."""

    name = "Enviroment_Encoder"  # GSP-RL's file names have this misspelling.
    _shared_name = True
    remembers = False
    """GSP-RL resets the LSTM's state at every step, so its saved weights work only with this off."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        hidden_size: int,
        embedding_size: int,
        batch_size: int,
        num_layers: int,
        lr: float,
    ) -> None:
        super().__init__()
        self.input_size, self.output_size, self.batch_size = input_size, output_size, batch_size
        self.hidden_size, self.embedding_size, self.num_layers = hidden_size, embedding_size, num_layers
        sizes = EncoderConfig(
            recurrent_embedding_size=embedding_size,
            recurrent_hidden_size=hidden_size,
            recurrent_num_layers=num_layers,
            meta_param_size=output_size,
        )
        self.embedding, self.ee, self.meta_layer = RecurrentEncoder(input_size, sizes).children()
        self._setup(None)

    def forward(self, observation: Tensor) -> Tensor:
        return self.encode(observation.reshape(1, len(observation), -1)).transpose(0, 1)

    def encode(self, sequences: Tensor) -> Tensor:
        """[batch, steps, input_size] to [batch, steps, output_size], from a zero hidden state."""
        runs = sequences if self.remembers else sequences.flatten(0, 1).unsqueeze(1)
        encoded: Tensor = self.meta_layer(self.ee(self.embedding(runs))[0])
        return encoded.reshape(*sequences.shape[:2], -1)


class _RecurrentNetwork(Network):
    ee: EnvironmentEncoder

    def _files_with(self, head: Network, path: PathLike, intention: bool) -> list[Checkpoint]:
        path = f"{os.fspath(path)}_recurrent"
        (file,) = head.checkpoint_files(path, intention)
        return [*self.ee.checkpoint_files(path, intention), file._replace(optimizer=self.optimizer)]


class RDDPGActorNetwork(_RecurrentNetwork):
    def __init__(self, environmental_encoder: EnvironmentEncoder, ddpg_actor: DDPGActorNetwork) -> None:
        super().__init__()
        self.ee, self.actor = environmental_encoder, ddpg_actor
        self._setup(ddpg_actor.lr)

    @property
    def min_max_action(self) -> float:
        return self.actor.min_max_action

    @min_max_action.setter
    def min_max_action(self, bound: float) -> None:
        self.actor.min_max_action = bound

    def forward(self, x: Tensor) -> Tensor:
        return self.actor.forward(self.ee(x))

    def checkpoint_files(self, path: PathLike, intention: bool) -> list[Checkpoint]:
        return self._files_with(self.actor, path, intention)


class RDDPGCriticNetwork(_RecurrentNetwork):
    def __init__(self, environmental_encoder: EnvironmentEncoder, ddpg_critic: DDPGCriticNetwork) -> None:
        super().__init__()
        self.ee, self.critic = environmental_encoder, ddpg_critic
        self._setup(ddpg_critic.lr)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return self.critic.forward(self.ee(state), action)

    def save_checkpoint(self, path: PathLike, intention: bool = False) -> None:
        """Saves only the critic. The actor saves the encoder that they share."""
        self.critic.save_checkpoint(f"{os.fspath(path)}_recurrent", intention)

    def checkpoint_files(self, path: PathLike, intention: bool) -> list[Checkpoint]:
        return self._files_with(self.critic, path, intention)
