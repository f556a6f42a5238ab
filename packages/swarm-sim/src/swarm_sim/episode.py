"""The random part of an episode: its start, obstacles, gate, failures and payload."""

import cmath
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from swarm_sim import arena, outline
from swarm_sim.arena import GATE_THICKNESS, HALF_HEIGHT, HAZARD_X, OBSTACLE_RADIUS, OBSTACLE_Y
from swarm_sim.config import TransportConfig
from swarm_sim.course import Course, Rectangle
from swarm_sim.passage import Point, has_way_through

FAILURE_TICKS = 1000
NEVER = 2**62
# Limits on the search for obstacles that leave a way through: fresh starts, and draws in each.
LAYOUT_ATTEMPTS, DRAWS_PER_ATTEMPT = 20, 400
_INFORMED, _BIASES, _GOAL = range(3)


@dataclass(frozen=True, eq=False)
class Payload:
    """Its outline, its mass, and where the robots grip it. Positions are relative to its centre, at zero yaw."""

    corners: outline.Corners
    """Empty for a disc."""
    grips: NDArray[np.float64]
    """[robots]: each robot's distance from the centre when it grips."""
    centre_of_mass: complex
    mass: float
    inertia: float
    friction: float
    traction: float


@dataclass(frozen=True)
class Episode:
    start: Point
    yaw: float
    obstacles: list[Point]
    gate_walls: list[Rectangle]
    fail_ticks: list[int]
    noise_key: int
    payload: Payload
    goal: Point = arena.ARENA.goal


def draw_episode(config: TransportConfig, random: np.random.Generator, gap: float) -> Episode:
    """An episode with a way through. `gap` changes only the gate's walls, and any obstacles that would shut it."""
    course, reach = config.course, config.reach
    start = _draw_point(random, course.start)
    episode = Episode(
        start=start,
        yaw=random.uniform(-math.pi, math.pi),
        obstacles=_draw_obstacles(random, config.num_obstacles, start, reach),
        gate_walls=_draw_gate(random, gap, start[0] + reach) if config.use_gate else [],
        fail_ticks=_draw_failures(random, config),
        noise_key=int(random.random() * 2**53),
        payload=draw_payload(config, random),
        goal=course.goal[:2],
    )
    if course.goal[:2] != course.goal[2:]:
        episode = replace(episode, goal=_draw_point(_side_stream(episode.noise_key, _GOAL), course.goal))
    # Walls alone are checked once, by `route`, and a gate alone needs only its width.
    is_plain = not episode.obstacles and (not config.use_gate or gap > config.least_gate)
    if is_plain or _is_open(course, episode, reach, episode.obstacles):
        return episode
    # These draws come last, so that they change nothing else in the episode.
    return replace(episode, obstacles=_open_a_way(random, course, episode, reach))


def draw_informed(config: TransportConfig, episode: Episode) -> NDArray[np.bool_]:
    """[robots]: those that sense the goal. One of them never fails, or the rest would have no way to find it."""
    if config.informed_robots is None:
        return np.ones(config.num_robots, np.bool_)
    order = _side_stream(episode.noise_key, _INFORMED).permutation(config.num_robots).tolist()
    survivor = next(robot for robot in order if episode.fail_ticks[robot] == NEVER)
    order.remove(survivor)
    return np.isin(np.arange(config.num_robots), [survivor, *order][: config.informed_robots])


def draw_biases(config: TransportConfig, episode: Episode) -> NDArray[np.float64]:
    """[robots]: the error in each one's bearings, from -180 to 180 degrees."""
    if not config.bearing_bias:
        return np.zeros(config.num_robots)
    biases = _side_stream(episode.noise_key, _BIASES).normal(0, config.bearing_bias, config.num_robots)
    return (biases + 180) % 360 - 180


def _side_stream(noise_key: int, purpose: int) -> np.random.Generator:
    """Draws from it change nothing else in the episode."""
    return np.random.default_rng([noise_key, purpose])


def draw_payload(config: TransportConfig, random: np.random.Generator) -> Payload:
    ranges = (config.payload_mass, config.ground_friction, config.wheel_traction)
    *draws, direction = random.random(len(ranges) + 1).tolist()
    mass, friction, traction = (
        ends[0] + draw * (ends[-1] - ends[0]) for ends, draw in zip(ranges, draws, strict=True)
    )
    robots = config.num_robots
    if config.payload_shape == "disc":
        radius = arena.payload_radius(robots)
        corners, grips = np.empty(0, np.complex128), np.full(robots, radius + arena.TETHER_LENGTH)
        centroid, gyration = 0j, disc_gyration(radius)
    else:
        corners = outline.random_corners(random) if config.payload_shape == "random" else config.corners
        corners = corners * config.payload_growth
        directions = outline.ring_directions(robots)
        grips = outline.grip_distances(corners, directions, arena.TETHER_LENGTH)
        centroid, gyration = outline.centroid_and_gyration(corners)
    centre_of_mass = centroid + cmath.rect(config.mass_offset, math.tau * direction)
    return Payload(corners, grips, centre_of_mass, mass, mass * gyration, friction, traction)


def disc_gyration(radius: float) -> float:
    """The moment of inertia per kilogram. ARGoS gives a cylinder that of a uniform disc of twice its radius."""
    return (2 * radius) ** 2 / 2


def _draw_obstacles(random: np.random.Generator, count: int, start: Point, reach: float) -> list[Point]:
    placed: list[Point] = []
    while len(placed) < count:
        centre = _draw_centre(random)
        if _has_room(centre, placed, start, reach):
            placed.append(centre)
    return placed


def _is_open(course: Course, episode: Episode, reach: float, obstacles: list[Point]) -> bool:
    if not course.walls:
        return has_way_through(episode.start, reach, obstacles, episode.gate_walls, episode.goal)
    from swarm_sim.route import circle_passes  # Numba is slow to import.

    return circle_passes(course, episode.start, reach, obstacles)


def _open_a_way(random: np.random.Generator, course: Course, episode: Episode, reach: float) -> list[Point]:
    """Places the episode's obstacles one by one, and draws another for each that would shut the way."""
    start, count = episode.start, len(episode.obstacles)
    for attempt in range(LAYOUT_ATTEMPTS if _is_open(course, episode, reach, []) else 0):
        placed: list[Point] = []
        for draw in range(DRAWS_PER_ATTEMPT):
            centre = episode.obstacles[draw] if not attempt and draw < count else _draw_centre(random)
            fits = _has_room(centre, placed, start, reach)
            if fits and _is_open(course, episode, reach, [*placed, centre]):
                placed.append(centre)
                if len(placed) == count:
                    return placed
    scenery = " and this gate" if episode.gate_walls else " among these walls" if course.walls else ""
    remedy = ", or raise gate_min" if episode.gate_walls else ""
    raise ValueError(
        f"no layout with {count} obstacle(s){scenery} leaves a way through for a swarm {2 * reach:.2f} m wide. "
        f"Lower num_obstacles or num_robots{remedy}."
    )


def _draw_point(random: np.random.Generator, region: Rectangle) -> Point:
    return random.uniform(region[0], region[2]), random.uniform(region[1], region[3])


def _draw_centre(random: np.random.Generator) -> Point:
    return random.uniform(*HAZARD_X), random.uniform(-OBSTACLE_Y, OBSTACLE_Y)


def _has_room(centre: Point, placed: list[Point], start: Point, reach: float) -> bool:
    apart = all(math.dist(centre, other) > 2 * OBSTACLE_RADIUS for other in placed)
    return apart and math.dist(centre, start) > reach + OBSTACLE_RADIUS


def _draw_gate(random: np.random.Generator, gap: float, swarm_front: float) -> list[Rectangle]:
    x = random.uniform(max(HAZARD_X[0], swarm_front + GATE_THICKNESS / 2), HAZARD_X[1])
    half_gap = min(gap / 2, HALF_HEIGHT)
    y = random.uniform(-1, 1) * (HALF_HEIGHT - half_gap)
    x0, x1 = x - GATE_THICKNESS / 2, x + GATE_THICKNESS / 2
    return [(x0, -HALF_HEIGHT, x1, y - half_gap), (x0, y + half_gap, x1, HALF_HEIGHT)]


def _draw_failures(random: np.random.Generator, config: TransportConfig) -> list[int]:
    ticks = [NEVER] * config.num_robots
    if config.max_num_robot_failures:
        for robot in random.permutation(config.num_robots)[: config.max_num_robot_failures]:
            if random.random() < config.chance_failure:
                ticks[robot] = int(random.integers(FAILURE_TICKS))
    return ticks
