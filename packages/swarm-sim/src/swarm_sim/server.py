"""Serves the simulator over the ARGoS protocol, so that a trainer can use it in place of ARGoS."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from swarm_sim.arena import ARENA, MAX_WHEEL_CM
from swarm_sim.config import ScenarioConfig, TransportConfig
from swarm_sim.tick import FIRST_RAY, LEFT_WHEEL, RIGHT_WHEEL, Tick
from swarm_sim.transport import Transport

try:
    from swarm_zmq import Handshake, SimulatorEnd, State
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error.name} is not installed. Install swarm-sim with its `server` extra.") from None

_WHEEL_RADIUS = 0.029112741  # ARGoS multiplies the mean wheel speed by this in the stats frame.


class SimulatorServer:
    """Sends every tick with raw readings. Sensor masks, their penalty and action repeat are the trainer's."""

    def __init__(
        self, scenario: ScenarioConfig, worlds: int, *, seed: int, held_out: bool = False, prism: bool = False
    ) -> None:
        keys = {key: getattr(scenario, key) for key in ScenarioConfig.model_fields}
        config = TransportConfig(**keys, prox_filter_angle_deg=0, min_max_action=2 * MAX_WHEEL_CM)
        self.handshake = Handshake(
            robots=config.num_robots, obstacles=config.num_obstacles, gate=config.use_gate, prisms=0 if prism else None
        )
        self.episodes, self.successes = [0] * worlds, 0
        self._simulator = Transport(config, worlds, continuous=True)
        self._first = self._simulator.reset(seed, held_out=held_out)
        self._scenery = [self._scenery_frames(world) for world in range(worlds)]

    def serve(self, end: SimulatorEnd, episodes: int | None = None) -> None:
        """Returns once every world has played `episodes`, or never if that is None."""
        simulator, tick = self._simulator, self._first
        commands = np.zeros((simulator.worlds, simulator.robots, 3), np.float32)
        moved, playing = list(range(simulator.worlds)), simulator.worlds
        while playing:
            for world, state in zip(moved, self._states(tick, moved), strict=True):
                end.send(world, state)
                self.episodes[world] += state.episode_done
                self.successes += state.reached_goal
            moved, beginning = [], []
            for world, actions in end.receive():
                if actions is not None:
                    commands[world] = actions
                elif self.episodes[world] == episodes:
                    end.finish(world)
                    playing -= 1
                    continue
                else:
                    commands[world] = 0
                    beginning.append(world)
                moved.append(world)
            active = np.zeros(simulator.worlds, bool)
            active[moved] = True
            simulator.release((commands[..., 2] != 0) & active[:, None])
            tick = simulator.step(commands[..., :2], active=active)
            for world in beginning:
                self._scenery[world] = self._scenery_frames(world)

    def _states(self, tick: Tick, worlds: Sequence[int]) -> Iterator[State]:
        observations, headings = tick.observation, self._simulator.headings
        failures = (~tick.alive).astype(np.uint32)
        rewards = tick.reward + observations[..., FIRST_RAY:].sum(axis=2) * (tick.ticks > 0)[:, None]

        poses = np.zeros((*failures.shape, 6), np.float32)
        poses[..., :2], poses[..., 5] = tick.robot_states[..., :2], np.degrees(headings)
        stats = np.empty((*failures.shape, 4), np.float32)
        speeds = (observations[..., LEFT_WHEEL] + observations[..., RIGHT_WHEEL]) * (_WHEEL_RADIUS / 2)
        stats[..., 1], stats[..., 2], stats[..., 3] = (
            poses[..., 5],
            speeds * np.cos(headings),
            speeds * np.sin(headings),
        )
        stats[..., 0] = np.hypot(poses[..., 0] - stats[..., 2], poses[..., 1] - stats[..., 3])

        x, y, yaw = tick.payload.T
        payload = np.zeros((len(x), 7 if self.handshake.prisms is None else 9), np.float32)
        payload[:, :2], payload[:, 5] = tick.payload[:, :2], np.degrees(yaw)
        payload[:, 6] = np.degrees(np.arctan2(ARENA.goal[1] - y, ARENA.goal[0] - x))
        if self.handshake.prisms is not None:
            payload[:, 7:] = payload[:, :2]

        reached, done = tick.terminated.tolist(), (tick.terminated | tick.truncated).tolist()
        for w in worlds:
            frames = observations[w], failures[w], rewards[w], stats[w], poses[w], payload[w]
            yield State(*frames, *self._scenery[w], done[w], reached[w])

    def _scenery_frames(self, world: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The contents of the obstacle frame and the gate frame."""
        layout = self._simulator.layout(world)
        gate = [((x0 + x1) / 2, y1 - y0) for x0, y0, x1, y1 in layout.gate_walls]
        return layout.obstacles.astype(np.float32), np.array(gate, np.float32).ravel()
