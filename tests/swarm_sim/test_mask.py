import math

import numpy as np
import pytest

from swarm_sim import SensorMask, Transport, TransportConfig, drive_to_goal

STAR = [[0.8, 0], [0.25, 0.25], [0, 0.8], [-0.25, 0.25], [-0.8, 0], [-0.25, -0.25], [0, -0.8], [0.25, -0.25]]
TEAMS = [("disc", 2), ("disc", 16), ("disc", 64), ("prism", 4), ("prism", 32), ("wedge", 16), (STAR, 12)]
TEAMS += [("random", 4), ("random", 20)]


def readings(config, place, obstacles):
    """The simulator's masked observations of that scene, and the raw ones, for many headings."""
    both = []
    for each in (config, config.model_copy(update={"prox_filter_angle_deg": 0})):
        simulator, rng = Transport(each, 12), np.random.default_rng(0)
        simulator.reset(0)
        for world in range(simulator.worlds):
            headings = rng.uniform(-math.pi, math.pi, config.num_robots)
            tick = simulator.place(world, payload=(*place, world), headings=headings, obstacles=obstacles)
        both.append(tick.observation)
    return both


@pytest.mark.parametrize(("shape", "robots"), TEAMS)
def test_mask_hides_the_whole_team_given_only_raw_readings(shape, robots):
    config = TransportConfig(num_robots=robots, payload_shape=shape)
    _, raw = readings(config, (0, 0), None)
    assert raw[..., 7:].any()
    assert not (raw[..., 7:] * ~SensorMask.of(config).hides(raw)).any()


@pytest.mark.parametrize(("shape", "robots"), TEAMS)
def test_mask_in_the_simulator_is_the_rule_on_raw_readings(shape, robots):
    config = TransportConfig(num_robots=robots, payload_shape=shape, num_obstacles=1)
    masked, raw = readings(config, (0, 0), [(config.ring_radius + 0.6, 0)])
    assert masked[..., 7:].any()
    np.testing.assert_array_equal(masked[..., 7:], raw[..., 7:] * ~SensorMask.of(config).hides(raw))


@pytest.mark.parametrize(
    "errors", [{"bearing_bias": 55}, {"bearing_noise": 10}, {"distance_noise": 0.05}, {"proximity_noise": 0.3}]
)
def test_mask_needs_nothing_but_what_a_robot_senses_wrongly(errors):
    config = TransportConfig(num_robots=16, num_obstacles=1, **errors)
    masked, raw = readings(config, (0, 0), [(config.ring_radius + 0.6, 0)])
    assert masked[..., 7:].any()
    np.testing.assert_array_equal(masked[..., :7], raw[..., :7])
    np.testing.assert_array_equal(masked[..., 7:], raw[..., 7:] * ~SensorMask.of(config).hides(raw))


def test_mask_hides_the_team_from_a_biased_robot():
    masked, raw = readings(TransportConfig(num_robots=16, bearing_bias=55), (0, 0), None)
    assert raw[..., 7:].any()
    assert not masked[..., 7:].any()


@pytest.mark.parametrize("robots", [4, 16, 32])
def test_mask_leaves_a_wall_that_a_robot_touches(robots):
    config = TransportConfig(num_robots=robots)
    simulator = Transport(config, 1)
    simulator.reset(0)
    tick = simulator.place(0, payload=(9.9 - 0.085 - config.ring_radius, 0, 0))
    assert tick.observation[0, 0, 7:].max() == 1


def test_mask_leaves_an_obstacle_beside_the_team():
    """A foot-bot faces the payload, and its sensor at 82.5 degrees meets something 0.5 m or 0.05 m away."""
    observation = np.zeros((2, 31))
    observation[:, 4], observation[:, 7 + 5] = 0.6, (0.0100527 / 0.5, 0.0100527 / 0.05)
    assert SensorMask.of(TransportConfig()).hides(observation)[:, 5].tolist() == [False, True]


def scripted_return(**settings):
    config = TransportConfig(action_repeat=20, **settings)
    simulator, total = Transport(config, 1), 0.0
    simulator.reset(0)
    tick = simulator.place(0, payload=(-7, 0, 0.3), headings=np.zeros(config.num_robots))
    while not tick.terminated[0]:
        tick = simulator.step(drive_to_goal(tick.observation, config))
        total += tick.reward.mean()
    return total


def test_mask_gives_every_team_the_same_return_for_a_trip():
    four = scripted_return()
    for settings in ({"num_robots": 16}, {"num_robots": 32}, {"num_robots": 16, "payload_shape": "prism"}):
        assert scripted_return(**settings) == pytest.approx(four, rel=0.02)
    assert scripted_return(num_robots=32, prox_filter_angle_deg=60) < 3 * four
