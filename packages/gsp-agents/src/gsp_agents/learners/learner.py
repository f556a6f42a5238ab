"""The base class of the learners, and the value loss that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, mse_loss

from gsp_agents.compiled import Compiled, Results
from gsp_agents.config import LearnerConfig
from gsp_agents.environment import Array
from gsp_buffers import Batch


class Update(NamedTuple):
    metrics: dict[str, Tensor]
    errors: Tensor | None = None
    """[batch]: each sample's TD error, for prioritised replay."""


class Head(nn.Module):
    """The part of a learner that acts: (inputs, memory) to (action, memory), all [robots, ...].

    In a task with action masks, a `forward` with an `action_mask` parameter gets booleans [robots, actions].
    A head that explores by sampling also has `sample`, from the same arguments to (action, log-probability, memory).
    """

    memory_size = 0


class Learner(nn.Module):
    """Its `state_dict` holds all of its networks, including the targets, and the optimizer state."""

    head: Head

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def update(self, batch: Any, number: int, lr_share: float = 1.0) -> Update:
        """Learn from a buffer's batch. `number` counts updates from 1."""
        raise NotImplementedError


class CompiledLearner(Learner):
    """Its gradient step is `_step`, which `_run` calls with each array as a tensor."""

    _step: Callable[..., Results]

    def __init__(self, config: LearnerConfig, device: torch.device) -> None:
        super().__init__(device)
        self._compiled = compiled_for(self._step, config, device)

    def _run(self, lr_share: float, *arguments: Any) -> Update:
        metrics = self._compiled(np.array(lr_share, np.float32), *arguments)
        return Update(metrics, metrics.pop("errors", None))


def compiled_for(step: Callable[..., Results], config: LearnerConfig, device: torch.device) -> Compiled:
    return Compiled(step, device, enabled=config.compile if device.type == "cpu" else config.cuda_graphs)


def value_loss(value: Tensor, target: Tensor, weight: Tensor | None, *, huber: bool) -> Tensor:
    loss = huber_loss if huber else mse_loss
    if weight is None:
        return loss(value, target)
    return (loss(value, target, reduction="none") * weight).mean()


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """For logits or Q-values. The fill is finite, so that its product with a probability of 0 is 0."""
    return values if mask is None else torch.where(mask, values, -1e30)


def chosen(values: Tensor, action: Tensor) -> Tensor:
    """From [..., actions] and indices [...] to [...]."""
    return values.gather(-1, action[..., None])[..., 0]


def transition(batch: Batch) -> tuple[Array | None, ...]:
    return batch.observation, batch.action, batch.reward, batch.next_observation, batch.discount, batch.weight
