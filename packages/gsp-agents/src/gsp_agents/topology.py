"""Which robots receive which robots' messages. Robots are numbered in their order around the payload."""

from dataclasses import dataclass

import numpy as np

from gsp_agents.config import GspConfig
from gsp_agents.environment import Array


@dataclass(frozen=True)
class Topology:
    senders: Array
    """[robots, k]: the robots whose messages each one receives, in the order of its predictor's inputs."""
    with_predictions: bool
    """Whether each sender's message is followed by its previous prediction."""

    @classmethod
    def of(cls, config: GspConfig, robots: int) -> "Topology":
        if config.neighbors:
            offsets = [0, *(side * hop for hop in range(1, config.neighbor_hops + 1) for side in (-1, 1))]
            return cls(ring_neighbors(robots, np.array(offsets)), with_predictions=True)
        if config.broadcast:
            return cls(ring_neighbors(robots, np.arange(robots)), with_predictions=True)
        return cls(np.tile(np.arange(robots), (robots, 1)), with_predictions=False)

    def width(self, predicted: int) -> int:
        """How many numbers each robot sends."""
        return 1 + self.with_predictions * predicted

    def outgoing(self, messages: Array, predictions: Array) -> Array:
        """From [worlds, robots] and [worlds, robots, predicted] to [worlds, robots, width]."""
        return np.dstack([messages, predictions]) if self.with_predictions else messages[..., None]


def ring_neighbors(robots: int, offsets: Array) -> Array:
    """[robots, offsets]: the robot at each of these offsets from each robot."""
    places: Array = (np.arange(robots)[:, None] + offsets) % robots
    return places
