"""The fixed sizes and physical constants of the task, in SI units unless named otherwise."""

import math
from dataclasses import dataclass

TICK = 0.1
HALF_WIDTH = 9.9
HALF_HEIGHT = 4.9
GOAL_X, GOAL_Y = 4.5, 0.0
GOAL_RADIUS = 2.0
OBSTACLE_RADIUS = 0.5
GATE_THICKNESS = 0.5

PAYLOAD_MASS = 100.0
GROUND_FORCE = 1.49
GROUND_TORQUE = 1.49

ROBOT_RADIUS = 0.085
ROBOT_MASS = 1.6
AXLE = 0.14
TRACTION = 15.0
MAX_WHEEL_CM = 10.0

# ARGoS gives moving shapes 0.7 and static ones 0.1, and a contact takes the product.
CONTACT_FRICTION = 0.7 * 0.1
# Every friction force grows linearly up to this slip speed and is constant beyond it.
FULL_SLIP = 0.01

RAYS = 24
RAY_RANGE = 1.0
# A reading is the scale over the sum of the offset and the distance from the robot's rim, and at most 1.
READING_SCALE, READING_OFFSET = 0.0100527, 0.000163

SMALLEST_RING = 0.6
GRIP_REACH = 0.1
ROBOT_CLEARANCE = 0.005
# The arena leaves a swarm of this radius room to start, among twelve obstacles and before a gate.
LARGEST_SWARM = 2.5


@dataclass(frozen=True)
class Arena:
    """What every episode shares, in metres. The walls are at plus and minus the half sizes."""

    half_width: float
    half_height: float
    goal: tuple[float, float]
    goal_radius: float
    obstacle_radius: float
    robot_radius: float


ARENA = Arena(HALF_WIDTH, HALF_HEIGHT, (GOAL_X, GOAL_Y), GOAL_RADIUS, OBSTACLE_RADIUS, ROBOT_RADIUS)


def tightest_ring(robots: int) -> float:
    """The radius at which they would touch each other."""
    return (ROBOT_RADIUS + ROBOT_CLEARANCE / 2) / math.sin(math.pi / robots)


def ring_radius(robots: int) -> float:
    """From a disc's centre to a robot's."""
    return max(SMALLEST_RING, tightest_ring(robots))


def payload_radius(robots: int) -> float:
    return ring_radius(robots) - GRIP_REACH
