"""What every store is given, and what it offers."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array, Spec, Step


class Choices(NamedTuple):
    """What the policy made of a step, as [worlds, robots, ...]."""

    action: Array
    prediction: Array
    state: Array
    inputs: Array
    allowed: Array | None = None
    """[worlds, robots, actions], in a task with action masks."""
    log_prob: Array | None = None
    """Of the actions, if they were sampled."""
    memory: Array | None = None
    """The learner's, before this step."""


class Outcome(NamedTuple):
    """What a step did to the transitions under way. Arrays are [worlds, robots]."""

    streams: Array
    completed: Array
    dropped: Array
    """The robot failed or the episode was lost, so its earlier steps bootstrap."""
    reward: Array
    """Scaled for learning. It means nothing where no transition was completed."""
    terminated: Array
    truncated: Array


class Store(ABC):
    buffer: Any
    arrays: dict[str, Array]
    """The arrays, not copies, that it carries from one step to the next, outside the buffer."""

    def __init__(self, config: ActorConfig, spec: Spec, inputs: int, memory_size: int, seed: int) -> None:
        self._config, self._spec, self.arrays = config, spec, {}

    @abstractmethod
    def add(self, step: Step, outcome: Outcome, choices: Choices, last: dict[str, Array]) -> None:
        """`last` has each stream's `inputs` and `action` of the step before."""

    @abstractmethod
    def batch(self) -> Any:
        """The batch for the next update, or None if there is too little experience yet."""


def where_present(array: Array, present: Array) -> Array:
    """With zeros for the other robots, whose numbers may be NaN."""
    if present.all():
        return array
    return np.where(present.reshape(present.shape + (1,) * (array.ndim - 2)), array, 0)
