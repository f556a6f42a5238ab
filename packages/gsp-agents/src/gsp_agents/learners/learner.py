"""What every learner offers, and the loss they share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, mse_loss

from gsp_agents.environment import Array


class Update(NamedTuple):
    figures: dict[str, Tensor]
    errors: Tensor
    """[batch]: how wrong each sample's value was, for prioritised replay."""


class Head(nn.Module):
    """The part of a learner that acts: (inputs, memory) to (action, memory), all [robots, ...]."""

    memory_size = 0


class Learner(nn.Module):
    """Its `state_dict` is all that it has learned, target networks and Adam's moments included."""

    head: Head

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def update(self, batch: Any, number: int, lr_share: float = 1.0) -> Update:
        """Learn from a buffer's batch. `number` counts updates from 1."""
        raise NotImplementedError

    def _tensors(self, *arrays: Array) -> list[Tensor]:
        tensors = [torch.from_numpy(array) for array in arrays]
        return tensors if self._device.type == "cpu" else [tensor.to(self._device) for tensor in tensors]


def value_loss(value: Tensor, target: Tensor, weight: Array | Tensor | None, *, huber: bool) -> Tensor:
    loss = huber_loss if huber else mse_loss
    if weight is None:
        return loss(value, target)
    return (loss(value, target, reduction="none") * torch.as_tensor(weight, device=value.device)).mean()


def value_loss_and_slope(error: Tensor, weight: Array | None, *, huber: bool) -> tuple[Tensor, Tensor]:
    """`value_loss`, and its gradient by the value, from value minus target. Both of those are [batch]."""
    slope = error.clamp(-1, 1) if huber else error + error
    share = slope / len(error)
    if weight is not None:
        share *= torch.as_tensor(weight, device=error.device)
    # The slope times this is the loss: e squared, or Huber's half of that and then |e| - 1/2.
    return share.dot(torch.sub(error, slope, alpha=0.5 if huber else 0.25)), share
