"""Poses as 4 x 4 matrices, of which CoppeliaSim's API takes the first three rows."""

import math

import numpy as np
from numpy.typing import NDArray

from swarm_zmq.coppeliasim.connection import CoppeliaConnection

Pose = NDArray[np.float64]


def make_pose(x: float, y: float, z: float = 0.0, yaw: float = 0.0) -> Pose:
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.array([[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, z], [0, 0, 0, 1]], np.float64)


def get_pose(connection: CoppeliaConnection, handle: int) -> Pose:
    """The pose is relative to the world."""
    rows = connection.call("sim.getObjectMatrix", handle, connection.constant("handle_world"))
    return np.array([*rows, 0, 0, 0, 1], np.float64).reshape(4, 4)


def set_pose(connection: CoppeliaConnection, handle: int, pose: Pose) -> None:
    connection.call("sim.setObjectMatrix", handle, pose[:3].ravel().tolist(), connection.constant("handle_world"))
