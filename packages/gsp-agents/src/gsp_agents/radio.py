"""The communication channel between robots, with message loss and delay."""

import numpy as np

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array


class Radio:
    """`senders` [robots, k] are the robots that each one receives from. Its own message always arrives at once."""

    def __init__(self, config: ActorConfig, senders: Array, worlds: int, width: int) -> None:
        self._senders, self._loss = senders, config.message_loss
        self._is_perfect = not (config.message_loss or config.message_delay) or not width
        self._is_own = (senders == np.arange(len(senders))[:, None])[..., None]
        width = 0 if self._is_perfect else width
        self.in_flight = np.zeros((worlds, config.message_delay, len(senders), width), np.float32)
        self.last_received = np.zeros((worlds, *senders.shape, width), np.float32)

    def transmit(self, world_ids: Array, outgoing: Array, rng: np.random.Generator) -> Array:
        """From [worlds, robots, width] to [worlds, robots, k, width]. A lost message repeats the last one."""
        immediate: Array = outgoing[:, self._senders]
        if self._is_perfect:
            return immediate
        queue = np.concatenate([self.in_flight[world_ids], outgoing[:, None]], axis=1)
        lost = rng.random((*immediate.shape[:3], 1)) < self._loss
        received = np.where(lost, self.last_received[world_ids], queue[:, 0, self._senders])
        self.in_flight[world_ids], self.last_received[world_ids] = queue[:, 1:], received
        return np.where(self._is_own, immediate, received)

    def reset(self, world_ids: Array) -> None:
        if not self._is_perfect:
            self.in_flight[world_ids], self.last_received[world_ids] = 0, 0
