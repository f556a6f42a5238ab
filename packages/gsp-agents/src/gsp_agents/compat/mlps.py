"""GSP-RL's Q networks, actors and critics: our MLP, under the layer names that its files use.

A critic's `input_size` counts the action too, and it gives one value whatever its `output_size`.
"""

import torch
from torch import Tensor, nn

from gsp_agents.compat.network import Network
from gsp_agents.networks import Mlp


class Layers(Network):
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
            self._draw_hidden_weights()
        self._settle(lr)

    def init_weights(self, init_w: float) -> None:
        """Draw the weights afresh, the last layer's within `init_w`."""
        self.fc1.reset_parameters()
        self.fc2.reset_parameters()
        self._draw_hidden_weights()
        for parameter in getattr(self, self._last).parameters():
            nn.init.uniform_(parameter, -init_w, init_w)

    def _draw_hidden_weights(self) -> None:
        # GSP-RL's DDPG scales by a layer's outputs, not its inputs, and its users' learning rates are tuned to that.
        for layer in (self.fc1, self.fc2):
            bound = layer.out_features**-0.5
            nn.init.uniform_(layer.weight, -bound, bound)

    def _through(self, inputs: Tensor) -> Tensor:
        output: Tensor = getattr(self, self._last)(self.fc2(self.fc1(inputs).relu()).relu())
        return output


class DQN(Layers):
    _shared_name = True

    def __init__(
        self,
        id: int,
        lr: float,
        input_size: int,
        output_size: int,
        fc1_dims: int = 64,
        fc2_dims: int = 128,
        name: str = "DQN",
    ) -> None:
        super().__init__(name, lr, (input_size, fc1_dims, fc2_dims, output_size), "fc3")
        self.loss = nn.MSELoss()

    def forward(self, state: Tensor) -> Tensor:
        return self._through(state)


class DDQN(DQN):
    def __init__(
        self,
        id: int,
        lr: float,
        input_size: int,
        output_size: int,
        fc1_dims: int = 64,
        fc2_dims: int = 128,
        name: str = "DDQN",
    ) -> None:
        super().__init__(id, lr, input_size, output_size, fc1_dims, fc2_dims, name)


class DDPGActorNetwork(Layers):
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
        return self._through(x).tanh() * self.min_max_action


class TD3ActorNetwork(Layers):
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
        return self._through(state).tanh() * self.min_max_action


class CriticLayers(Layers):
    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return self._through(torch.cat([state, action], dim=-1))

    def value(self, state: Tensor, action: Tensor) -> Tensor:
        return self.forward(state, action).squeeze(-1)


class DDPGCriticNetwork(CriticLayers):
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


class TD3CriticNetwork(CriticLayers):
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
