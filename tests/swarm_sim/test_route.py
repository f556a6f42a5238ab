"""Ways round walls, against geometry worked out by hand, and the reward for following them."""

import math

import numpy as np
import pytest
from scipy import ndimage

from swarm_sim import Transport, TransportConfig, check_feasible
from swarm_sim.route import distances_to_goal

from .scenes import coast, distance_to_anything, scene, wall_with_gap

TRAP = [(-3, 2, 0, 2), (0, 2, 0, -2), (0, -2, -3, -2)]


def bend(width):
    """A corridor that leads east, turns north at a right angle and opens."""
    outer, inner = width / 2 + 0.1, -1.5
    south, north, west, east = inner - outer, inner + outer, -outer, outer
    return [
        *[(-3, -5, -3, south), (-3, south, east, south), (east, south, east, 1.2)],
        *[(-3, 5, -3, north), (-3, north, west, north), (west, north, west, 1.2)],
    ]


@pytest.mark.parametrize(
    ("shape", "walls", "is_open"),
    [
        ("disc", wall_with_gap(0, 1.6), True),
        ("disc", wall_with_gap(0, 1.3), False),
        ("random", wall_with_gap(0, 1.6), False),
        ("bar", wall_with_gap(0, 0.9, y=1.03), True),
        ("bar", wall_with_gap(0, 0.28), False),
        # No strip this narrow holds the T, so it must hook through one arm at a time.
        ("tee", wall_with_gap(0, 1.6), True),
        ("tee", wall_with_gap(0, 0.9), False),
        # A rod turns a corner only if it is shorter than 2 sqrt(2) widths, less twice its own thickness.
        ("bar", bend(1.7), True),
        ("bar", bend(1.2), False),
    ],
)
def test_route_lets_through_what_can_pass(shape, walls, is_open):
    config = TransportConfig(payload_shape=shape, walls=walls)
    if is_open:
        assert np.isfinite(distances_to_goal(config)[25, 49]).all()
        return
    for attempt in (lambda: Transport(config, 1), lambda: check_feasible(config, continuous=False)):
        with pytest.raises(ValueError, match="walls: they leave no way"):
            attempt()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"walls": [(0, -1, 0, 1), (12, -5, 12, 1)]}, "wall 1 lies outside the arena"),
        ({"walls": [(4.5, -1, 4.5, 1)], "goal_radius": 0.2}, "no room in the goal"),
    ],
)
def test_route_names_a_misplaced_wall(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Transport(TransportConfig(**settings), 1)


def test_route_is_as_long_as_a_string_round_the_wall():
    distances = distances_to_goal(TransportConfig(walls=[(0, -2, 0, 2)], goal_x=4, goal_radius=0.5))
    radius, direct = 0.685 + 0.1 + 0.05, math.hypot(4, 2)
    arc = radius * (math.atan2(2, 4) + math.asin(radius / direct))
    assert distances[59, 49, 0] == pytest.approx(2 * (math.sqrt(direct**2 - radius**2) + arc) - 0.5, rel=0.05)
    assert distances[179, 49, 0] == pytest.approx(3.5, abs=0.01)


def test_route_reward_is_the_speed_towards_the_goal():
    def reward(wheels, heading, **settings):
        sim, _ = scene(headings=heading, wheels=wheels, **settings)
        return float(np.mean([coast(sim).reward[0, 0] for _ in range(100)][50:])) + 2

    assert reward(2, 0) == pytest.approx(1, abs=0.01)
    for wheels, heading, expected in [(2, 0, 0.2), (10, 0, 1), (10, math.pi, -1), (10, math.pi / 3, 0.45)]:
        assert reward(wheels, heading, progress_reward="path") == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("heading", "expected"), [(math.pi, 0.9), (0, -0.9)])
def test_route_reward_leads_out_of_a_trap(heading, expected):
    settings = {"walls": TRAP, "progress_reward": "path", "proximity_penalty": 0}
    sim, _ = scene((-1.6, 1, 0), headings=heading, wheels=10, **settings)
    coast(sim, 20)
    assert coast(sim).reward[0] + 2 == pytest.approx(expected, abs=0.15)


def test_route_reward_pays_for_turning_a_bar_towards_a_gap():
    def earned(direction):
        settings = {"payload_shape": "bar", "walls": wall_with_gap(0, 0.9, y=1.03), "progress_reward": "path"}
        sim, _ = scene((-2, 1, 1), proximity_penalty=0, **settings)
        tangents = 1 + direction * math.pi / 2 + np.arange(4) * math.pi / 2
        sim.place(0, headings=tangents, wheels=[[10, 10], [1.5, 1.5]] * 2)
        return sum(coast(sim).reward[0, 0] + 2 for _ in range(30))

    assert earned(-1) > 5 > -5 > earned(1)


def test_route_proximity_penalty_weighs_the_readings():
    sim, _ = scene((9.1, 0, 0), proximity_penalty=0.25)
    tick = coast(sim)
    assert tick.observation[0, 0, 7:].sum() > 0.3
    assert tick.reward[0] == pytest.approx(-2 - 0.25 * tick.observation[0, :, 7:].sum(axis=1))


def test_route_obstacles_never_shut_the_way_between_walls():
    config = TransportConfig(walls=wall_with_gap(-2, 1.8, y=2), num_obstacles=6)
    sim = Transport(config, 20)
    sim.reset(0)
    grid = np.stack(np.meshgrid(np.arange(-9.9, 4.6, 0.05), np.arange(-4.9, 4.9, 0.05), indexing="ij"), axis=-1)
    for layout in map(sim.layout, range(20)):
        regions, _ = ndimage.label(distance_to_anything(layout, grid) > 0.66)
        start, goal = (tuple(np.rint((point - grid[0, 0]) / 0.05).astype(int)) for point in (layout.start, (4.5, 0)))
        assert regions[start] == regions[goal] != 0
    with pytest.raises(ValueError, match=r"no way from the start to the goal for a swarm 3\.38 m wide"):
        Transport(TransportConfig(payload_shape="bar", walls=wall_with_gap(0, 0.9, y=1.03), num_obstacles=1), 1)


@pytest.mark.parametrize("obstacles", [0, 1])
@pytest.mark.parametrize(
    "course",
    [
        {"walls": [(2, -1, 2, 1)], "start_y": 4.21},
        {"walls": [(-9, 0.8, -7.5, 0.8), (-9, -0.8, -7.5, -0.8)], "start_x": (-9.2, -5.9), "start_y": 0},
    ],
    ids=["by the edge", "in a tight corridor"],
)
def test_route_leads_from_every_start_that_fits(course, obstacles):
    sim = Transport(TransportConfig(num_obstacles=obstacles, **course), 8)
    sim.reset(0)
    assert [len(sim.layout(world).obstacles) for world in range(8)] == [obstacles] * 8
