"""Layouts, against a flood fill of the places where the swarm's outer circle fits."""

import numpy as np
import pytest
from scipy import ndimage

from swarm_sim import Layout, TransportConfig, draw_episode, episode
from swarm_sim.passage import has_way_through

from .scenes import distance_to_anything

CELL = 0.05
GRID = np.stack(np.meshgrid(np.arange(-9.9, 4.6, CELL), np.arange(-4.9, 4.9, CELL), indexing="ij"), axis=-1)
WIDEST = [(2.31, 0), (-1, 1), (-1, -1)]
SETTINGS = [
    {"num_obstacles": 12},
    {"num_obstacles": 6, "use_gate": True, "gate_min": 1.5},
    {"num_robots": 64, "num_obstacles": 2},
    {"num_robots": 64, "num_obstacles": 12, "use_gate": True, "gate_min": 3.75},
    {"num_robots": 16, "num_obstacles": 8, "payload_shape": "random"},
    {"num_robots": 32, "num_obstacles": 3, "payload_shape": "prism", "use_gate": True, "gate_min": 6},
    {"num_obstacles": 12, "payload_shape": WIDEST, "use_gate": True, "gate_min": 5},
]


def floods_to_the_goal(drawn, reach):
    """Twice: for a swarm one cell narrower, which a real way always admits, and one cell wider, which proves one."""
    layout = Layout(drawn.start, np.array(drawn.obstacles), np.array(drawn.gate_walls), 0, 0)
    room, answers = distance_to_anything(layout, GRID), []
    start, goal = (
        tuple(np.rint((np.array(point) - GRID[0, 0]) / CELL).astype(int)) for point in (drawn.start, (4.5, 0))
    )
    for radius in (reach - CELL, reach + CELL):
        regions, _ = ndimage.label(room > radius)
        answers.append(regions[start] == regions[goal])
    return answers


def draws(config, count=25):
    return [draw_episode(config, np.random.default_rng(seed), config.gate_min) for seed in range(count)]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_passage_is_left_in_every_layout_and_open_ones_are_kept(settings, monkeypatch):
    config = TransportConfig(max_num_robot_failures=1, **settings)
    reach, checked = config.ring_radius + 0.085, draws(config)
    monkeypatch.setattr(episode, "has_way_through", lambda *_: True)
    shut = 0
    for kept, first in zip(checked, draws(config), strict=True):
        assert len(kept.obstacles) == config.num_obstacles
        assert floods_to_the_goal(kept, reach)[0]
        for name in ("start", "yaw", "gate_walls", "fail_ticks", "noise_key"):
            assert getattr(kept, name) == getattr(first, name)
        possible, certain = floods_to_the_goal(first, reach)
        assert kept.obstacles == first.obstacles or not certain
        shut += not possible
    assert shut, "some first draws should be shut, or this setting tests nothing"


@pytest.mark.parametrize(("reach", "is_open"), [(0.74, True), (0.76, False)])
def test_passage_needs_a_gap_wider_than_the_swarm(reach, is_open):
    fence = [(-2, y) for y in (-3.75, -1.25, 1.25, 3.75)]  # Its gaps are 1.5 m.
    assert has_way_through((-7, 0), reach, fence, []) is is_open


def test_passage_sees_a_ring_around_the_start_and_ignores_one_elsewhere():
    ring = [(-3 + 1.5 * np.cos(angle), 1.5 * np.sin(angle)) for angle in np.arange(6) * np.pi / 3]
    assert not has_way_through((-3, 0), 0.6, ring, [])
    assert has_way_through((-8, 0), 0.6, ring, [])


def test_passage_refuses_a_gate_that_no_layout_could_open():
    with pytest.raises(ValueError, match=r"no layout .* way through for a swarm 1\.37 m wide"):
        draw_episode(TransportConfig(use_gate=True), np.random.default_rng(0), gap=1.3)
