"""Converts a policy's actions to changes of wheel speed, in cm/s per tick."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from swarm_sim.config import TransportConfig

DISCRETE_INCREMENT = 0.1


class WheelActions:
    def __init__(self, config: TransportConfig, continuous: bool) -> None:
        self._continuous = continuous
        self._bound = config.min_max_action
        levels = np.linspace(-DISCRETE_INCREMENT, DISCRETE_INCREMENT, config.options_per_action)
        # Rounded as on the wire, since contacts amplify any difference between a served episode and a local one.
        levels = levels.astype(np.float32).astype(np.float64)
        self._table = np.array([(left, right) for left in levels for right in levels])

    def decode(self, given: NDArray[Any]) -> NDArray[np.float64]:
        """[..., 2], left then right, from indices [...] or continuous actions [..., 2]."""
        if self._continuous:
            if given.dtype.kind not in "fiu" or not np.isfinite(given).all():
                raise ValueError("continuous actions must be finite numbers")
            return np.ascontiguousarray(given, np.float64).clip(-self._bound, self._bound)
        if given.dtype.kind not in "iu":
            raise ValueError(f"discrete actions must be integers, not {given.dtype}")
        if given.min() < 0 or given.max() >= len(self._table):
            raise ValueError(
                f"discrete actions must be from 0 to {len(self._table) - 1}, not {given.min()} to {given.max()}"
            )
        return self._table.take(given.astype(np.intp, copy=False), axis=0)
