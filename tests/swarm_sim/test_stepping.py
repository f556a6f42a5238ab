import math

import numpy as np
import pytest

from swarm_sim import Transport, TransportConfig

from .scenes import coast, random_actions, scene


def test_stepping_observation_entries():
    _, tick = scene((-0.091, -3, 0), headings=[math.pi / 2, 0, 0, 0], wheels=[3, -4])
    # Robot 0 is at (0.5, -3) and faces +y, so the goal is ahead and to its right, and the payload to its left.
    expected = [5, -math.degrees(math.atan2(4, 3)), 3, -4, 0.591, 90, math.hypot(4.591, 3)]
    np.testing.assert_allclose(tick.observation[0, 0, :7], expected, rtol=1e-6)
    np.testing.assert_allclose(
        tick.robot_states[0, :, :2], [(0.5, -3), (-0.091, -2.409), (-0.682, -3), (-0.091, -3.591)], atol=1e-6
    )


def test_stepping_straight_behind_is_plus_180():
    assert scene()[1].observation[0, 0, 5] == 180


@pytest.mark.parametrize(
    ("heading", "wheels", "reward"),
    [(0, 10, -1), (math.pi, 10, -3), (math.pi / 3, 10, -1.5), (0, 0, -2), (0, 0.05, -2)],
)
def test_stepping_reward_follows_the_direction_of_motion(heading, wheels, reward):
    sim, _ = scene(headings=heading, wheels=wheels)
    np.testing.assert_allclose(coast(sim, 30).reward, reward, atol=0.05)


def test_stepping_reward_loses_each_robots_own_proximity():
    sim, _ = scene((9, 0, 0), max_ticks=2)
    first, last = coast(sim), coast(sim)
    proximity = first.observation[0, :, 7:].sum(axis=1)
    assert proximity[0] > proximity[1] > proximity[2] == 0
    np.testing.assert_allclose(first.reward[0], -2 - proximity, rtol=1e-6)
    np.testing.assert_allclose(last.reward[0], -proximity, rtol=1e-6)


@pytest.mark.parametrize(("max_ticks", "success"), [(1, False), (2, True), (3, True)])
def test_stepping_ends_by_success_or_by_time_but_never_both(max_ticks, success):
    sim, _ = scene((2.498, 0, 0), wheels=10, max_ticks=max_ticks, action_repeat=10)
    tick = coast(sim)
    assert (tick.terminated[0], tick.truncated[0], tick.ticks[0]) == (success, not success, min(max_ticks, 2))
    assert (tick.observation[0, 0, 6] < 2) == success
    np.testing.assert_allclose(tick.reward, -1 if success else 0)


@pytest.mark.parametrize("continuous", [False, True])
def test_stepping_action_repeat_equals_single_ticks(continuous):
    settings = {"num_obstacles": 6, "max_num_robot_failures": 2, "chance_failure": 1, "max_ticks": 500}
    repeated = Transport(TransportConfig(action_repeat=7, **settings), 16, continuous=continuous)
    single = Transport(TransportConfig(**settings), 16, continuous=continuous)
    repeated.reset(0)
    single.reset(0)
    rng = np.random.default_rng(0)
    for count in [7] * 71 + [3]:
        actions = random_actions(single, rng)
        whole, parts = repeated.step(actions), [single.step(actions) for _ in range(count)]
        assert (whole.ticks == count).all()
        for name in ("observation", "alive", "terminated", "truncated", "last_turn", "robot_states", "payload"):
            np.testing.assert_array_equal(getattr(whole, name), getattr(parts[-1], name))
        np.testing.assert_array_equal(whole.first_turn, parts[0].last_turn)
        np.testing.assert_allclose(whole.reward, sum(part.reward for part in parts), rtol=1e-5)
    assert whole.truncated.all()
    assert not whole.alive.all()


def test_stepping_turn_is_the_change_of_yaw_across_the_wrap():
    sim, after = scene((-5, 0, math.pi - 1e-3), headings=np.arange(4) * math.pi / 2 - math.pi / 2, wheels=10)
    while after.payload[0, 2] > 0:
        before, after = after, coast(sim)
    assert after.last_turn[0] == pytest.approx(after.payload[0, 2] - before.payload[0, 2] + math.tau, abs=1e-6)


def test_stepping_a_failed_robot_lets_go_and_stops():
    sim, _ = scene(wheels=10, fail_ticks=[-1, -1, 5, -1], prox_filter_angle_deg=0)
    last = coast(sim, 5)
    assert last.alive.all()
    assert coast(sim).alive[0].tolist() == [True, True, False, True]
    stopped, later = coast(sim), coast(sim, 200)
    np.testing.assert_allclose(stopped.robot_states[0, 2, :2], last.robot_states[0, 2, :2], atol=2e-3)
    np.testing.assert_array_equal(later.robot_states[0, 2], [*stopped.robot_states[0, 2, :2], 0, 0])
    assert later.reward[0, 2] == 0
    assert not later.observation[0, 2, 2:4].any()
    assert not later.observation[0, 2, 7:].any()
    assert later.robot_states[0, 1, 2] == pytest.approx(0.1, rel=1e-3)
