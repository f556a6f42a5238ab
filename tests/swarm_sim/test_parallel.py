import sys

import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

from swarm_sim import TransportConfig, drive_to_goal, parallel_env

FAILURES = {"max_num_robot_failures": 3, "chance_failure": 1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("failures", [{}, FAILURES], ids=["sound", "failing"])
def test_parallel_passes_pettingzoos_own_tests(continuous, failures):
    def make():
        return parallel_env(continuous=continuous, num_obstacles=2, max_ticks=1200, action_repeat=10, **failures)

    parallel_api_test(make())
    parallel_seed_test(make)


def test_parallel_tells_failure_from_success():
    config = TransportConfig(action_repeat=10, **FAILURES)
    env, endings = parallel_env(config), []
    observations, _ = env.reset(seed=0)
    while env.agents:
        actions = {agent: drive_to_goal(observations[agent], config) for agent in env.agents}
        observations, _, terminated, truncated, infos = env.step(actions)
        assert all(env.observation_space(agent).contains(seen) for agent, seen in observations.items())
        assert not any(truncated.values())
        endings += [infos[agent] for agent in terminated if terminated[agent]]
    assert endings == [{"success": False, "failed": True}] * 3 + [{"success": True, "failed": False}]


def test_parallel_unseeded_resets_follow_the_last_seed():
    env = parallel_env()
    first, second, first_again, second_again = (env.reset(seed)[0]["robot_0"] for seed in (1, None, 1, None))
    np.testing.assert_array_equal([first, second], [first_again, second_again])
    assert (first != second).any()
    assert (first != env.reset(1, {"held_out": True})[0]["robot_0"]).any()


def test_parallel_settings_override_a_composed_config():
    class Composed(TransportConfig):
        learning_rate: float = 0.1

    env = parallel_env(Composed(num_robots=3, options_per_action=5), num_robots=6)
    assert (len(env.possible_agents), env.action_space("robot_5").n) == (6, 25)
    with pytest.raises(ValueError, match="num_robots"):
        parallel_env(Composed(), num_robots=1)


def test_parallel_mistakes_are_named():
    env = parallel_env(num_robots=2, max_ticks=1)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="robot_1"):
        env.step({"robot_0": 0})
    assert all(env.step({"robot_0": 0, "robot_1": 0})[3].values())
    with pytest.raises(RuntimeError, match="reset"):
        env.step({})


def test_parallel_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install './packages/swarm-sim\[pettingzoo\]'"):
        parallel_env()
