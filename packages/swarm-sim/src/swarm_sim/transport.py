"""Many worlds of the transport task, stepped together."""

import cmath
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from swarm_sim import outline, records
from swarm_sim.actions import WheelActions
from swarm_sim.arena import GOAL_X, GOAL_Y, MAX_WHEEL_CM, RAYS, TETHER_LENGTH
from swarm_sim.config import TransportConfig
from swarm_sim.curriculum import GateCurriculum
from swarm_sim.episode import NEVER, Payload, disc_gyration, draw_biases, draw_episode, draw_informed, draw_payload
from swarm_sim.layout import Layout
from swarm_sim.mask import SensorMask
from swarm_sim.records import CONTACT, LANES, OBSERVE, ROBOT, SKIP, STEP, STRAY_CONTACTS, WORLD, Floats, pack_params
from swarm_sim.tick import FIRST_RAY, OBSERVATION_SIZE, Tick

STATE_VERSION = 3
_SINCE_VERSION_2 = [
    *(f"world.{name}" for name in f"cos sin {records.WORLD_MOTION}".split()),
    *(f"robot.{name}" for name in f"vx vy anchor_x anchor_y {records.ROBOT_MOTION}".split()),
]
# Each with the value that it had implicitly before.
_SINCE_VERSION_3 = {"world.goal_x": GOAL_X, "world.goal_y": GOAL_Y} | {
    f"robot.{name}": 0 for name in ("force_x", "force_y", "bias", "uninformed")
}


class Transport:
    """Robots that grip one payload and must bring it to the goal, in `worlds` independent arenas."""

    def __init__(self, config: TransportConfig, worlds: int, *, continuous: bool = False) -> None:
        if worlds < 1:
            raise ValueError(f"worlds must be at least 1, not {worlds}")
        self.config = config
        self.continuous = continuous
        self.worlds = worlds
        self.robots = config.num_robots
        self.observation_size = config.observation_size
        self.action_count = config.options_per_action**2

        self._actions = WheelActions(config, continuous)
        self._params = pack_params(config)
        self._noisy = any(getattr(config, name) for name in records.NOISES)
        if self._noisy:
            self._mask = SensorMask.of(config)
            self._unmasked_params = pack_params(config.model_copy(update={"prox_filter_angle_deg": 0}))
        self._curriculum = GateCurriculum(config)
        self._seed: int | None = None
        self._held_out = False
        self._world = np.zeros(worlds, WORLD)
        self._robot = np.zeros((worlds, self.robots), ROBOT)
        self._obstacles = np.zeros((worlds, config.num_obstacles, 2))
        self._gate_walls = np.zeros((worlds, 2 * config.use_gate, 4))
        self._walls = np.array([(*wall, config.wall_thickness / 2) for wall in config.walls]).reshape(-1, 5)
        self._distances = np.zeros((0, 0, 0), np.float32)
        if config.walls:
            from swarm_sim.route import check_walls, distances_to_goal  # Numba is slow to import.

            check_walls(config)
            self._distances = distances_to_goal(config)
        corners = len(draw_payload(config, np.random.default_rng(0)).corners)
        self._outlines, self._rotated_outlines = np.zeros((2, worlds, corners, 2))
        # Scratch space for the worlds in the solver. A part may touch every obstacle, 8 edges or gate corners,
        # each wall's ends and failed robots.
        surfaces = config.num_obstacles + 8 + 2 * len(config.walls) + STRAY_CONTACTS
        self._scratch = (
            records.lane_records(records.PAYLOAD_LANES, 1)[0],
            records.lane_records(records.ROBOT_LANES, self.robots),
            np.zeros(LANES * (self.robots + 1 + 2 * corners) * surfaces, CONTACT),
            np.zeros((self.robots, RAYS)),
        )
        self._slots = np.arange(self.robots) * math.tau / self.robots
        self._slot_directions: outline.Corners = np.exp(1j * self._slots)

    def reset(self, seed: int, *, held_out: bool = False) -> Tick:
        """Restarts every world and the curriculum. Held-out episodes use a separate random stream."""
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
        self._seed, self._held_out = int(seed), bool(held_out)
        self._curriculum = GateCurriculum(self.config)
        for world in range(self.worlds):
            self._start_episode(world, episode=0)
        return self._observe()

    def step(self, actions: ArrayLike, *, active: ArrayLike | None = None) -> Tick:
        """Applies integers [W, R], or wheel increments [W, R, 2] if continuous, on each of `action_repeat` ticks.

        A world whose episode ended on the last step ignores its action and begins the next. Worlds that are false in
        `active` [W] are not stepped, and their rows of the result are meaningless.
        """
        self._require_reset()
        given, shape = np.asarray(actions), (self.worlds, self.robots, 2) if self.continuous else self._robot.shape
        if given.shape != shape:
            axes = "worlds, robots, wheels" if self.continuous else "worlds, robots"
            raise ValueError(f"actions must have shape {shape} ({axes}), not {given.shape}")
        increments = self._actions.decode(given)
        modes = np.full(self.worlds, STEP, np.int8)
        if active is not None:
            mask = np.asarray(active)
            if mask.shape != (self.worlds,) or mask.dtype != np.bool_:
                raise ValueError(f"active must be {self.worlds} booleans, not {mask.dtype} of shape {mask.shape}")
            modes[~mask] = SKIP
        for world in (self._world["ended"] * modes).nonzero()[0].tolist():
            self._start_episode(world, int(self._world["episode"][world]) + 1)
            modes[world] = OBSERVE
        tick = self._advance(modes, increments)
        if self.config.gate_curriculum and not self._held_out:
            for success in tick.terminated[tick.terminated | tick.truncated]:
                self._curriculum.record(success)
        return tick

    def release(self, robots: NDArray[np.bool_]) -> None:
        """Makes the robots that are true in `robots` [W, R] fail on their next tick."""
        if robots.shape != self._robot.shape or robots.dtype != np.bool_:
            raise ValueError(
                f"robots must be booleans of shape {self._robot.shape}, not {robots.dtype} {robots.shape}"
            )
        self._robot["fail_tick"][robots] = 0

    @property
    def gate_gap(self) -> float:
        """The gap, in metres, of the episodes that begin now."""
        return self.config.gate_min if self._held_out else self._curriculum.gap

    @property
    def headings(self) -> Floats:
        """[W, R], each robot's heading in radians."""
        return np.array(self._robot["heading"], np.float64)

    def layout(self, world: int) -> Layout:
        """The scene of the world's latest episode."""
        self._require_world(world)
        return Layout(
            start=(float(self._world["start_x"][world]), float(self._world["start_y"][world])),
            obstacles=self._obstacles[world].copy(),
            gate_walls=self._gate_walls[world].copy(),
            payload_radius=float(self._params["payload_radius"][0]),
            ring_radius=float(self._params["ring_radius"][0]),
            outline=self._outlines[world].copy(),
            centre_of_mass=(float(self._world["slot_x"][world]), float(self._world["slot_y"][world])),
            goal=(float(self._world["goal_x"][world]), float(self._world["goal_y"][world])),
            goal_radius=self.config.goal_radius,
            walls=self._walls[:, :4].copy(),
            wall_thickness=self.config.wall_thickness,
        )

    def place(
        self,
        world: int,
        *,
        payload: ArrayLike | None = None,
        headings: ArrayLike | None = None,
        wheels: ArrayLike | None = None,
        obstacles: ArrayLike | None = None,
        gate_walls: ArrayLike | None = None,
        fail_ticks: ArrayLike | None = None,
    ) -> Tick:
        """Overwrites the given parts of a running episode, and observes all worlds. Overlaps are not checked.

        `payload` is x, y and yaw, at rest; robot i grips it at yaw + 2 pi i / R. `headings` [R] are radians, `wheels`
        [R, 2] are cm/s, and `obstacles` and `gate_walls` are as in `Layout`. Robot i fails once `fail_ticks[i]` ticks
        of the episode have passed, or never if that is negative.
        """
        self._require_world(world)
        row, robots = self._world[world], self._robot[world]
        if row["ended"]:
            raise ValueError(f"world {world} has ended its episode: step or reset before placing a scene")
        pose = _given_or_current("payload", payload, np.array([row["x"], row["y"], row["yaw"]]))
        facing = _given_or_current("headings", headings, robots["heading"])
        speeds = _given_or_current("wheels", wheels, np.stack([robots["left"], robots["right"]], axis=1))
        centres = _given_or_current("obstacles", obstacles, self._obstacles[world])
        walls = _given_or_current("gate_walls", gate_walls, self._gate_walls[world])
        failures = _given_or_current("fail_ticks", fail_ticks, robots["fail_tick"])
        if np.abs(speeds).max() > MAX_WHEEL_CM:
            raise ValueError(f"wheels must be from {-MAX_WHEEL_CM} to {MAX_WHEEL_CM} cm/s")

        if payload is not None:
            self._place_at_rest(world, pose[0], pose[1], math.remainder(pose[2], math.tau))
        if headings is not None:
            self._set_headings(world, facing)
        robots["left"], robots["right"] = speeds[:, 0], speeds[:, 1]
        robots["fail_tick"] = np.where(failures < 0, NEVER, np.minimum(failures, NEVER))
        self._obstacles[world], self._gate_walls[world] = centres, walls
        return self._observe()

    def state(self) -> dict[str, NDArray[Any]]:
        """Copies of everything that `restore` needs to continue bit for bit."""
        self._require_reset()
        return self._snapshot()

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Continues from the `state()` of a simulator with the same config and number of worlds."""
        version = int(np.max(state.get("version", STATE_VERSION)))
        if version > STATE_VERSION:
            raise ValueError(f"the simulator's state has version {version}, and this release reads {STATE_VERSION}")
        if version == 1:
            state = {name: np.zeros_like(self._arrays()[name]) for name in _SINCE_VERSION_2} | dict(state)
        if version < 3:
            arrays, state = self._arrays(), {"walls": np.zeros((0, 5)), **state}
            state = {name: np.full_like(arrays[name], value) for name, value in _SINCE_VERSION_3.items()} | dict(state)
        for name, own in self._snapshot().items():
            if name not in state:
                raise ValueError(f"the simulator's state lacks {name!r}")
            if (state[name].shape, state[name].dtype) != (own.shape, own.dtype):
                raise ValueError(
                    f"the simulator's state has {name!r} as {state[name].dtype} of shape {state[name].shape}, not "
                    f"{own.dtype} of shape {own.shape}: it needs the same worlds, robots, payload and scenery"
                )
        if not np.array_equal(state["walls"], self._walls):
            raise ValueError("the simulator's state has other walls, which its swarms might overlap")
        self._seed, self._held_out = int(state["seed"][0]), bool(state["held_out"][0])
        self._curriculum.restore(state["curriculum"])
        for name, array in self._arrays().items():
            array[...] = state[name]
        if version == 1:
            self._loosen_grips()

    def _loosen_grips(self) -> None:
        """Completes a state of version 1, whose robots were fixed to the payload. They grip anew, at its speed."""
        for world, (row, robots) in enumerate(zip(self._world, self._robot, strict=True)):
            corners, radius = self._outlines[world] @ np.array([1, 1j]), float(self._params["payload_radius"][0])
            if len(corners):
                self._set_grips(world, corners, outline.grip_distances(corners, self._slot_directions, TETHER_LENGTH))
            else:
                self._set_grips(world, corners, np.full(self.robots, radius + TETHER_LENGTH))
                row["inertia"] = row["mass"] * disc_gyration(radius)
            self._centre_robots(world)
            row["end_vx"], row["end_vy"] = (
                row["vx"] - row["spin"] * row["arm_y"],
                row["vy"] + row["spin"] * row["arm_x"],
            )
            row["end_spin"] = row["spin"]
            robots["end_vx"] = robots["vx"] = (row["vx"] - row["spin"] * robots["arm_y"]) * robots["alive"]
            robots["end_vy"] = robots["vy"] = (row["vy"] + row["spin"] * robots["arm_x"]) * robots["alive"]

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {
            **{f"world.{name}": self._world[name] for name in WORLD.names or ()},
            **{f"robot.{name}": self._robot[name] for name in ROBOT.names or ()},
            "outlines": self._outlines,
            "turned_outlines": self._rotated_outlines,
            "obstacles": self._obstacles,
            "gate_walls": self._gate_walls,
        }

    def _snapshot(self) -> dict[str, NDArray[Any]]:
        return {
            "version": np.array([STATE_VERSION], np.int64),
            "seed": np.array([self._seed or 0], np.uint64),
            "held_out": np.array([self._held_out], np.int64),
            "curriculum": self._curriculum.state(),
            "walls": self._walls.copy(),
            **{name: array.copy() for name, array in self._arrays().items()},
        }

    def _start_episode(self, world: int, episode: int) -> None:
        stream = np.random.SeedSequence(self._seed, spawn_key=(self._held_out, world, episode))
        drawn = draw_episode(self.config, np.random.default_rng(stream), self.gate_gap)
        row, robots = self._world[world], self._robot[world]
        row["tick"], row["episode"], row["ended"], row["noise_key"] = 0, episode, False, drawn.noise_key
        row["goal_x"], row["goal_y"] = drawn.goal
        robots["uninformed"], robots["bias"] = ~draw_informed(self.config, drawn), draw_biases(self.config, drawn)
        self._set_payload(world, drawn.payload)
        # Each robot faces where it senses the payload, or else its first reading would give its bias away.
        self._set_headings(world, self._slots + (drawn.yaw + math.pi) + np.radians(robots["bias"]))
        robots["left"], robots["right"], robots["alive"], robots["fail_tick"] = 0, 0, True, drawn.fail_ticks
        self._place_at_rest(world, *drawn.start, drawn.yaw)
        self._obstacles[world].flat, self._gate_walls[world].flat = drawn.obstacles, drawn.gate_walls

    def _set_payload(self, world: int, payload: Payload) -> None:
        row = self._world[world]
        row["mass"], row["inertia"] = payload.mass, payload.inertia
        row["friction"], row["traction"] = payload.friction, payload.traction
        row["slot_x"], row["slot_y"] = payload.centre_of_mass.real, payload.centre_of_mass.imag
        self._outlines[world].flat = payload.corners.view(np.float64)
        self._set_grips(world, payload.corners, payload.grips)

    def _set_grips(self, world: int, corners: outline.Corners, distances: Floats) -> None:
        robots, slots = self._robot[world], self._slot_directions * distances
        on_disc = slots - TETHER_LENGTH * self._slot_directions
        anchors = outline.nearest_points(corners, slots) if len(corners) else on_disc
        robots["slot_x"], robots["slot_y"] = slots.real, slots.imag
        robots["anchor_x"], robots["anchor_y"] = anchors.real, anchors.imag

    def _set_headings(self, world: int, headings: Floats) -> None:
        robots = self._robot[world]
        robots["heading"] = math.pi - (math.pi - headings) % math.tau
        robots["cos"], robots["sin"] = np.cos(headings), np.sin(headings)

    def _place_at_rest(self, world: int, x: float, y: float, yaw: float) -> None:
        row, robots = self._world[world], self._robot[world]
        row["x"], row["y"], row["yaw"], row["start_x"], row["start_y"] = x, y, yaw, x, y
        for name in ("vx", "vy", "spin", *records.WORLD_MOTION.split()):
            row[name] = 0
        for name in ("vx", "vy", *records.ROBOT_MOTION.split()):
            robots[name] = 0
        self._centre_robots(world)

    def _centre_robots(self, world: int) -> None:
        """Puts each gripping robot at its slot, and updates what else follows from the payload's pose."""
        row, robots = self._world[world], self._robot[world]
        turn = cmath.rect(1, row["yaw"])
        centre, arms = complex(row["slot_x"], row["slot_y"]) * turn, (robots["slot_x"] + 1j * robots["slot_y"]) * turn
        row["cos"], row["sin"], row["arm_x"], row["arm_y"] = turn.real, turn.imag, centre.real, centre.imag
        arms = np.where(robots["alive"], arms, robots["x"] - row["x"] + 1j * (robots["y"] - row["y"]))
        robots["arm_x"], robots["arm_y"] = arms.real, arms.imag
        np.copyto(robots["x"], row["x"] + arms.real, where=robots["alive"] != 0)
        np.copyto(robots["y"], row["y"] + arms.imag, where=robots["alive"] != 0)

    def _observe(self) -> Tick:
        return self._advance(np.full(self.worlds, OBSERVE, np.int8), np.zeros((self.worlds, self.robots, 2)))

    def _advance(self, modes: NDArray[np.int8], increments: Floats) -> Tick:
        from swarm_sim.stepping import advance, disturb  # Numba is slow to import.

        tick = Tick.zeros(self.worlds, self.robots, self.observation_size)
        polygons = (self._outlines, self._rotated_outlines) if self._outlines.size else (None, None)
        scene = self._world, self._robot, *polygons, self._obstacles, self._gate_walls, self._walls, self._distances
        advance((self._params, *scene, *self._scratch), modes, increments, tick)
        if self._noisy:
            # A robot can mask only by what it senses, so the noise goes on raw readings. Rewards keep the true mask.
            raw = Tick.zeros(self.worlds, self.robots, self.observation_size)
            advance((self._unmasked_params, *scene, *self._scratch), np.minimum(modes, OBSERVE), increments, raw)
            disturb(self._params, self._world, self._robot, modes, raw)
            raw.observation[..., FIRST_RAY:OBSERVATION_SIZE] *= ~self._mask.hides(raw.observation)
            return tick._replace(observation=raw.observation)
        return tick

    def _require_reset(self) -> None:
        if self._seed is None:
            raise RuntimeError("call reset or restore first")

    def _require_world(self, world: int) -> None:
        self._require_reset()
        if not 0 <= world < self.worlds:
            raise ValueError(f"world must be from 0 to {self.worlds - 1}, not {world}")


def _given_or_current(name: str, given: ArrayLike | None, current: NDArray[Any]) -> NDArray[Any]:
    if given is None:
        return current
    values = np.asarray(given, np.float64)
    if values.shape != current.shape or not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite numbers of shape {current.shape}, not {given!r}")
    return values
