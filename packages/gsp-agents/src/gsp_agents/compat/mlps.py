"""GSP-RL's Q networks, actors and critics: our MLP, with the layer names that GSP-RL's files use.

A critic's `input_size` includes the action, and its `output_size` is ignored: it always outputs one value.
"""

import torch
from torch import Tensor, nn

from gsp_agents.compat.network import Network
from gsp_agents.networks import Mlp


class MlpNetwork(Network):
    fc1: nn.Linear
    fc2: nn.Linear

    def __init__(
        self, name: str, lr: float, sizes: tuple[int, int, int, int], last: str, *, small_output: bool = False
    ) -> None:
        super().__init__()
        self.name, self._last = name, last
        self.input_dims, self.fc1_dims, self.fc2_dims, self.output_dims = sizes
        layers = Mlp(sizes[0], sizes[1:3], sizes[3], small_output=small_output).layers
        for key, layer in zip(("fc1", "fc2", last), layers, strict=True):
            self.add_module(key, layer)
        if small_output:
            self._init_hidden_weights()
        self._setup(lr)

    def init_weights(self, init_w: float) -> None:
        """Reinitialise the weights, drawing the last layer's uniformly within ±`init_w`."""
        self.fc1.reset_parameters()
        self.fc2.reset_parameters()
        self._init_hidden_weights()
        for parameter in getattr(self, self._last).parameters():
            nn.init.uniform_(parameter, -init_w, init_w)

    def _init_hidden_weights(self) -> None:
        # GSP-RL's DDPG scales by fan-out instead of fan-in, and its users' learning rates are tuned to that.
        for layer in (self.fc1, self.fc2):
            bound = layer.out_features**-0.5
            nn.init.uniform_(layer.weight, -bound, bound)

    def _mlp(self, inputs: Tensor) -> Tensor:
        output: Tensor = getattr(self, self._last)(self.fc2(self.fc1(inputs).relu()).relu())
        return output


class DQN(MlpNetwork):
    name = "DQN"
    _shared_name = True

    def __init__(
        self,
        id: int,
        lr: float,
        input_size: int,
        output_size: int,
        fc1_dims: int = 64,
        fc2_dims: int = 128,
        name: str | None = None,
    ) -> None:
        super().__init__(self.name if name is None else name, lr, (input_size, fc1_dims, fc2_dims, output_size), "fc3")
        self.loss = nn.MSELoss()

    def forward(self, state: Tensor) -> Tensor:
        return self._mlp(state)


class DDQN(DQN):
    name = "DDQN"


class DDPGActorNetwork(MlpNetwork):
    def __init__(
        self,
        id: int,
        lr: float,
        input_size: int,
        output_size: int,
        fc1_dims: int = 400,
        fc2_dims: int = 300,
        name: str = "DDPG_Actor",
        min_max_action: float = 1.0,
    ) -> None:
        super().__init__(
            f"{name}_{id}_DDPG", lr, (input_size, fc1_dims, fc2_dims, output_size), "mu", small_output=True
        )
        self.min_max_action = float(min_max_action)

    def forward(self, x: Tensor) -> Tensor:
        return self._mlp(x).tanh() * self.min_max_action


class TD3ActorNetwork(MlpNetwork):
    def __init__(
        self,
        id: int,
        alpha: float,
        input_size: int,
        output_size: int,
        fc1_dims: int,
        fc2_dims: int,
        name: str = "TD3_Actor",
        min_max_action: float = 1,
    ) -> None:
        super().__init__(f"{name}_{id}_TD3", alpha, (input_size, fc1_dims, fc2_dims, output_size), "mu")
        self.min_max_action = float(min_max_action)

    def forward(self, state: Tensor) -> Tensor:
        return self._mlp(state).tanh() * self.min_max_action


class CriticNetwork(MlpNetwork):
    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return self._mlp(torch.cat([state, action], dim=-1))


class DDPGCriticNetwork(CriticNetwork):
    def __init__(
        self,
        id: int,
        lr: float,
        input_size: int,
        output_size: int,
        fc1_dims: int = 400,
        fc2_dims: int = 300,
        name: str = "DDPG_Critic",
    ) -> None:
        super().__init__(f"{name}_{id}_DDPG", lr, (input_size, fc1_dims, fc2_dims, 1), "q", small_output=True)


class TD3CriticNetwork(CriticNetwork):
    def __init__(
        self,
        id: int,
        beta: float,
        input_size: int,
        output_size: int,
        fc1_dims: int,
        fc2_dims: int,
        name: str = "TD3_Critic",
    ) -> None:
        super().__init__(f"{name}_{id}_TD3", beta, (input_size, fc1_dims, fc2_dims, 1), "q1")
