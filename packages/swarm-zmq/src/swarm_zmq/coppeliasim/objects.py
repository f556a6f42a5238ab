"""The task's objects in a scene: their paths, their look-up and their poses."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from swarm_zmq.coppeliasim.connection import CoppeliaConnection

Pose = NDArray[np.float64]  # A 4 x 4 matrix, of which CoppeliaSim's API takes the first three rows.


@dataclass(frozen=True, kw_only=True)
class SceneNames:
    """Object paths, in which # stands for a number from 0. Motor and sensor paths are relative to the robot."""

    robot: str = "/Robot#"
    left_motor: str = "/LeftMotor"
    right_motor: str = "/RightMotor"
    sensor: str = "/Sensor#"
    payload: str = "/Payload"
    goal: str = "/Goal"
    obstacle: str = "/Obstacle#"
    gate: str = "/Gate#"

    def path(self, key: str, number: int = 0) -> str:
        template: str = getattr(self, key)
        return template.replace("#", str(number))


class SceneError(ValueError):
    """The scene does not match the task. `key` is the field of `SceneNames` at fault, if any."""

    def __init__(self, key: str | None, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key, self.problem = key, problem


class Finder:
    """Resolves paths to handles, and refuses an object that two paths resolve to."""

    def __init__(self, connection: CoppeliaConnection, names: SceneNames) -> None:
        self._connection, self._names = connection, names
        self._keys: dict[int, str] = {}

    def one(self, key: str, number: int = 0, *, under: str = "", kind: str | None = None) -> int:
        """`kind` is what follows sceneobject_ in the name of CoppeliaSim's constant."""
        connection, path = self._connection, under + self._names.path(key, number)
        handle = find_object(connection, path)
        if handle is None:
            raise SceneError(key, f"the scene at {connection.endpoint} has no {path}.")
        if handle in self._keys:
            raise SceneError(key, f"{path} at {connection.endpoint} is already in use as a {self._keys[handle]}.")
        if kind and connection.call("sim.getObjectType", handle) != connection.constant(f"sceneobject_{kind}"):
            raise SceneError(key, f"{path} at {connection.endpoint} is not a {kind}.")
        self._keys[handle] = key
        return handle

    def exactly(self, count: int, key: str, *, under: str = "", kind: str | None = None) -> list[int]:
        """Finds `count` numbered objects. An extra one is refused, because it would silently affect the physics."""
        handles = [self.one(key, number, under=under, kind=kind) for number in range(count)]
        extra = under + self._names.path(key, count)
        if find_object(self._connection, extra) not in (None, *handles):
            endpoint = self._connection.endpoint
            raise SceneError(key, f"the scene at {endpoint} has {extra}, but the task has {count} of these.")
        return handles


def find_object(connection: CoppeliaConnection, path: str) -> int | None:
    handle = connection.call("sim.getObject", path, {"noError": True})
    return None if handle < 0 else int(handle)


def make_pose(x: float, y: float, z: float = 0.0, yaw: float = 0.0) -> Pose:
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.array([[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, z], [0, 0, 0, 1]], np.float64)


def get_pose(connection: CoppeliaConnection, handle: int) -> Pose:
    """The pose is relative to the world."""
    rows = connection.call("sim.getObjectMatrix", handle, connection.constant("handle_world"))
    return np.array([*rows, 0, 0, 0, 1], np.float64).reshape(4, 4)


def set_pose(connection: CoppeliaConnection, handle: int, pose: Pose) -> None:
    connection.call("sim.setObjectMatrix", handle, pose[:3].ravel().tolist(), connection.constant("handle_world"))
