"""The curriculum that narrows the gate during training."""

import numpy as np
from numpy.typing import NDArray

from swarm_sim.config import TransportConfig

WIDEST_GAP, NARROWING = 10.0, 0.5
EPISODES_PER_STAGE = 50
WINDOW, SUCCESSES_NEEDED = 20, 16


class GateCurriculum:
    """Counts the episodes finished in all worlds."""

    def __init__(self, config: TransportConfig) -> None:
        self._kind = config.gate_curriculum
        self._final_gap = config.gate_min
        self._stage = 0
        self._finished = 0
        self._outcomes = np.zeros(WINDOW, np.int64)

    @property
    def gap(self) -> float:
        return max(self._final_gap, WIDEST_GAP - NARROWING * self._stage) if self._kind else self._final_gap

    def record(self, success: bool) -> None:
        self._outcomes[self._finished % WINDOW] = success
        self._finished += 1
        by_count = self._kind == 1 and self._finished == EPISODES_PER_STAGE
        by_success = self._kind == 2 and self._finished >= WINDOW and self._outcomes.sum() >= SUCCESSES_NEEDED
        if by_count or by_success:
            self._stage += 1
            self._finished = 0

    def state(self) -> NDArray[np.int64]:
        return np.array([self._stage, self._finished, *self._outcomes], np.int64)

    def restore(self, state: NDArray[np.int64]) -> None:
        self._stage, self._finished, self._outcomes = int(state[0]), int(state[1]), state[2:].copy()
