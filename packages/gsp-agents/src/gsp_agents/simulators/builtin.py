"""The built-in simulator, swarm-sim."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gsp_agents.environment import Array, Environment, Step
from gsp_agents.simulators.registry import OpenOptions
from gsp_agents.simulators.transport import TransportSimulator, step_from_tick, transport_spec
from swarm_sim import Tick, Transport, TransportConfig, check_feasible, drive_to_goal

if TYPE_CHECKING:
    from gsp_agents.evaluation import Evaluation


class BuiltinSimulator(TransportSimulator):
    training_defaults: ClassVar[Mapping[str, Any]] = {
        "num_steps": 400_000,
        "learn_every": 8.0,
        "mem_size": 1_000_000,
        "num_worlds": 64,
    }

    def open(self, options: OpenOptions) -> "BuiltinEnvironment":
        return BuiltinEnvironment(self, options.worlds, continuous=options.continuous, traced=options.traced)

    def check(self, *, continuous: bool) -> None:
        check_feasible(self, continuous=continuous)

    def describe(self) -> str:
        gate = f", a gate of {self.gate_min:g} m" if self.use_gate else ""
        failures = f", up to {self.max_num_robot_failures} failures" if self.max_num_robot_failures else ""
        return f"transport by {self.num_robots} robots, {self.num_obstacles} obstacles{gate}{failures}"

    def scripted_policy(self, *, continuous: bool) -> Callable[[Step], Array]:
        return lambda step: drive_to_goal(step.observation, self, continuous=continuous)

    def extra_metrics(self, environment: Environment, evaluation: "Evaluation") -> dict[str, float]:
        """The success rate over the episodes in which the straight path to the goal is blocked."""
        assert isinstance(environment, BuiltinEnvironment)
        blocked = np.array([environment.simulator.layout(world).blocked for world in range(len(evaluation.steps))])
        if evaluation.successes is None or not blocked.any():
            return {}
        rate = float(evaluation.successes[blocked].mean())
        return {"eval/success_rate_blocked": rate, "eval/blocked_starts": int(blocked.sum())}


class BuiltinEnvironment:
    """`traces` holds the ticks that the first `traced` worlds have returned since the reset."""

    def __init__(self, config: TransportConfig, worlds: int, *, continuous: bool = False, traced: int = 0) -> None:
        self.simulator = simulator = Transport(config, worlds, continuous=continuous)
        self.spec = transport_spec(config, worlds, continuous=continuous)
        self.traces: list[list[Tick]] = [[] for _ in range(min(traced, worlds))]
        shape = (worlds, simulator.robots)
        self._actions: Array = np.zeros((*shape, 2), np.float32) if continuous else np.zeros(shape, int)
        self._has_action = np.zeros(worlds, bool)
        self._reset_tick: Tick | None = None

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        self._reset_tick = self.simulator.reset(seed, held_out=held_out)
        self._has_action[:] = True
        self.traces = [[] for _ in self.traces]

    def send(self, world_ids: Array, actions: Array) -> None:
        self._actions[world_ids], self._has_action[world_ids] = actions, True

    def receive(self) -> Step:
        tick = self._reset_tick or self.simulator.step(self._actions, active=self._has_action)
        ids = np.flatnonzero(self._has_action)
        self._reset_tick, self._has_action[:] = None, False
        for world in ids[ids < len(self.traces)]:
            self.traces[world].append(Tick._make(array[world].copy() for array in tick))
        return step_from_tick(ids, Tick._make(array[ids] for array in tick))

    def state(self) -> dict[str, Array]:
        return self.simulator.state()

    def restore(self, state: Mapping[str, Array]) -> None:
        self.simulator.restore(state)
        self._reset_tick, self._has_action[:] = None, False

    def close(self) -> None:
        pass
