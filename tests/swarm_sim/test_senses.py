"""Informed robots, lasting biases and the force sensor."""

import numpy as np
import pytest

from swarm_sim import SensorMask, Transport, TransportConfig, drive_to_goal, parallel_env

from .scenes import coast, scene

GOAL_ENTRIES, OTHER_ENTRIES = [0, 1, 6], [2, 3, 4, 5, *range(7, 31)]


def play(worlds=16, steps=30, **settings):
    simulator = Transport(TransportConfig(num_obstacles=3, **settings), worlds)
    actions = np.random.default_rng(0).integers(9, size=(steps, worlds, simulator.robots))
    return [simulator.reset(5), *map(simulator.step, actions)]


def informed(tick):
    return tick.observation[..., GOAL_ENTRIES].any(axis=-1)


@pytest.mark.parametrize("count", [1, 3])
def test_senses_uninformed_robots_lose_the_goal_and_nothing_else(count):
    noise = {"distance_noise": 0.1, "bearing_noise": 3.0, "bearing_bias": 20.0, "max_ticks": 20}
    plain, ticks = play(**noise), play(informed_robots=count, **noise)
    for before, tick in zip(plain, ticks, strict=True):
        knows = informed(tick)
        assert (knows.sum(axis=1) == count).all()
        assert np.array_equal(tick.observation[knows], before.observation[knows])
        assert np.array_equal(tick.observation[..., OTHER_ENTRIES], before.observation[..., OTHER_ENTRIES])
        assert np.array_equal(tick.reward, before.reward)
    assert np.array_equal(informed(ticks[0]), informed(ticks[20]))
    assert not np.array_equal(informed(ticks[20]), informed(ticks[21]))


def test_senses_the_only_informed_robot_is_any_that_never_fails():
    last = play(400, 1, informed_robots=1, max_num_robot_failures=3, chance_failure=1, action_repeat=1001)[-1]
    assert np.array_equal(informed(last), last.alive)
    assert (last.alive.sum(axis=0) > 70).all()


def test_senses_more_informed_robots_than_robots_are_refused():
    with pytest.raises(ValueError, match=r"informed_robots \(5\) cannot exceed num_robots \(4\)"):
        TransportConfig(informed_robots=5)


def bearing_errors(tick):
    targets = np.stack([tick.goal, tick.payload[:, :2]], axis=1)[:, None] - tick.robot_states[:, :, None, :2]
    true = np.angle(targets @ [1, 1j]) - tick.headings[..., None]
    return (tick.observation[..., [1, 5]] - np.degrees(true) + 180) % 360 - 180


def test_senses_bearings_are_exact_to_single_precision():
    simulator = Transport(TransportConfig(), 500)
    seen, state = simulator.reset(0).observation[..., 1], simulator.state()
    true = np.arctan2(-state["robot.y"], 4.5 - state["robot.x"]) - state["robot.heading"]
    assert seen == pytest.approx((np.degrees(true) + 180) % 360 - 180, rel=1e-7)


def test_senses_a_bias_lasts_for_the_episode_and_turns_both_bearings():
    biased = play(500, 11, max_ticks=10, bearing_bias=30.0)
    turned = np.array([bearing_errors(tick) for tick in biased])
    assert np.array_equal(biased[0].robot_states, play(500, 0)[0].robot_states)
    assert np.abs(biased[0].observation[..., 5]).max() < 1e-3, "the first reading must not give the bias away"
    assert np.abs(turned[:11] - turned[0, ..., :1]).max() < 0.01
    assert turned[0].std() == pytest.approx(30, rel=0.05)
    assert np.abs(np.corrcoef([*turned[0, ..., 0].T, turned[11, :, 0, 0]]) - np.eye(5)).max() < 0.15
    assert max(np.abs(tick.observation[..., [1, 5]]).max() for tick in biased) <= 180


@pytest.mark.parametrize("traction", [15.0, 40.0])
def test_senses_the_net_force_gives_the_payload_its_momentum(traction):
    config = TransportConfig(force_sensor=True, payload_mass=2000, ground_friction=0.01, wheel_traction=traction)
    simulator = Transport(config, 1, continuous=True)
    simulator.reset(0)
    simulator.place(0, payload=(0, 0, 0.3), headings=[np.pi / 2] * 4, wheels=[[10, 10]] * 4)
    ticks = [simulator.step(np.zeros((1, 4, 2))) for _ in range(12)]
    momentum = 2000 * np.concatenate([simulator.state()[f"world.end_v{axis}"] for axis in "xy"])
    impulse = 0.1 * sum(tick.net_force[0] for tick in ticks)
    assert impulse == pytest.approx(momentum, abs=0.05)


@pytest.mark.parametrize("traction", [15.0, 40.0])
def test_senses_a_stalled_robot_feels_its_whole_traction_along_its_heading(traction):
    settings = {"force_sensor": True, "ground_friction": 1000, "wheel_traction": traction}
    simulator, _ = scene(headings=[0.3, 1, 2, -2], wheels=[[10], [10], [-10], [10]], **settings)
    felt = coast(simulator, 60).observation[0, :, 31:]
    assert felt / traction == pytest.approx(np.array([[1, 0], [1, 0], [-1, 0], [1, 0]]), abs=0.02)


def test_senses_forces_add_up_to_the_net_force_and_change_nothing_else():
    settings = {"action_repeat": 20, "max_num_robot_failures": 2, "chance_failure": 1, "proximity_noise": 0.1}
    plain, ticks = play(**settings), play(force_sensor=True, **settings)
    for before, tick in zip(plain, ticks, strict=True):
        forces = tick.observation[..., 31:] @ [1, 1j]
        assert (forces * np.exp(1j * tick.headings)).sum(axis=1) == pytest.approx(tick.net_force @ [1, 1j], abs=1e-3)
        assert not forces[~tick.alive].any()
        assert np.array_equal(tick.observation[..., :31], before.observation)
        assert np.array_equal(tick.reward, before.reward)
    assert np.abs(forces).max() > 10
    assert not tick.alive.all()
    hidden = SensorMask.of(TransportConfig(force_sensor=True)).hides(tick.observation)
    assert np.array_equal(hidden, SensorMask.of(TransportConfig()).hides(before.observation))


def test_senses_the_script_leaves_uninformed_robots_idle():
    config = TransportConfig(informed_robots=2, force_sensor=True, action_repeat=20)
    simulator = Transport(config, 8)
    tick = simulator.reset(0)
    for _ in range(10):
        tick = simulator.step(drive_to_goal(tick.observation, config))
    assert np.array_equal(tick.observation[..., 2:4].any(axis=-1), informed(tick))


def test_senses_pettingzoo_spaces_hold_the_forces():
    env = parallel_env(force_sensor=True, action_repeat=50)
    env.reset(seed=0)
    observations = env.step(dict.fromkeys(env.agents, 0))[0]
    assert all(env.observation_space(agent).contains(seen) and seen[31] < -1 for agent, seen in observations.items())
