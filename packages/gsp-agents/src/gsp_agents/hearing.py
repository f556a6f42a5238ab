"""Who hears whom. Robots are numbered in their order around the payload."""

from dataclasses import dataclass

import numpy as np

from gsp_agents.config import GspConfig
from gsp_agents.environment import Array


@dataclass(frozen=True)
class Hearing:
    speakers: Array
    """[robots, k]: the robots that each one hears, in the order of its predictor's inputs."""
    with_predictions: bool
    """Whether each speaker's message is followed by its previous prediction."""

    @classmethod
    def of(cls, config: GspConfig, robots: int) -> "Hearing":
        if config.neighbors:
            offsets = [0, *(side * hop for hop in range(1, config.neighbor_hops + 1) for side in (-1, 1))]
            return cls(around_the_ring(robots, np.array(offsets)), with_predictions=True)
        if config.broadcast:
            return cls(around_the_ring(robots, np.arange(robots)), with_predictions=True)
        return cls(np.tile(np.arange(robots), (robots, 1)), with_predictions=False)

    def width(self, predicted: int) -> int:
        """Numbers that each speaker says."""
        return 1 + self.with_predictions * predicted

    def spoken(self, messages: Array, predictions: Array) -> Array:
        """From [worlds, robots] and [worlds, robots, predicted] to [worlds, robots, width]."""
        return np.dstack([messages, predictions]) if self.with_predictions else messages[..., None]


def around_the_ring(robots: int, offsets: Array) -> Array:
    """[robots, offsets]: the robot that stands so many places on from each."""
    places: Array = (np.arange(robots)[:, None] + offsets) % robots
    return places
