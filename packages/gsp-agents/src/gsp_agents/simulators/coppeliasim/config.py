"""The names and sizes of the objects in a CoppeliaSim scene."""

from typing import Annotated

from pydantic import AfterValidator, Field

from gsp_agents.config import Settings
from swarm_zmq import SceneNames

WHEEL_RADIUS = 0.03
SENSOR_INSET = 0.005


def _require_absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("should start with /")
    return path


def _require_number(path: str) -> str:
    if "#" not in path:
        raise ValueError("should have # where the number goes")
    return path


_Path = Annotated[str, AfterValidator(_require_absolute)]
_NumberedPath = Annotated[_Path, AfterValidator(_require_number)]


class CoppeliaConfig(Settings):
    """CoppeliaSim"""

    coppelia_robot: _NumberedPath = SceneNames.robot
    """The robots' path in the scene. # stands for a number from 0."""
    coppelia_left_motor: _Path = SceneNames.left_motor
    """The left wheel's joint, from its robot."""
    coppelia_right_motor: _Path = SceneNames.right_motor
    """The right wheel's joint, from its robot."""
    coppelia_sensor: _NumberedPath = SceneNames.sensor
    """The 24 proximity sensors, from their robot."""
    coppelia_payload: _Path = SceneNames.payload
    """The payload."""
    coppelia_goal: _Path = SceneNames.goal
    """Any object that marks the goal."""
    coppelia_obstacle: _NumberedPath = SceneNames.obstacle
    """The obstacles, which each episode moves."""
    coppelia_gate: _NumberedPath = SceneNames.gate
    """The gate's two walls, each as long as the arena is wide."""
    coppelia_wheel_radius: float = Field(default=WHEEL_RADIUS, gt=0)
    """In metres. It turns wheel speeds into joint speeds."""
    coppelia_sensor_inset: float = Field(default=SENSOR_INSET, ge=0)
    """How far inside a robot's rim its sensors sit, in metres."""

    @property
    def scene_names(self) -> SceneNames:
        return SceneNames(**{key: getattr(self, f"coppelia_{key}") for key in vars(SceneNames())})
