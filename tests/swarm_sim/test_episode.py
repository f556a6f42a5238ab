import numpy as np
import pytest

from swarm_sim import Transport, TransportConfig

from .scenes import coast, distance_to_anything, distance_to_scenery, scene


@pytest.mark.parametrize("robots", [2, 4, 21, 22, 64])
def test_episode_starts_clear_at_rest_and_facing_in(robots):
    sim = Transport(TransportConfig(num_robots=robots, num_obstacles=12, use_gate=True), 200)
    tick = sim.reset(0)
    assert not tick.observation[..., 2:4].any()
    np.testing.assert_allclose(tick.observation[..., 5], 0, atol=1e-6)
    assert np.linalg.norm(tick.robot_states[:, 0] - tick.robot_states[:, 1], axis=-1).min() > 0.17
    for world in range(sim.worlds):
        layout = sim.layout(world)
        assert (layout.ring_radius == 0.6) == (robots <= 21)
        assert distance_to_anything(layout, np.array(layout.start)) > layout.ring_radius + 0.085
        assert layout.gate_walls[1, 1] - layout.gate_walls[0, 3] == pytest.approx(4)


def test_episode_draws_fill_their_ranges():
    sim = Transport(TransportConfig(num_obstacles=2, use_gate=True), 1000)
    starts = sim.reset(0).payload
    layouts = [sim.layout(world) for world in range(sim.worlds)]
    obstacles = np.concatenate([layout.obstacles for layout in layouts])
    gaps = np.array([(layout.gate_walls[0, 0] + 0.25, layout.gate_walls[0, 3] + 2) for layout in layouts])
    for drawn, low, high in [
        (starts, (-9.1, -4.1, -np.pi), (-5.9, 4.1, np.pi)),
        (obstacles, (-5, -4.5), (0, 4.5)),
        (gaps, (-5, -2.9), (0, 2.9)),
    ]:
        np.testing.assert_allclose(drawn.min(axis=0), np.add(low, 0.04), atol=0.04)
        np.testing.assert_allclose(drawn.max(axis=0), np.add(high, -0.04), atol=0.04)


def test_episode_failures_follow_their_limit_and_chance():
    config = TransportConfig(max_num_robot_failures=2, chance_failure=0.25, action_repeat=500)
    sim = Transport(config, 400, continuous=True)
    assert sim.reset(0).alive.all()
    halfway, done, later = (~coast(sim).alive for _ in range(3))
    assert done.sum(axis=1).max() == 2
    np.testing.assert_allclose(done.mean(axis=0), 2 * 0.25 / 4, atol=0.05)
    assert halfway.sum() / done.sum() == pytest.approx(0.5, abs=0.1)
    np.testing.assert_array_equal(later, done)


@pytest.mark.parametrize(
    ("scenery", "blocked"),
    [
        ({}, False),
        ({"obstacles": [(-2, 1.18)]}, True),
        ({"obstacles": [(-2, 1.19)]}, False),
        ({"obstacles": [(3.68, 0)]}, True),
        ({"obstacles": [(3.69, 0)]}, False),
        ({"gate_walls": [(-2, -4.9, -1.5, -0.69), (-2, 0.69, -1.5, 4.9)]}, False),
        ({"gate_walls": [(-2, -4.9, -1.5, -0.68), (-2, 3, -1.5, 4.9)]}, True),
        ({"gate_walls": [(-2, -4.9, -1.5, 2), (-2, 4, -1.5, 4.9)]}, True),
    ],
)
def test_layout_blocked_in_worked_cases(scenery, blocked):
    assert scene(**scenery)[0].layout(0).blocked is blocked


def test_layout_blocked_matches_walking_the_line():
    sim = Transport(TransportConfig(num_obstacles=1, use_gate=True), 200)
    sim.reset(0)
    for layout in map(sim.layout, range(sim.worlds)):
        line = np.linspace(layout.start, (4.5, 0), 3000)
        before_success = line[np.linalg.norm(line - (4.5, 0), axis=1) >= 2]
        assert layout.blocked == (distance_to_scenery(layout, before_success).min() <= 0.685)
