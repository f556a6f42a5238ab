"""How what one robot says reaches another: perhaps late, perhaps never."""

import numpy as np

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array


class Radio:
    """`speakers` [robots, k] are whom each robot listens to. A robot always hears itself at once."""

    def __init__(self, config: ActorConfig, speakers: Array, worlds: int, width: int) -> None:
        self._speakers, self._loss = speakers, config.message_loss
        self._is_perfect = not (config.message_loss or config.message_delay) or not width
        self._is_own = (speakers == np.arange(len(speakers))[:, None])[..., None]
        width = 0 if self._is_perfect else width
        self.on_air = np.zeros((worlds, config.message_delay, len(speakers), width), np.float32)
        self.last_heard = np.zeros((worlds, *speakers.shape, width), np.float32)

    def carry(self, world_ids: Array, spoken: Array, rng: np.random.Generator) -> Array:
        """From [worlds, robots, width] to [worlds, robots, k, width]. A loss repeats the last message that came."""
        at_once: Array = spoken[:, self._speakers]
        if self._is_perfect:
            return at_once
        queue = np.concatenate([self.on_air[world_ids], spoken[:, None]], axis=1)
        lost = rng.random((*at_once.shape[:3], 1)) < self._loss
        heard = np.where(lost, self.last_heard[world_ids], queue[:, 0, self._speakers])
        self.on_air[world_ids], self.last_heard[world_ids] = queue[:, 1:], heard
        return np.where(self._is_own, at_once, heard)

    def forget(self, world_ids: Array) -> None:
        if not self._is_perfect:
            self.on_air[world_ids], self.last_heard[world_ids] = 0, 0
