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
WALL_THICKNESS = 0.2
START_X, START_Y = (-9.1, -5.9), 4.1
HAZARD_X, OBSTACLE_Y = (-5.0, 0.0), 4.5
CELL = 0.1  # The spacing of the grid on which ways round the walls are found.
TICK_COST = 2.0  # Subtracted from every tick's reward.
STANDSTILL = 1e-4  # A payload that moves less than this in a tick earns no reward for progress.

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
BODY_FRICTION = 0.7 * 0.7

# ARGoS's gripper is a spring from the robot's centre to the point that it gripped, with the length that it had then.
TETHER_LENGTH = 0.091
TETHER_STIFFNESS = 10_000.0
TETHER_DAMPING = 0.99
# How far along the outline a wedged robot gets from the point that it gripped.
SWING = 0.07
# A payload moves as if it had at least this share of its robots' mass.
LIGHTEST_SHARE = 0.625

RAYS = 24
RAY_RANGE = 1.0
# A proximity reading is min(1, SCALE / (distance from the robot's rim + OFFSET)).
READING_SCALE, READING_OFFSET = 0.0100527, 0.000163

SMALLEST_RING = 0.6
GRIP_REACH = 0.1  # The room allowed between the outline and a robot's centre: a tether and its stretch.
ROBOT_CLEARANCE = 0.005
# The largest swarm radius that always has room to start, even with twelve obstacles and a gate.
LARGEST_SWARM = 2.5


@dataclass(frozen=True)
class Arena:
    """The fixed sizes and the default goal, in metres. The edges are at ±`half_width` and ±`half_height`."""

    half_width: float
    half_height: float
    goal: tuple[float, float]
    goal_radius: float
    obstacle_radius: float
    robot_radius: float


ARENA = Arena(HALF_WIDTH, HALF_HEIGHT, (GOAL_X, GOAL_Y), GOAL_RADIUS, OBSTACLE_RADIUS, ROBOT_RADIUS)


def tightest_ring(robots: int) -> float:
    """The radius of the smallest ring on which the robots do not touch."""
    return (ROBOT_RADIUS + ROBOT_CLEARANCE / 2) / math.sin(math.pi / robots)


def ring_radius(robots: int) -> float:
    """The radius around a disc payload's centre that contains each robot's centre."""
    return max(SMALLEST_RING, tightest_ring(robots))


def payload_radius(robots: int) -> float:
    return ring_radius(robots) - GRIP_REACH
