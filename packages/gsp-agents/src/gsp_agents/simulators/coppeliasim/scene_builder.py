"""Builds the transport task's scene in a running CoppeliaSim."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from gsp_agents.simulators.coppeliasim.config import SENSOR_INSET, WHEEL_RADIUS
from gsp_agents.simulators.coppeliasim.simulator import CoppeliaSimulator
from gsp_agents.simulators.coppeliasim.world import GATE_WALL_LENGTH
from swarm_sim import (
    ARENA,
    AXLE,
    GATE_THICKNESS,
    RAY_RANGE,
    RAYS,
    ROBOT_MASS,
    TETHER_LENGTH,
    TICK,
    TRACTION,
    payload_radius,
)
from swarm_zmq import CoppeliaConnection, CoppeliaError, Pose, SceneNames, find_object, make_pose, set_pose

_NAMES = SceneNames()
_GROUND = 0.1  # The ground is a slab on top of a new scene's own small floor.
_CLEARANCE = 0.01
_WALL_HEIGHT, _WALL_THICKNESS, _WALL_FRICTION = 0.3, 0.2, 0.1
_PAYLOAD_HEIGHT, _BODY_HEIGHT, _SENSOR_HEIGHT, _WHEEL_WIDTH = 0.2, 0.1, 0.08, 0.015
# CoppeliaSim's joints flex if they link masses that differ over tenfold, so the payload is lighter than the task's.
_PAYLOAD_MASS, _WHEEL_MASS = 10.0, 0.2
# The low byte of a respondable mask enables collisions within one object tree. Robots and payload must have none.
_COLLIDES_WITH_OTHER_TREES = 0xFF00
# Bits of sim.createProximitySensor: read only on request, not drawn, and blind to its own robot's inside.
_SENSOR_OPTIONS = 1 | 4 | 16
_Z_TO_LEFT = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]], np.float64)
_Z_TO_AHEAD = np.array([[0, 0, 1, 0], [0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]], np.float64)


class _Builder:
    """Adds objects to the open scene. Poses are relative to the world."""

    def __init__(self, connection: CoppeliaConnection) -> None:
        self._connection, self._call, self._constant = connection, connection.call, connection.constant

    def arena(self, obstacles: int, gate: bool) -> None:
        long, wide = 2 * (ARENA.half_width + _WALL_THICKNESS), 2 * (ARENA.half_height + _WALL_THICKNESS)
        self._shape("/Ground", "cuboid", (long, wide, _GROUND), make_pose(0, 0, _GROUND / 2))
        for number, side in enumerate((-1, 1)):
            x, y = side * (long - _WALL_THICKNESS) / 2, side * (wide - _WALL_THICKNESS) / 2
            self._barrier(f"/EndWall{number}", "cuboid", (_WALL_THICKNESS, wide), x, 0)
            self._barrier(f"/SideWall{number}", "cuboid", (long, _WALL_THICKNESS), 0, y)
            if gate:
                size = (GATE_THICKNESS, GATE_WALL_LENGTH)
                self._barrier(_NAMES.path("gate", number), "cuboid", size, -1, side * (2 + GATE_WALL_LENGTH / 2))
        for number in range(obstacles):
            x, y = -4 + 1.5 * (number // 6), 1.5 * (number % 6 - 2.5)
            self._barrier(_NAMES.path("obstacle", number), "cylinder", (2 * ARENA.obstacle_radius,) * 2, x, y)
        self._add(self._call("sim.createDummy", 0.2), _NAMES.goal, make_pose(*ARENA.goal, _GROUND))

    def swarm(self, robots: int) -> None:
        """The robots hold the payload clear of the ground, each through a free upright joint."""
        centre, diameter = make_pose(-7.5, 0, _GROUND), 2 * payload_radius(robots)
        pose = centre @ make_pose(0, 0, _CLEARANCE + _PAYLOAD_HEIGHT / 2)
        payload = self._part(_NAMES.payload, (diameter, diameter, _PAYLOAD_HEIGHT), pose, _PAYLOAD_MASS)
        for number in range(robots):
            slot = centre @ make_pose(0, 0, yaw=math.tau * number / robots)
            self._robot(number, slot @ make_pose(payload_radius(robots) + TETHER_LENGTH, 0, yaw=math.pi), payload)

    def _robot(self, number: int, footprint: Pose, payload: int) -> None:
        pose, diameter = footprint @ make_pose(0, 0, _CLEARANCE + _BODY_HEIGHT / 2), 2 * ARENA.robot_radius
        grip = self._joint(f"/Grip{number}", pose, payload, "jointdynctrl_free")
        mass = ROBOT_MASS - 2 * _WHEEL_MASS
        body = self._part(_NAMES.path("robot", number), (diameter, diameter, _BODY_HEIGHT), pose, mass, grip)
        for path, side in ((_NAMES.left_motor, 1), (_NAMES.right_motor, -1)):
            hub = footprint @ make_pose(0, side * AXLE / 2, WHEEL_RADIUS) @ _Z_TO_LEFT
            motor = self._joint(path, hub, body, "jointdynctrl_velocity")
            self._call("sim.setJointTargetVelocity", motor, 0.0)  # A new joint's target velocity is not 0.
            self._call("sim.setJointTargetForce", motor, TRACTION * WHEEL_RADIUS)
            self._part("/Wheel", (2 * WHEEL_RADIUS, 2 * WHEEL_RADIUS, _WHEEL_WIDTH), hub, _WHEEL_MASS, motor)
        volume = [0.0] * 15
        volume[1], volume[12] = RAY_RANGE + SENSOR_INSET, 0.002  # The range, and the size it is drawn at.
        for ray in range(RAYS):
            outwards = footprint @ make_pose(0, 0, _SENSOR_HEIGHT, math.tau * (ray + 0.5) / RAYS)
            kind = self._constant("proximitysensor_ray")
            sensor = self._call("sim.createProximitySensor", kind, 16, _SENSOR_OPTIONS, [0] * 8, volume)
            origin = outwards @ make_pose(ARENA.robot_radius - SENSOR_INSET, 0) @ _Z_TO_AHEAD
            self._add(sensor, _NAMES.path("sensor", ray), origin, body)

    def _barrier(self, path: str, kind: str, size: tuple[float, float], x: float, y: float) -> None:
        handle = self._shape(path, kind, (*size, _WALL_HEIGHT), make_pose(x, y, _GROUND + _WALL_HEIGHT / 2))
        for name in ("bullet.frictionOld", "bullet.friction"):  # Bullet 2.78, the default engine, reads the first.
            self._call("sim.setFloatProperty", handle, name, _WALL_FRICTION)

    def _part(self, path: str, size: Sequence[float], pose: Pose, mass: float, parent: int | None = None) -> int:
        handle = self._shape(path, "cylinder", size, pose, parent)
        self._call("sim.setBoolProperty", handle, "dynamic", True)
        self._call("sim.setIntProperty", handle, "respondableMask", _COLLIDES_WITH_OTHER_TREES)
        self._call("sim.setShapeMass", handle, mass)
        return handle

    def _shape(self, path: str, kind: str, size: Sequence[float], pose: Pose, parent: int | None = None) -> int:
        handle = self._call("sim.createPrimitiveShape", self._constant(f"primitiveshape_{kind}"), list(size), 0)
        self._call("sim.setBoolProperty", handle, "respondable", True)
        self._call("sim.setBoolProperty", handle, "detectable", True)
        return self._add(handle, path, pose, parent)

    def _joint(self, path: str, pose: Pose, parent: int, control: str) -> int:
        kind, mode = self._constant("joint_revolute"), self._constant("jointmode_dynamic")
        handle = self._call("sim.createJoint", kind, mode, 0, [0.02, 0.01])
        self._call("sim.setIntProperty", handle, "dynCtrlMode", self._constant(control))
        return self._add(handle, path, pose, parent)

    def _add(self, handle: int, path: str, pose: Pose, parent: int | None = None) -> int:
        self._call("sim.setObjectAlias", handle, path.removeprefix("/"))
        set_pose(self._connection, handle, pose)
        if parent is not None:
            self._call("sim.setObjectParent", handle, parent, True)
        return handle


def build_coppelia_scene(config: CoppeliaSimulator, file: Path) -> None:
    """Adds the arena and the swarm to the new, stopped scene at the first port, and saves it on that machine."""
    with closing(config.open_connection(config.ports[0])) as connection:
        running = connection.call("sim.getSimulationState") != connection.constant("simulation_stopped")
        if running or any(find_object(connection, path) is not None for path in (_NAMES.payload, _NAMES.goal)):
            state = "is running" if running else f"already has a {_NAMES.payload} or a {_NAMES.goal}"
            raise ValueError(f"The scene at {connection.endpoint} {state}. Choose File > New scene there first.")
        connection.call("sim.setFloatProperty", connection.constant("handle_scene"), "timeStep", TICK)
        builder = _Builder(connection)
        builder.arena(config.num_obstacles, config.use_gate)
        builder.swarm(config.num_robots)
        try:
            connection.call("sim.saveScene", str(file))
        except CoppeliaError as error:
            raise ValueError(f"save: {error} The scene is built: save it with File > Save scene as.") from None
