"""Masks the proximity readings of the payload and teammates. It needs only a robot's own observation."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from swarm_sim import outline
from swarm_sim.arena import GRIP_REACH, READING_OFFSET, READING_SCALE, ROBOT_RADIUS
from swarm_sim.config import TransportConfig
from swarm_sim.tick import FIRST_RAY, OBSERVATION_SIZE, PAYLOAD_BEARING, PAYLOAD_DISTANCE

PUBLISHED_DEGREES = 60.0
# On a ring, a neighbour's centre is within 90 degrees of the payload's bearing, and its body spans up to 30 more.
RING_DEGREES = 120.0
# Robots shift in their grip. In ARGoS, the rim of a teammate was seen up to 3.2 cm farther out than it should be.
TEAM_MARGIN = ROBOT_RADIUS + 0.05
_MARGIN_DEGREES = 5.0
_KHEPERA_SENSORS = 8


@dataclass(frozen=True)
class SensorMask:
    """Angles are from the payload's bearing, and lengths from its centre."""

    degrees: float
    """Every sensor within this angle is masked."""
    team_degrees: float = 0.0
    """Within this angle, a sensor is also masked if its ray ends inside the team's circle."""
    team_radius: float = 0.0
    """The radius of the team's circle. The robot's own distance from the payload is used if that is larger."""
    proximity_end: int | None = None
    """The index after an observation's last proximity reading, if other readings follow."""

    @classmethod
    def of(cls, config: TransportConfig) -> Self:
        return replace(cls._for_payload(config), proximity_end=OBSERVATION_SIZE if config.force_sensor else None)

    @classmethod
    def _for_payload(cls, config: TransportConfig) -> Self:
        if config.prox_filter_angle_deg is not None:
            return cls(config.prox_filter_angle_deg)
        if config.payload_shape == "disc":
            return cls(PUBLISHED_DEGREES, RING_DEGREES)
        if config.payload_shape == "random":
            return cls.for_any_polygon(config.num_robots, config.ring_radius)
        angle = _widest_angle(config.corners * config.payload_growth, config.num_robots)
        return cls(PUBLISHED_DEGREES, angle, config.ring_radius)

    @classmethod
    def for_any_polygon(cls, robots: int, team_radius: float) -> Self:
        """For an outline of unknown shape, whose edges are no steeper than a random payload's."""
        steepest = outline.steepest_random_corners() * ((team_radius - GRIP_REACH) / outline.RANDOM_RADII[1])
        turns = np.exp(1j * np.linspace(0, math.tau / robots, 12, endpoint=False))
        return cls(PUBLISHED_DEGREES, max(_widest_angle(steepest * turn, robots) for turn in turns), team_radius)

    def hides(self, observation: NDArray[Any]) -> NDArray[np.bool_]:
        """[..., sensors], for raw observations of a foot-bot or a Khepera IV."""
        readings = observation[..., FIRST_RAY : self.proximity_end].astype(np.float64)
        sensors = readings.shape[-1]
        is_khepera = sensors == _KHEPERA_SENSORS
        # A Khepera IV's first sensor looks straight ahead. A foot-bot's looks half a spacing to the left.
        rays = (np.arange(sensors) + (0.0 if is_khepera else 0.5)) * (360 / sensors)
        angle = np.abs((rays - observation[..., PAYLOAD_BEARING, None] + 180) % 360 - 180)
        if is_khepera:  # Its sensors reach only 12 cm, so within these angles every ray ends inside the team.
            return np.asarray(angle < max(self.degrees, self.team_degrees))
        own = observation[..., PAYLOAD_DISTANCE, None].astype(np.float64)
        length = ROBOT_RADIUS + READING_SCALE / np.maximum(readings, 1e-9) - READING_OFFSET
        end_squared = own**2 + length**2 - 2 * own * length * np.cos(np.radians(angle))
        among_team = end_squared < (np.maximum(own, self.team_radius) + TEAM_MARGIN) ** 2
        return np.asarray((angle < self.degrees) | ((angle < self.team_degrees) & among_team))


def _widest_angle(corners: outline.Corners, robots: int) -> float:
    """The widest angle from the payload's bearing at which a robot sees its team or the payload, plus a margin."""
    directions = outline.ring_directions(robots)
    positions = outline.grip_distances(corners, directions, GRIP_REACH) * directions
    inward = -directions[:, None]
    to_corners = (corners - positions[:, None]) / inward
    to_others = ((positions - positions[:, None]) / inward)[~np.eye(robots, dtype=bool)]
    to_rims = np.abs(np.angle(to_others)) + np.arcsin(np.minimum(ROBOT_RADIUS / np.abs(to_others), 1))
    widest = math.degrees(max(np.abs(np.angle(to_corners)).max(), to_rims.max(initial=0)))
    return max(widest + _MARGIN_DEGREES, RING_DEGREES)
