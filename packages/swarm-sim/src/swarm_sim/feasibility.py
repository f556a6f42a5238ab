"""Whether the robots can bring the payload to the goal at all."""

import math

from swarm_sim.actions import DISCRETE_INCREMENT
from swarm_sim.arena import GOAL_RADIUS, GOAL_X, MAX_WHEEL_CM, ROBOT_MASS, START_X, TICK
from swarm_sim.config import TransportConfig

_TOP_SPEED = MAX_WHEEL_CM / 100
MIN_TICKS_TO_GOAL = math.ceil((GOAL_X - GOAL_RADIUS - START_X[1]) / _TOP_SPEED / TICK)
"""No episode can succeed sooner with the default start and goal."""


def min_ticks_to_goal(config: TransportConfig) -> int:
    """No episode can succeed sooner, whatever the physics."""
    return math.ceil(config.course.shortest_trip / _TOP_SPEED / TICK)


def check_feasible(config: TransportConfig, *, continuous: bool) -> None:
    """Raises ValueError if some episodes could draw physics or walls under which no policy can succeed."""
    if config.walls:
        from swarm_sim.route import check_walls  # Numba is slow to import.

        check_walls(config)
    friction, traction = config.ground_friction[-1], config.wheel_traction[0]
    failures = config.max_num_robot_failures if config.chance_failure else 0
    robots = config.num_robots - failures
    if robots * traction <= friction:
        left = f" that are left after {failures} failure(s)" if failures else ""
        raise ValueError(
            f"ground_friction: the payload cannot move. The ground holds it with up to {friction:g} N, and the "
            f"{robots} robot(s){left} pull with {robots * traction:g} N in all. Lower ground_friction, or raise "
            "wheel_traction or num_robots."
        )
    # Deliberately short episodes are allowed, as time-outs bootstrap.
    if config.max_ticks < min_ticks_to_goal(config):
        return
    mass = config.payload_mass[-1] + config.num_robots * ROBOT_MASS
    by_pull = (config.num_robots * traction - friction) / mass
    by_wheels = (config.min_max_action if continuous else DISCRETE_INCREMENT) / 100 / TICK
    if (ticks := _ticks_for_the_trip(config.course.shortest_trip, min(by_pull, by_wheels))) > config.max_ticks:
        cause = "payload_mass, ground_friction and wheel_traction" if by_pull < by_wheels else "limit on acceleration"
        raise ValueError(
            f"max_ticks: the goal cannot be reached in {config.max_ticks} ticks. With this {cause}, the shortest trip "
            f"takes {ticks:,}."
        )


def _ticks_for_the_trip(metres: float, acceleration: float) -> int:
    if _TOP_SPEED**2 / (2 * acceleration) >= metres:
        return math.floor(math.sqrt(2 * metres / acceleration) / TICK)
    return math.floor((metres / _TOP_SPEED + _TOP_SPEED / (2 * acceleration)) / TICK)
