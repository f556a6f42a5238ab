"""Puts the wheel speeds that an ARGoS-protocol simulator reports in the order of its robots."""

import logging
from dataclasses import replace

import numpy as np

from gsp_agents.environment import Array
from swarm_zmq import State

logger = logging.getLogger(__name__)

_WHEELS = slice(2, 4)
_TOP_SPEED = 10.0
# In cm/s. An order must explain the speeds to float32's precision, and the other must miss them by much more.
_FITS, _MISSES = 1e-4, 1e-3


class WheelOrder:
    """The published experiment lists wheel speeds by robot name (0, 1, 10, 11, ..., 2), and all else by number.

    Speeds start equal, so the first tick on which the order matters also shows which one a simulator uses.
    """

    def __init__(self, robots: int, endpoint: str) -> None:
        self._by_name = np.array(sorted(range(robots), key=str))
        self._endpoint = endpoint
        self._is_by_name: bool | None = None if (np.diff(self._by_name) < 0).any() else False
        self._last_tick: tuple[Array, Array] | None = None

    def note_reply(self, state: State, command: Array) -> None:
        if self._is_by_name is None:
            self._last_tick = None if state.episode_done else (state.observations[:, _WHEELS], command[:, :2])

    def corrected(self, state: State) -> State:
        if self._is_by_name is None and self._last_tick:
            self._decide(*self._last_tick, state.observations[:, _WHEELS])
        if not self._is_by_name:
            return state
        observations = state.observations.copy()
        observations[self._by_name, _WHEELS] = state.observations[:, _WHEELS]
        return replace(state, observations=observations)

    def _decide(self, before: Array, increments: Array, after: Array) -> None:
        """A tick on which the simulator ignored the increments fits neither order, and decides nothing."""
        by_number, by_name = (
            np.abs(np.clip(before + each, -_TOP_SPEED, _TOP_SPEED) - after).max()
            for each in (increments, increments[self._by_name])
        )
        if by_number < _FITS and by_name > _MISSES:
            self._is_by_name = False
        elif by_name < _FITS and by_number > _MISSES:
            self._is_by_name = True
            logger.info("The simulator at %s sends wheel speeds in string order, which is corrected.", self._endpoint)
