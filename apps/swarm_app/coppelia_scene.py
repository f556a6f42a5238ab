"""Builds the transport task in a running CoppeliaSim: `python -m swarm_app.coppelia_scene --help`."""

import logging
import math
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from runkit import Layer, UsageError, home_expanded, parse_flags, read_config, resolve, run_main
from swarm_app.config import COPPELIASIM, DEFAULT_PORTS, Host
from swarm_app.coppelia_config import SENSOR_INSET, WHEEL_RADIUS
from swarm_app.coppelia_world import GATE_WALL_LENGTH, open_connection
from swarm_sim import TransportConfig, arena
from swarm_zmq.coppeliasim import CallError, Connection, SceneNames
from swarm_zmq.coppeliasim.frames import Frame, set_frame, upright
from swarm_zmq.coppeliasim.names import find

logger = logging.getLogger("swarm_app.coppelia_scene")  # Under -m, its own name is __main__.

_NAMES = SceneNames()
_TASK = TransportConfig.model_fields
_GROUND = 0.1  # The ground is a slab on top of a new scene's own small floor.
_CLEARANCE = 0.01
_WALL_HEIGHT, _WALL_THICKNESS, _WALL_FRICTION = 0.3, 0.2, 0.1
_PAYLOAD_HEIGHT, _BODY_HEIGHT, _SENSOR_HEIGHT, _WHEEL_WIDTH = 0.2, 0.1, 0.08, 0.015
# CoppeliaSim's joints go soft between masses that differ over tenfold, so the payload is lighter than the task's.
_PAYLOAD_MASS, _WHEEL_MASS = 10.0, 0.2
# The low byte of a respondable mask is for shapes of one tree, which here must pass through each other.
_TOUCHES_OTHER_TREES = 0xFF00
# Bits of sim.createProximitySensor: read only on request, not drawn, and blind to its own robot's inside.
_SENSOR_OPTIONS = 1 | 4 | 16
_Z_TO_LEFT = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]], np.float64)
_Z_TO_AHEAD = np.array([[0, 0, 1, 0], [0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]], np.float64)


class BuildConfig(BaseModel):
    """The scene"""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    save: Path
    """The .ttt file to write, on CoppeliaSim's machine."""
    overwrite: bool = False
    """Replace that file. One on another machine is always replaced."""
    num_robots: Annotated[int, _TASK["num_robots"]] = _TASK["num_robots"].default
    num_obstacles: Annotated[int, _TASK["num_obstacles"]] = _TASK["num_obstacles"].default
    use_gate: Annotated[bool, _TASK["use_gate"]] = False
    host: Host = "127.0.0.1"
    """Where CoppeliaSim runs."""
    port: int = Field(default=DEFAULT_PORTS[COPPELIASIM], ge=1, le=65_535)
    """The port of its remote API."""
    simulator_timeout: float = Field(default=60.0, gt=0, le=10**6)
    """Seconds to wait for each answer."""


class _Builder:
    """Adds objects to the open scene. Frames are relative to the world."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._call, self._constant = connection, connection.call, connection.constant

    def arena(self, obstacles: int, gate: bool) -> None:
        long, wide = 2 * (arena.HALF_WIDTH + _WALL_THICKNESS), 2 * (arena.HALF_HEIGHT + _WALL_THICKNESS)
        self._shape("/Ground", "cuboid", (long, wide, _GROUND), upright(0, 0, _GROUND / 2))
        for number, side in enumerate((-1, 1)):
            x, y = side * (long - _WALL_THICKNESS) / 2, side * (wide - _WALL_THICKNESS) / 2
            self._barrier(f"/EndWall{number}", "cuboid", (_WALL_THICKNESS, wide), x, 0)
            self._barrier(f"/SideWall{number}", "cuboid", (long, _WALL_THICKNESS), 0, y)
            if gate:
                size = (arena.GATE_THICKNESS, GATE_WALL_LENGTH)
                self._barrier(_NAMES.path("gate", number), "cuboid", size, -1, side * (2 + GATE_WALL_LENGTH / 2))
        for number in range(obstacles):
            x, y = -4 + 1.5 * (number // 6), 1.5 * (number % 6 - 2.5)
            self._barrier(_NAMES.path("obstacle", number), "cylinder", (2 * arena.OBSTACLE_RADIUS,) * 2, x, y)
        self._add(self._call("sim.createDummy", 0.2), _NAMES.goal, upright(arena.GOAL_X, arena.GOAL_Y, _GROUND))

    def swarm(self, robots: int) -> None:
        """The robots hold the payload clear of the ground, each through a free upright joint."""
        centre, diameter = upright(-7.5, 0, _GROUND), 2 * arena.payload_radius(robots)
        frame = centre @ upright(0, 0, _CLEARANCE + _PAYLOAD_HEIGHT / 2)
        payload = self._part(_NAMES.payload, (diameter, diameter, _PAYLOAD_HEIGHT), frame, _PAYLOAD_MASS)
        for number in range(robots):
            slot = centre @ upright(0, 0, yaw=math.tau * number / robots)
            self._robot(number, slot @ upright(arena.ring_radius(robots), 0, yaw=math.pi), payload)

    def _robot(self, number: int, footprint: Frame, payload: int) -> None:
        frame, diameter = footprint @ upright(0, 0, _CLEARANCE + _BODY_HEIGHT / 2), 2 * arena.ROBOT_RADIUS
        grip = self._joint(f"/Grip{number}", frame, payload, "jointdynctrl_free")
        mass = arena.ROBOT_MASS - 2 * _WHEEL_MASS
        body = self._part(_NAMES.path("robot", number), (diameter, diameter, _BODY_HEIGHT), frame, mass, grip)
        for path, side in ((_NAMES.left_motor, 1), (_NAMES.right_motor, -1)):
            hub = footprint @ upright(0, side * arena.AXLE / 2, WHEEL_RADIUS) @ _Z_TO_LEFT
            motor = self._joint(path, hub, body, "jointdynctrl_velocity")
            self._call("sim.setJointTargetVelocity", motor, 0.0)  # Velocity control begins with a speed of its own.
            self._call("sim.setJointTargetForce", motor, arena.TRACTION * WHEEL_RADIUS)
            self._part("/Wheel", (2 * WHEEL_RADIUS, 2 * WHEEL_RADIUS, _WHEEL_WIDTH), hub, _WHEEL_MASS, motor)
        volume = [0.0] * 15
        volume[1], volume[12] = arena.RAY_RANGE + SENSOR_INSET, 0.002  # The range, and the size it is drawn at.
        for ray in range(arena.RAYS):
            outwards = footprint @ upright(0, 0, _SENSOR_HEIGHT, math.tau * (ray + 0.5) / arena.RAYS)
            kind = self._constant("proximitysensor_ray")
            sensor = self._call("sim.createProximitySensor", kind, 16, _SENSOR_OPTIONS, [0] * 8, volume)
            origin = outwards @ upright(arena.ROBOT_RADIUS - SENSOR_INSET, 0) @ _Z_TO_AHEAD
            self._add(sensor, _NAMES.path("sensor", ray), origin, body)

    def _barrier(self, path: str, kind: str, size: tuple[float, float], x: float, y: float) -> None:
        handle = self._shape(path, kind, (*size, _WALL_HEIGHT), upright(x, y, _GROUND + _WALL_HEIGHT / 2))
        for name in ("bullet.frictionOld", "bullet.friction"):  # Bullet 2.78, the default engine, reads the first.
            self._call("sim.setFloatProperty", handle, name, _WALL_FRICTION)

    def _part(self, path: str, size: Sequence[float], frame: Frame, mass: float, parent: int | None = None) -> int:
        handle = self._shape(path, "cylinder", size, frame, parent)
        self._call("sim.setBoolProperty", handle, "dynamic", True)
        self._call("sim.setIntProperty", handle, "respondableMask", _TOUCHES_OTHER_TREES)
        self._call("sim.setShapeMass", handle, mass)
        return handle

    def _shape(self, path: str, kind: str, size: Sequence[float], frame: Frame, parent: int | None = None) -> int:
        handle = self._call("sim.createPrimitiveShape", self._constant(f"primitiveshape_{kind}"), list(size), 0)
        self._call("sim.setBoolProperty", handle, "respondable", True)
        self._call("sim.setBoolProperty", handle, "detectable", True)
        return self._add(handle, path, frame, parent)

    def _joint(self, path: str, frame: Frame, parent: int, control: str) -> int:
        kind, mode = self._constant("joint_revolute"), self._constant("jointmode_dynamic")
        handle = self._call("sim.createJoint", kind, mode, 0, [0.02, 0.01])
        self._call("sim.setIntProperty", handle, "dynCtrlMode", self._constant(control))
        return self._add(handle, path, frame, parent)

    def _add(self, handle: int, path: str, frame: Frame, parent: int | None = None) -> int:
        self._call("sim.setObjectAlias", handle, path.removeprefix("/"))
        set_frame(self._connection, handle, frame)
        if parent is not None:
            self._call("sim.setObjectParent", handle, parent, True)
        return handle


def build(config: BuildConfig) -> None:
    file = home_expanded(config.save).absolute()
    if file.suffix != ".ttt":
        raise UsageError(f"save: {config.save} should end in .ttt")
    if file.exists() and not config.overwrite:
        raise UsageError(f"save: {file} exists. Replace it with --overwrite.")
    with closing(open_connection(config.host, config.port, config.simulator_timeout)) as connection:
        running = connection.call("sim.getSimulationState") != connection.constant("simulation_stopped")
        if running or any(find(connection, path) is not None for path in (_NAMES.payload, _NAMES.goal)):
            state = "is running" if running else f"already has a {_NAMES.payload} or a {_NAMES.goal}"
            raise UsageError(f"The scene at {connection.endpoint} {state}. Choose File > New scene there first.")
        connection.call("sim.setFloatProperty", connection.constant("handle_scene"), "timeStep", arena.TICK)
        builder = _Builder(connection)
        builder.arena(config.num_obstacles, config.use_gate)
        builder.swarm(config.num_robots)
        try:
            connection.call("sim.saveScene", str(file))
        except CallError as error:
            raise UsageError(f"save: {error} The scene is built: save it with File > Save scene as.") from None
    logger.info("Scene: %s", file)


def main(argv: Sequence[str] | None = None) -> int:
    def run() -> None:
        flags = parse_flags(
            BuildConfig,
            sys.argv[1:] if argv is None else argv,
            prog="python -m swarm_app.coppelia_scene",
            description="Builds the transport task in the new scene of a running CoppeliaSim, and saves it.",
        )
        files = [read_config(home_expanded(flags.config))] if flags.config else []
        build(resolve(BuildConfig, *files, Layer(flags.values, "command line")))

    return run_main(run)


if __name__ == "__main__":
    raise SystemExit(main())
