"""The built-in simulator as the trainer's environment."""

from collections.abc import Mapping

import numpy as np

from gsp_agents import Spec, Step
from gsp_agents.environment import Array
from swarm_sim import SensorMask, Tick, Transport, TransportConfig
from swarm_sim.tick import OBSERVATION_SIZE


def transport_spec(config: TransportConfig, worlds: int, *, continuous: bool) -> Spec:
    bounds = (config.min_max_action,) * 2 if continuous else ()
    return Spec(
        worlds=worlds,
        robots=config.num_robots,
        observation_size=OBSERVATION_SIZE,
        action_count=None if continuous else config.options_per_action**2,
        action_low=tuple(-bound for bound in bounds),
        action_high=bounds,
        transport=True,
        masked_degrees=SensorMask.of(config).degrees,
    )


def step_of(world_ids: Array, tick: Tick) -> Step:
    return Step(
        world_ids=world_ids,
        observation=tick.observation,
        reward=tick.reward,
        alive=tick.alive,
        terminated=tick.terminated,
        truncated=tick.truncated,
        interrupted=np.zeros(len(world_ids), bool),
        success=tick.terminated,
        label=tick.first_turn,
        latest_label=tick.last_turn,
        robot_states=tick.robot_states,
        payload=tick.payload,
        payload_velocity=tick.payload_velocity,
    )


class BuiltinEnvironment:
    """`traces` holds the ticks that the first `traced` worlds have returned since the reset."""

    def __init__(self, config: TransportConfig, worlds: int, *, continuous: bool, traced: int = 0) -> None:
        self.simulator = simulator = Transport(config, worlds, continuous=continuous)
        self.spec = transport_spec(config, worlds, continuous=continuous)
        self.traces: list[list[Tick]] = [[] for _ in range(min(traced, worlds))]
        shape = (worlds, simulator.robots)
        self._actions: Array = np.zeros((*shape, 2), np.float32) if continuous else np.zeros(shape, int)
        self._answered = np.zeros(worlds, bool)
        self._first: Tick | None = None

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        self._first = self.simulator.reset(seed, held_out=held_out)
        self._answered[:] = True
        self.traces = [[] for _ in self.traces]

    def send(self, world_ids: Array, actions: Array) -> None:
        self._actions[world_ids], self._answered[world_ids] = actions, True

    def receive(self) -> Step:
        whole = self._first or self.simulator.step(self._actions, active=self._answered)
        ids = np.flatnonzero(self._answered)
        self._first, self._answered[:] = None, False
        for world in ids[ids < len(self.traces)]:
            self.traces[world].append(Tick._make(array[world].copy() for array in whole))
        return step_of(ids, Tick._make(array[ids] for array in whole))

    def state(self) -> dict[str, Array]:
        return self.simulator.state()

    def restore(self, state: Mapping[str, Array]) -> None:
        self.simulator.restore(state)
        self._first, self._answered[:] = None, False

    def close(self) -> None:
        pass
