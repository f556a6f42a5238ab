"""Messages between robots: who receives whose, and their loss and delay. Robots are numbered around the payload."""

import numpy as np

from gsp_agents.config import ActorConfig, GspConfig
from gsp_agents.environment import Array


def senders_of(config: GspConfig, robots: int) -> Array:
    """[robots, k]: the robots whose messages each one receives, in the order of its inputs."""
    if config.neighbors or config.broadcast:
        return ring_neighbors(robots, neighbor_offsets(config) if config.neighbors else np.arange(robots))
    return np.tile(np.arange(robots), (robots, 1))


def neighbor_offsets(config: GspConfig) -> Array:
    return np.array([0, *(side * hop for hop in range(1, config.neighbor_hops + 1) for side in (-1, 1))])


def ring_neighbors(robots: int, offsets: Array) -> Array:
    """[robots, offsets]: the robot at each of these offsets from each robot."""
    return (np.arange(robots)[:, None] + offsets) % robots


class Radio:
    """`senders` [robots, k] are the robots that each one receives from. Its own message always arrives at once."""

    def __init__(self, config: ActorConfig, senders: Array, worlds: int, width: int, *, pools: bool = False) -> None:
        self._senders, self._loss, self._offsets = senders, config.message_loss, neighbor_offsets(config)
        self.silence = np.float32(np.nan if pools else 0)
        """What stands for a sender that has not been heard."""
        self._is_perfect = not (config.message_loss or config.message_delay) or not width
        width = 0 if self._is_perfect else width
        self.in_flight = np.full((worlds, config.message_delay, len(senders), width), self.silence)
        self.last_received = np.full((worlds, *senders.shape, width), self.silence)

    def transmit(
        self, world_ids: Array, outgoing: Array, rng: np.random.Generator, rings: Array | None = None
    ) -> Array:
        """From [worlds, robots, width] to [worlds, robots, k, width]. A lost message repeats the last one.

        With `rings` [worlds], the senders are neighbours on a ring that closes after that many robots.
        """
        senders, listeners = self._senders, np.arange(len(self._senders))[:, None]
        worlds: slice | Array = slice(None)
        if rings is not None:
            worlds, senders = np.arange(len(rings))[:, None, None], (listeners + self._offsets) % rings[:, None, None]
        immediate: Array = outgoing[worlds, senders]
        if self._is_perfect:
            return immediate
        queue = np.concatenate([self.in_flight[world_ids], outgoing[:, None]], axis=1)
        lost = rng.random((*immediate.shape[:3], 1)) < self._loss
        received = np.where(lost, self.last_received[world_ids], queue[:, 0][worlds, senders])
        self.in_flight[world_ids], self.last_received[world_ids] = queue[:, 1:], received
        return np.where((senders == listeners)[..., None], immediate, received)

    def reset(self, world_ids: Array) -> None:
        if not self._is_perfect:
            self.in_flight[world_ids], self.last_received[world_ids] = self.silence, self.silence
