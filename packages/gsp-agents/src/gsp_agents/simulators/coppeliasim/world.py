"""One CoppeliaSim scene as one world of the transport task."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gsp_agents.environment import Array
from swarm_sim import ARENA, RAYS, TICK, Episode, Measurement, Tick, TransportRules
from swarm_zmq import CoppeliaConnection, Scene, SceneError, SceneState

if TYPE_CHECKING:
    from gsp_agents.simulators.coppeliasim.simulator import CoppeliaSimulator

GATE_WALL_LENGTH = 2 * ARENA.half_height
"""A gate wall is as long as the arena is wide. It slides sideways to leave the gap, and sticks out of the arena."""


class CoppeliaWorld:
    def __init__(self, config: "CoppeliaSimulator", port: int, should_stop: Callable[[], bool]) -> None:
        self._config, self._should_stop = config, should_stop
        self._scene = _open_scene(config, config.open_connection(port, should_stop))
        self._rules = TransportRules(config, self._scene.goal)

    def begin(self, episode: Episode) -> Tick:
        props = list(episode.obstacles)
        if episode.gate_walls:
            (x0, _, x1, gap_from), (_, gap_to, _, _) = episode.gate_walls
            props += [((x0 + x1) / 2, gap_from - GATE_WALL_LENGTH / 2), ((x0 + x1) / 2, gap_to + GATE_WALL_LENGTH / 2)]
        return self._rules.begin(self._measure(self._scene.restart((*episode.start, episode.yaw), props)))

    def step(self, increments: Array) -> Tick:
        return self._rules.step(increments, self._simulate)

    def close(self) -> None:
        self._scene.close()

    def _simulate(self, wheels: Array) -> Measurement:
        if self._should_stop():
            raise InterruptedError("the step was stopped")
        return self._measure(self._scene.tick(wheels / 100 / self._config.coppelia_wheel_radius))

    def _measure(self, state: SceneState) -> Measurement:
        payload, robots, distances = state
        return Measurement(payload, robots, distances - self._config.coppelia_sensor_inset)


def _open_scene(config: "CoppeliaSimulator", connection: CoppeliaConnection) -> Scene:
    try:
        return Scene(
            connection,
            config.scene_names,
            robots=config.num_robots,
            sensors=RAYS,
            tick=TICK,
            obstacles=config.num_obstacles,
            gate_walls=2 * config.use_gate,
        )
    except SceneError as error:
        connection.close()
        count = {"robot": "num_robots", "obstacle": "num_obstacles", "gate": "use_gate"}.get(error.key or "")
        hint = f" {count} is {str(getattr(config, count)).lower()}." if count else ""
        raise ValueError(f"coppelia_{error}{hint}" if error.key else str(error)) from None
    except BaseException:
        connection.close()
        raise
