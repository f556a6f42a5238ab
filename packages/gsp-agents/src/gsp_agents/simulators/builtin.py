"""The built-in simulator, swarm-sim."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gsp_agents.environment import Array, Environment, Step
from gsp_agents.simulators.registry import OpenOptions
from gsp_agents.simulators.team_sizes import TeamSizes, listed_sizes, scenarios
from gsp_agents.simulators.transport import TransportSimulator, step_from_tick, transport_spec
from swarm_sim import Layout, Script, Tick, Transport, TransportConfig, check_feasible

if TYPE_CHECKING:
    from gsp_agents.evaluation import Evaluation


class BuiltinSimulator(TransportSimulator):
    mixes_team_sizes = True
    training_defaults: ClassVar[Mapping[str, Any]] = {
        "learning_scheme": "MAPPO",
        "num_steps": 400_000,
        "learn_every": 8.0,
        "mem_size": 1_000_000,
        "num_worlds": 64,
    }

    num_robots: TeamSizes = TransportConfig.model_fields["num_robots"].default  # type: ignore[assignment]
    """Robots that grip the payload. With several numbers, the worlds take these team sizes in turn."""

    def check_scenario(self) -> None:
        for scenario in scenarios(self):
            TransportConfig.check_scenario(scenario)

    def open(self, options: OpenOptions) -> "BuiltinEnvironment":
        return BuiltinEnvironment(self, options.worlds, continuous=options.continuous, traced=options.traced)

    def check(self, *, continuous: bool) -> None:
        for scenario in scenarios(self):
            try:
                check_feasible(scenario, continuous=continuous)
            except ValueError as error:
                if isinstance(self.num_robots, int):
                    raise
                raise ValueError(f"{error} This concerns the teams of {scenario.num_robots} robots.") from None

    def describe(self) -> str:
        gate = f", a gate of {self.gate_min:g} m" if self.use_gate else ""
        walls = f", {len(self.walls)} walls" if self.walls else ""
        failures = f", up to {self.max_num_robot_failures} failures" if self.max_num_robot_failures else ""
        *smaller, largest = map(str, listed_sizes(self.num_robots))
        sizes = f"{', '.join(smaller)} or {largest}" if smaller else largest
        return f"transport by {sizes} robots, {self.num_obstacles} obstacles{walls}{gate}{failures}"

    def scripted_policy(self, *, continuous: bool) -> Callable[[Step], Array]:
        scripts = [(Script.of(each), each) for each in scenarios(self)]

        def act(step: Step) -> Array:
            sizes = step.team_sizes
            *smaller, largest = (script.act(step.observation, each, continuous=continuous) for script, each in scripts)
            for size, actions in zip(listed_sizes(self.num_robots), smaller, strict=False):
                largest[sizes == size] = actions[sizes == size]
            return largest

        return act

    def extra_metrics(self, environment: Environment, evaluation: "Evaluation") -> dict[str, float]:
        """The success rates where the straight path to the goal is blocked, and of each of several team sizes."""
        assert isinstance(environment, BuiltinEnvironment)
        if (successes := evaluation.successes) is None:
            return {}
        metrics: dict[str, float] = {}
        blocked = np.array([environment.layout(world).blocked for world in range(len(successes))])
        if blocked.any():
            metrics["eval/success_rate_blocked"] = float(successes[blocked].mean())
            metrics["eval/blocked_starts"] = int(blocked.sum())
        if (sizes := environment.team_sizes) is not None:
            for size in np.unique(sizes):
                metrics[f"eval/success_rate_{size}_robots"] = float(successes[sizes == size].mean())
        return metrics


class BuiltinEnvironment:
    """`traces` holds the ticks that the first `traced` worlds have returned since the reset, without padding.

    If `config` lists several team sizes, the worlds take them in turn. With fewer worlds than sizes, the environment
    gives its `spec` but cannot be reset.
    """

    def __init__(self, config: TransportConfig, worlds: int, *, continuous: bool = False, traced: int = 0) -> None:
        if worlds < 1:
            raise ValueError(f"worlds must be at least 1, not {worlds}")
        configs = scenarios(config)
        self._sizes = sizes = listed_sizes(config.num_robots)
        self._shares = [slice(first, None, len(sizes)) for first in range(min(len(sizes), worlds))]
        self._transports = [
            Transport(each, len(range(worlds)[share]), continuous=continuous)
            for each, share in zip(configs, self._shares, strict=False)
        ]
        self.spec = transport_spec(configs[-1], worlds, continuous=continuous)
        self.team_sizes: Array | None = np.resize(sizes, worlds) if len(sizes) > 1 else None
        """[worlds], or None with one size."""
        self.traces: list[list[Tick]] = [[] for _ in range(min(traced, worlds))]
        shape = (worlds, self.spec.robots)
        self._actions: Array = np.zeros((*shape, 2), np.float32) if continuous else np.zeros(shape, int)
        self._has_action = np.zeros(worlds, bool)
        self._reset_ticks: list[Tick] = []

    def layout(self, world: int) -> Layout:
        """The scene of the world's latest episode."""
        if not 0 <= world < self.spec.worlds:
            raise ValueError(f"world must be from 0 to {self.spec.worlds - 1}, not {world}")
        row, team = divmod(world, len(self._sizes))
        return self._transports[team].layout(row)

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        if self.spec.worlds < len(self._sizes):
            raise ValueError(f"{len(self._sizes)} team sizes need a world each, and there are {self.spec.worlds}")
        self._reset_ticks = [each.reset(self._seed_for(each, seed), held_out=held_out) for each in self._transports]
        self._has_action[:] = True
        self.traces = [[] for _ in self.traces]

    def send(self, world_ids: Array, actions: Array) -> None:
        self._actions[world_ids], self._has_action[world_ids] = actions, True

    def receive(self) -> Step:
        ticks = self._reset_ticks or [
            transport.step(self._actions[share, : transport.robots], active=self._has_action[share])
            for transport, share in zip(self._transports, self._shares, strict=True)
        ]
        ids = np.flatnonzero(self._has_action)
        self._reset_ticks, self._has_action[:] = [], False
        for world in ids[ids < len(self.traces)]:
            row, team = divmod(world, len(ticks))
            self.traces[world].append(Tick._make(array[row].copy() for array in ticks[team]))
        if self.team_sizes is None:
            return step_from_tick(ids, Tick._make(array[ids] for array in ticks[0]), forces=True)
        return step_from_tick(ids, self._padded(ticks, ids), self.team_sizes[ids], forces=True)

    def state(self) -> dict[str, Array]:
        return {self._prefix(each) + name: array for each in self._transports for name, array in each.state().items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        for transport in self._transports:
            prefix = self._prefix(transport)
            own = {name.removeprefix(prefix): array for name, array in state.items() if name.startswith(prefix)}
            if prefix and not own:
                raise ValueError(f"the simulator's state has no teams of {transport.robots}: it needs the same sizes")
            transport.restore(own)
        self._reset_ticks, self._has_action[:] = [], False

    def close(self) -> None:
        pass

    def _seed_for(self, transport: Transport, seed: int) -> int:
        """Each Transport numbers its worlds from 0, so with one seed all sizes would play the same starts."""
        if self.team_sizes is None:
            return seed
        return int(np.random.SeedSequence(seed, spawn_key=(transport.robots,)).generate_state(1, np.uint64)[0])

    def _prefix(self, transport: Transport) -> str:
        return "" if self.team_sizes is None else f"{transport.robots}_robots."

    def _padded(self, ticks: list[Tick], ids: Array) -> Tick:
        """The rows `ids` of all sizes' ticks together. The robots that a team lacks are zeros, and so not alive."""
        padded = Tick.zeros(self.spec.worlds, self.spec.robots, self.spec.observation_size)
        for share, tick in zip(self._shares, ticks, strict=True):
            for name in Tick._fields:
                whole, part = getattr(padded, name), getattr(tick, name)
                whole[(share, slice(part.shape[1])) if part.ndim > 1 else share] = part
        return padded if len(ids) == self.spec.worlds else Tick._make(array[ids] for array in padded)
