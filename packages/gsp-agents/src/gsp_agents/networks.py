"""The layers that learners and predictors are built from."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import reduce
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gsp_agents.config import EncoderConfig

Network = TypeVar("Network", bound=nn.Module)

_DDPG_OUTPUT_BOUND = 3e-3


class Mlp(nn.Module):
    """ReLU layers. `small_output` initialises the last layer near zero, as in the DDPG paper."""

    def __init__(self, inputs: int, widths: Sequence[int], outputs: int, *, small_output: bool = False) -> None:
        super().__init__()
        layers = [nn.Linear(fan_in, fan_out) for fan_in, fan_out in pairwise([inputs, *widths, outputs])]
        if small_output:
            for parameter in layers[-1].parameters():
                nn.init.uniform_(parameter, -_DDPG_OUTPUT_BOUND, _DDPG_OUTPUT_BOUND)
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs: Tensor, *more: Tensor) -> Tensor:
        """Several tensors, such as a critic's inputs and actions, are concatenated."""
        inputs = torch.cat([inputs, *more], dim=-1) if more else inputs
        *hidden, output = cast("list[nn.Linear]", self.layers)
        rows = inputs.reshape(-1, inputs.shape[-1])  # On a view of more axes, the backward pass of `relu_` would copy.
        for layer in hidden:
            rows = linear(rows, layer.weight, layer.bias).relu_()
        return linear(rows, output.weight, output.bias).view(*inputs.shape[:-1], output.out_features)


class BoundedMlp(Mlp):
    """Outputs lie within -1 and 1."""

    def forward(self, inputs: Tensor, *more: Tensor) -> Tensor:
        return super().forward(inputs, *more).tanh()


class DuelingMlp(nn.Module):
    """Q-values as a state's value plus advantages (Wang et al., 2016).

    The value does not see the last `predicted` inputs, so they cannot move all Q-values alike.
    """

    def __init__(self, inputs: int, widths: Sequence[int], outputs: int, *, predicted: int) -> None:
        super().__init__()
        self._sensed = inputs - predicted
        self.value, self.advantages = Mlp(self._sensed, widths, 1), Mlp(inputs, widths, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        advantages = self.advantages.forward(inputs)
        return self.value.forward(inputs[..., : self._sensed]) + advantages - advantages.mean(dim=-1, keepdim=True)


class ByKind(nn.ModuleList):
    """A network for each kind of robot. A row's inputs begin with its kind, one-hot, which picks among them."""

    def forward(self, inputs: Tensor, *more: Tensor) -> Tensor:
        outputs: list[Tensor] = [each(inputs, *more) * inputs[..., kind, None] for kind, each in enumerate(self)]
        return reduce(torch.add, outputs)


def by_kind(kinds: int, network: Callable[..., nn.Module], *sizes: Any, **options: Any) -> nn.Module:
    """The network itself if robots have no kinds."""
    return ByKind(network(*sizes, **options) for _ in range(kinds)) if kinds else network(*sizes, **options)


class TeamEncoder(nn.Module):
    """Two layers for each robot, of which the second also sees the team's mean of the first (Zaheer et al., 2017)."""

    def __init__(self, inputs: int, state_size: int, first: int, second: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, first), nn.Linear(first, second)
        self.team = nn.Linear(first, second, bias=False)
        self.state = nn.Linear(state_size, first, bias=False) if state_size else None

    def forward(self, inputs: Tensor, present: Tensor, state: Tensor) -> Tensor:
        """`inputs` and `present` are [..., robots, batch, ...], and `state` is [..., batch, state_size]."""
        own = self.first(inputs)
        own = (own if self.state is None else own + self.state(state).unsqueeze(-3)).relu_()
        encoded: Tensor = self.second(own) + self.team(team_mean(own, present)).unsqueeze(-3)
        return encoded.relu_()


def team_mean(values: Tensor, present: Tensor) -> Tensor:
    """From [..., robots, batch, width] to [..., batch, width], over the robots that are present."""
    weight = present.float()
    return (values * (weight / weight.sum(dim=-2, keepdim=True).clamp(min=1))[..., None]).sum(dim=-3)


class RecurrentEncoder(nn.Module):
    """A linear embedding, an LSTM and a linear read-out."""

    def __init__(self, inputs: int, config: EncoderConfig) -> None:
        super().__init__()
        width, depth = config.recurrent_hidden_size, config.recurrent_num_layers
        self.embedding = nn.Linear(inputs, config.recurrent_embedding_size)
        self.lstm = nn.LSTM(config.recurrent_embedding_size, width, depth, batch_first=True)
        self.read_out = nn.Linear(width, config.meta_param_size)
        self.memory_size = 2 * depth * width

    def forward(self, sequences: Tensor) -> Tensor:
        """[batch, steps, inputs] to [batch, steps, meta_param_size], from a zero hidden state."""
        encoded: Tensor = self.read_out(self.lstm(self.embedding(sequences))[0])
        return encoded

    def step(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One more step: [batch, inputs] and [batch, memory_size] give its encoding and the next memory."""
        hidden, cell = memory.unflatten(1, (2, self.lstm.num_layers, -1)).permute(1, 2, 0, 3).contiguous()
        output, state = self.lstm(self.embedding(inputs)[:, None], (hidden, cell))
        return self.read_out(output[:, 0]), torch.stack(state).permute(2, 0, 1, 3).flatten(1)


class TargetUpdater:
    """Polyak averaging of each (target, online) pair of networks. A `tau` of 1 copies the weights."""

    def __init__(self, *pairs: tuple[nn.Module, nn.Module]) -> None:
        self._targets: list[Tensor] = [weight for target, _ in pairs for weight in target.parameters()]
        self._online: list[Tensor] = [weight for _, online in pairs for weight in online.parameters()]

    @torch.no_grad()
    def update(self, tau: float) -> None:
        torch._foreach_lerp_(self._targets, self._online, tau)


def require_finite(network: nn.Module) -> None:
    """Called before a save, so that diverged weights never replace a good file."""
    for name, weights in network.named_parameters():
        if not weights.isfinite().all():
            raise FloatingPointError(f"the weights {name} are no longer finite, so nothing was saved")


def frozen_copy(network: Network) -> Network:
    return deepcopy(network).requires_grad_(False)
