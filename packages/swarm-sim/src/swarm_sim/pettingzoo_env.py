"""One world behind PettingZoo's parallel API."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from numpy.typing import NDArray
from pettingzoo import ParallelEnv

from swarm_sim.arena import HALF_HEIGHT, HALF_WIDTH, MAX_WHEEL_CM, RAYS
from swarm_sim.config import TransportConfig
from swarm_sim.transport import Transport

T = TypeVar("T")
ByAgent = dict[str, T]
Observations = ByAgent[NDArray[np.float32]]
Infos = ByAgent[dict[str, Any]]

FARTHEST = 2 * math.hypot(HALF_WIDTH, HALF_HEIGHT)
LOW = np.array([0, -180, -MAX_WHEEL_CM, -MAX_WHEEL_CM, 0, -180, 0] + [0] * RAYS, np.float32)
HIGH = np.array([FARTHEST, 180, MAX_WHEEL_CM, MAX_WHEEL_CM, FARTHEST, 180, FARTHEST] + [1] * RAYS, np.float32)


class TransportEnv(ParallelEnv):  # type: ignore[misc]
    """A robot that fails is terminated and leaves `agents`. Its info holds the flags `failed` and `success`."""

    def __init__(self, config: TransportConfig, *, continuous: bool = False) -> None:
        self.metadata = {"name": "swarm_transport_v0", "render_modes": []}
        self.render_mode = None
        self.transport = Transport(config, 1, continuous=continuous)
        self.possible_agents = [f"robot_{index}" for index in range(config.num_robots)]
        self.agents: list[str] = []
        bound, count = config.min_max_action, self.transport.action_count
        forces = np.full(config.observation_size - len(LOW), np.inf, np.float32)
        low, high = np.append(LOW, -forces), np.append(HIGH, forces)
        self.observation_spaces = {agent: Box(low, high) for agent in self.possible_agents}
        self.action_spaces: ByAgent[Space[Any]] = {
            agent: Box(-bound, bound, (2,)) if continuous else Discrete(count) for agent in self.possible_agents
        }
        self._rows = {agent: row for row, agent in enumerate(self.possible_agents)}
        self._seeds = np.random.default_rng()

    def observation_space(self, agent: str) -> Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[Observations, Infos]:
        """With no seed, the episode is derived from the last seed given. The only option is `held_out`."""
        held_out = bool(options and options.get("held_out"))
        tick = self.transport.reset(int(self._seeds.integers(2**63)) if seed is None else seed, held_out=held_out)
        if seed is not None:
            self._seeds = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        return dict(zip(self.agents, tick.observation[0], strict=True)), {agent: {} for agent in self.agents}

    def step(
        self, actions: Mapping[str, Any]
    ) -> tuple[Observations, ByAgent[float], ByAgent[bool], ByAgent[bool], Infos]:
        if not self.agents:
            raise RuntimeError("no episode is running: call reset")
        if missing := [agent for agent in self.agents if agent not in actions]:
            raise ValueError(f"actions has no entry for {', '.join(missing)}")
        rows = {agent: self._rows[agent] for agent in self.agents}
        idle = np.zeros_like(actions[self.agents[0]])
        tick = self.transport.step([[actions[agent] if agent in rows else idle for agent in self.possible_agents]])

        success, timed_out = bool(tick.terminated[0]), bool(tick.truncated[0])
        failed = {agent: not tick.alive[0, row] for agent, row in rows.items()}
        self.agents = [agent for agent in rows if not (success or timed_out or failed[agent])]
        return (
            {agent: tick.observation[0, row] for agent, row in rows.items()},
            {agent: float(tick.reward[0, row]) for agent, row in rows.items()},
            {agent: success or failed[agent] for agent in rows},
            {agent: timed_out and not failed[agent] for agent in rows},
            {agent: {"success": success, "failed": failed[agent]} for agent in rows},
        )
