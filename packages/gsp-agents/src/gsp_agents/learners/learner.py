"""What every learner offers, and the loss they share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, mse_loss

from gsp_agents.environment import Array
from gsp_agents.graphs import Graphs

_huber_slope, _squared_slope = torch.ops.aten.huber_loss_backward.default, torch.ops.aten.mse_loss_backward.default
_MEAN = 1


class Update(NamedTuple):
    figures: dict[str, Tensor]
    errors: Tensor
    """[batch]: how wrong each sample's value was, for prioritised replay."""


class Head(nn.Module):
    """The part of a learner that acts: (inputs, memory) to (action, memory), all [robots, ...].

    In a task with action masks, a `forward` with an `action_mask` parameter gets booleans [robots, actions].
    """

    memory_size = 0


class Learner(nn.Module):
    """Its `state_dict` is all that it has learned, target networks and Adam's moments included."""

    head: Head

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._graphs: Graphs[Update] | None = None

    def update(self, batch: Any, number: int, lr_share: float = 1.0) -> Update:
        """Learn from a buffer's batch. `number` counts updates from 1."""
        raise NotImplementedError

    def _capture_updates(self) -> None:
        if self._device.type == "cuda":
            self._graphs = Graphs(self._device)

    def _run(self, step: Callable[..., Update], moves_targets: bool, lr_share: float, *arrays: Array | None) -> Update:
        """`step` of the same arguments, with the arrays as tensors. The last may be None, and is left out."""
        present = [array for array in arrays if array is not None]
        if self._graphs is None:
            return step(moves_targets, lr_share, *self._tensors(*present))
        inputs = [np.array(lr_share, np.float32), *present]
        figures, errors = self._graphs.run(moves_targets, partial(step, moves_targets), inputs)
        return Update({name: figure.clone() for name, figure in figures.items()}, errors.clone())

    def _tensors(self, *arrays: Array) -> list[Tensor]:
        tensors = [torch.from_numpy(array) for array in arrays]
        return tensors if self._device.type == "cpu" else [tensor.to(self._device) for tensor in tensors]


def value_loss(value: Tensor, target: Tensor, weight: Array | Tensor | None, *, huber: bool) -> Tensor:
    loss = huber_loss if huber else mse_loss
    if weight is None:
        return loss(value, target)
    return (loss(value, target, reduction="none") * torch.as_tensor(weight, device=value.device)).mean()


def value_loss_and_slope(
    value: Tensor, target: Tensor, weight: Tensor | None, *, huber: bool
) -> tuple[Tensor, Tensor]:
    """`value_loss`, and its gradient by the value."""
    loss = value_loss(value, target, weight, huber=huber)
    by_loss = torch.ones_like(loss) if weight is None else weight
    if huber:
        return loss, _huber_slope(by_loss, value, target, _MEAN, 1.0)
    return loss, _squared_slope(by_loss, value, target, _MEAN)
