"""One episode's payload: its outline, its mass, and where the robots grip it."""

import cmath
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from swarm_sim import outline
from swarm_sim.arena import GRIP_REACH, payload_radius, ring_radius
from swarm_sim.config import TransportConfig


@dataclass(frozen=True, eq=False)
class Payload:
    """Positions are relative to its centre, at zero yaw."""

    corners: outline.Corners
    """Empty for a disc."""
    grips: NDArray[np.float64]
    """[robots]: each robot's distance from the centre."""
    centre_of_mass: complex
    mass: float
    inertia: float
    friction: float
    traction: float


def draw_payload(config: TransportConfig, random: np.random.Generator) -> Payload:
    ranges = (config.payload_mass, config.ground_friction, config.wheel_traction)
    *draws, direction = random.random(len(ranges) + 1).tolist()
    mass, friction, traction = (
        ends[0] + draw * (ends[-1] - ends[0]) for ends, draw in zip(ranges, draws, strict=True)
    )
    robots = config.num_robots
    if config.payload_shape == "disc":
        corners, grips = np.empty(0, np.complex128), np.full(robots, ring_radius(robots))
        centroid, gyration = 0j, payload_radius(robots) ** 2 / 2
    else:
        corners = outline.random_corners(random) if config.payload_shape == "random" else config.corners
        corners = corners * config.payload_growth
        grips = outline.grip_distances(corners, np.exp(1j * math.tau * np.arange(robots) / robots), GRIP_REACH)
        centroid, gyration = outline.centroid_and_gyration(corners)
    centre_of_mass = centroid + cmath.rect(config.mass_offset, math.tau * direction)
    return Payload(corners, grips, centre_of_mass, mass, mass * gyration, friction, traction)
