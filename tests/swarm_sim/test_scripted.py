import numpy as np
import pytest

from swarm_sim import Script, Transport, TransportConfig, drive_to_goal

from .scenes import success_rate, wall_with_gap


def time_over_minimum(worlds, continuous=False, **settings):
    """Ticks to success, over the ticks that the distance takes at full speed."""
    config = TransportConfig(**settings)
    sim = Transport(config, worlds, continuous=continuous)
    tick = sim.reset(0, held_out=True)
    minimum = (tick.observation[:, 0, 6] - 2) / 0.01
    running, ticks = np.ones(worlds, bool), np.zeros(worlds)
    while running.any():
        tick = sim.step(drive_to_goal(tick.observation, config, continuous=continuous), active=running)
        assert not tick.truncated[running].any()
        ticks[running] += tick.ticks[running]
        running &= ~tick.terminated
    return (ticks / minimum).max()


@pytest.mark.parametrize("action_repeat", [1, 10])
@pytest.mark.parametrize(("continuous", "limit"), [(False, 1.16), (True, 1.05)])
def test_scripted_solves_the_open_arena_near_the_minimum_time(action_repeat, continuous, limit):
    assert time_over_minimum(50, continuous, action_repeat=action_repeat) < limit


@pytest.mark.parametrize(
    "settings",
    [
        {"num_robots": 2},
        {"num_robots": 64},
        {"options_per_action": 5},
        {"max_num_robot_failures": 3, "chance_failure": 1},
        {"continuous": True, "min_max_action": 0.1},
    ],
)
def test_scripted_solves_other_swarms(settings):
    assert time_over_minimum(5, action_repeat=5, **settings) < 1.25


def test_scripted_acts_on_one_robots_observation():
    config = TransportConfig()
    observation = Transport(config, 3).reset(0).observation
    assert drive_to_goal(observation[1, 2], config) == drive_to_goal(observation, config)[1, 2]
    with pytest.raises(ValueError, match="31 entries"):
        drive_to_goal(observation[..., :7], config)


NEAR = {"start_x": (-3, -1), "start_y": (-2.5, 2.5), "goal_radius": 0.5}


@pytest.mark.parametrize(
    "settings",
    [
        {"payload_shape": "bar", "walls": wall_with_gap(2, 0.9), **NEAR},
        {"payload_shape": "bar", "walls": wall_with_gap(1, 1.5, y=1.5), **NEAR},
        {"walls": [(-3, 2.5, -0.5, 2.5), (-0.5, 2.5, -0.5, -2.5), (-0.5, -2.5, -3, -2.5)]},
        {"informed_robots": 1, "force_sensor": True},
    ],
)
def test_scripted_baseline_solves_easy_tasks_that_stop_the_plain_drive(settings):
    config = TransportConfig(action_repeat=20, **settings)
    assert success_rate(config, Script.of(config).act) > success_rate(config, drive_to_goal) + 0.3


def test_scripted_baseline_is_the_plain_drive_among_obstacles_and_a_wide_gate():
    assert Script.of(TransportConfig(num_obstacles=4, use_gate=True, payload_shape="prism")) == Script()


@pytest.mark.parametrize(("script", "message"), [(Script(follow=1), "force_sensor"), (Script(align=1), "polygon")])
def test_scripted_refuses_a_behaviour_that_the_task_cannot_use(script, message):
    with pytest.raises(ValueError, match=message):
        script.act(np.ones((4, 31)), TransportConfig())
