"""The base class of the learners, and the value loss that they share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, mse_loss

from gsp_agents.cuda_graphs import CudaGraphs
from gsp_agents.environment import Array

_huber_backward, _mse_backward = torch.ops.aten.huber_loss_backward.default, torch.ops.aten.mse_loss_backward.default
_REDUCTION_MEAN = 1


class Update(NamedTuple):
    metrics: dict[str, Tensor]
    errors: Tensor
    """[batch]: each sample's TD error, for prioritised replay."""


class Head(nn.Module):
    """The part of a learner that acts: (inputs, memory) to (action, memory), all [robots, ...].

    In a task with action masks, a `forward` with an `action_mask` parameter gets booleans [robots, actions].
    """

    memory_size = 0


class Learner(nn.Module):
    """Its `state_dict` holds all of its networks, including the targets, and the optimizer state."""

    head: Head

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._graphs: CudaGraphs[Update] | None = None

    def update(self, batch: Any, number: int, lr_share: float = 1.0) -> Update:
        """Learn from a buffer's batch. `number` counts updates from 1."""
        raise NotImplementedError

    def _enable_cuda_graphs(self) -> None:
        if self._device.type == "cuda":
            self._graphs = CudaGraphs(self._device)

    def _run(
        self, step: Callable[..., Update], update_targets: bool, lr_share: float, *arrays: Array | None
    ) -> Update:
        """Calls `step` with the arrays as tensors, from a CUDA graph if enabled. The last array may be None."""
        present = [array for array in arrays if array is not None]
        if self._graphs is None:
            return step(update_targets, lr_share, *self._tensors(*present))
        inputs = [np.array(lr_share, np.float32), *present]
        metrics, errors = self._graphs.run(update_targets, partial(step, update_targets), inputs)
        return Update({name: value.clone() for name, value in metrics.items()}, errors.clone())

    def _tensors(self, *arrays: Array) -> list[Tensor]:
        tensors = [torch.from_numpy(array) for array in arrays]
        return tensors if self._device.type == "cpu" else [tensor.to(self._device) for tensor in tensors]


def value_loss(value: Tensor, target: Tensor, weight: Array | Tensor | None, *, huber: bool) -> Tensor:
    loss = huber_loss if huber else mse_loss
    if weight is None:
        return loss(value, target)
    return (loss(value, target, reduction="none") * torch.as_tensor(weight, device=value.device)).mean()


def value_loss_and_grad(value: Tensor, target: Tensor, weight: Tensor | None, *, huber: bool) -> tuple[Tensor, Tensor]:
    """`value_loss`, and its gradient with respect to `value`."""
    loss = value_loss(value, target, weight, huber=huber)
    loss_grad = torch.ones_like(loss) if weight is None else weight
    if huber:
        return loss, _huber_backward(loss_grad, value, target, _REDUCTION_MEAN, 1.0)
    return loss, _mse_backward(loss_grad, value, target, _REDUCTION_MEAN)
