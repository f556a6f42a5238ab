"""examples/argos in real ARGoS, with the built-in simulator as the reference. These skip without `argos3`."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ks_2samp

from runkit import read_metrics
from swarm_sim import FIRST_RAY, Transport, TransportConfig, drive_to_goal
from swarm_sim.passage import has_way_through
from swarm_zmq import EventKind, TrainerEnd

from .fake_argos import PATIENCE

pytestmark = pytest.mark.skipif(not shutil.which("argos3"), reason="needs ARGoS 3 and libzmq")

EXAMPLE = Path(__file__).parents[2] / "examples" / "argos"
BEARINGS, DISTANCES, WHEELS, YAW = [1, 5], [0, 4, 6], [2, 3], 5


@pytest.fixture(scope="module")
def argos(tmp_path_factory):
    """`with argos(**settings) as process` runs the example."""
    build = tmp_path_factory.mktemp("argos")
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", build, "-DCMAKE_CXX_FLAGS=-Werror"], check=True, timeout=120)
    subprocess.run(["cmake", "--build", build], check=True, timeout=600)

    @contextmanager
    def start(arena=lambda text: text, **settings):
        Path("arena.argos").write_text(arena((build / "transport.argos").read_text()))
        variables = os.environ | {f"SWARM_{name.upper()}": str(value) for name, value in settings.items()}
        command = ["argos3", "--no-color", "-c", "arena.argos"]
        with subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def play(argos, policy=lambda state, tick: 0, **settings):
    """Each episode's states and the actions that they got."""
    episodes, states, actions = [], [], []
    with TrainerEnd([0], timeout=PATIENCE) as end, argos(port=end.ports[0], **settings) as process:
        assert end.receive()[0].kind is EventKind.HANDSHAKE
        while state := end.receive()[0].state:
            actions.append(np.zeros((len(state.poses), 3), np.float32) + policy(state, len(states)))
            states.append(state)
            end.reply(0, actions[-1])
            if state.episode_done:
                episodes.append((states, actions[:-1]))
                states, actions = [], []
        assert end.worlds[0].finished
        output, _ = process.communicate(timeout=PATIENCE)
    reached = sum(states[-1].reached_goal for states, _ in episodes)
    assert (process.returncode, f"{reached} of {len(episodes)} episodes reached the goal" in output) == (0, True)
    return episodes


def scripted(state, tick):
    increments = drive_to_goal(state.observations, TransportConfig(min_max_action=0.1), continuous=True)
    return np.pad(increments, [(0, 0), (0, 1)])


def degrees_apart(a, b):
    return np.abs((a - b + 180) % 360 - 180)


@pytest.mark.parametrize("robots", [2, 4, 16, 32])
def test_argos_example_plays_the_built_in_simulators_task(argos, robots):
    """Both get the same start and actions. In the second episode, nothing of the first may be left."""
    _, (states, actions) = play(argos, scripted, robots=robots, episodes=2)
    config = TransportConfig(num_robots=robots, prox_filter_angle_deg=0)
    ours = Transport(config, 1, continuous=True)
    ours.reset(0)
    headings = np.radians(states[0].poses[:, YAW])
    ours.place(0, payload=(*states[0].payload[:2], np.radians(states[0].payload[YAW])), headings=headings)
    assert (states[-1].reached_goal, states[0].observations[:, WHEELS].any()) == (True, False)
    assert states[-1].observations[0, 6] < 2 < states[-2].observations[0, 6]
    assert not states[-1].rewards.any()

    ticks = [ours.step(action[None, :, :2]) for action in actions[:300]]
    expected = np.concatenate([tick.observation for tick in ticks])
    found = np.array([state.observations for state in states[1:301]])
    np.testing.assert_allclose(found[..., WHEELS], expected[..., WHEELS], atol=1e-4)
    np.testing.assert_allclose(found[..., DISTANCES], expected[..., DISTANCES], atol=0.15)
    assert degrees_apart(found[:50, :, BEARINGS], expected[:50, :, BEARINGS]).mean() < 2
    # A stock foot-bot would read 0 beyond 0.1 m, where the reading is under 0.1.
    far = (expected[0, :, FIRST_RAY:] > 0.011) & (expected[0, :, FIRST_RAY:] < 0.1)
    np.testing.assert_allclose(found[0, :, FIRST_RAY:][far], expected[0, :, FIRST_RAY:][far], rtol=0.1)
    assert far.any() or robots != 4
    rewards = [tick.reward[0] + tick.observation[0, :, FIRST_RAY:].sum(axis=1) for tick in ticks[200:]]
    np.testing.assert_allclose([state.rewards for state in states[201:301]], rewards, atol=0.02)


def test_argos_example_applies_an_action_on_the_very_next_tick(argos):
    [(states, _)] = play(argos, lambda state, tick: [-1, 1, 0] if tick == 2 else 0, episodes=1, max_ticks=4)
    turns = degrees_apart(*np.array([[s.poses[0, YAW] for s in each] for each in (states[1:], states[:-1])]))
    one_tick = np.degrees(0.02 * 0.1 / 0.14)
    np.testing.assert_allclose(turns, [0, 0, one_tick, one_tick], atol=0.1)
    assert (states[-1].episode_done, states[-1].reached_goal) == (True, False)


@pytest.mark.parametrize(("robots", "obstacles"), [(4, 12), (32, 4)])
def test_argos_example_draws_starts_and_obstacles_as_the_built_in_simulator_does(argos, robots, obstacles):
    count, config = 300, TransportConfig(num_robots=robots, num_obstacles=obstacles)
    episodes = play(argos, robots=robots, obstacles=obstacles, episodes=count, max_ticks=1)
    firsts = [states[0] for states, _ in episodes]
    ours = Transport(config, count)
    starts = ours.reset(0).payload
    expected = np.c_[starts[:, :2], np.degrees(starts[:, 2]), [ours.layout(w).obstacles[-1] for w in range(count)]]
    found = np.array([[*state.payload[[0, 1, YAW]], *state.obstacles[-1]] for state in firsts])
    assert ks_2samp(found, expected).pvalue.min() > 1e-3
    np.testing.assert_allclose(np.ptp(found, axis=0), np.ptp(expected, axis=0), rtol=0.03)
    reach = config.ring_radius + 0.085
    assert all(has_way_through(tuple(state.payload[:2]), reach, state.obstacles.tolist(), []) for state in firsts)


def test_argos_example_repeats_a_seed(argos):
    first, again, other = (
        np.array([states[-1].payload for states, _ in play(argos, scripted, seed=seed, episodes=3, max_ticks=50)])
        for seed in (7, 7, 8)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.isin(first[:, 0], other[:, 0]).any()


def test_argos_example_leaves_behind_a_robot_that_lets_go(argos):
    def policy(state, tick):
        actions = scripted(state, tick)
        actions[np.argmin(state.poses[:, 0]), 2] = tick == 5
        return actions

    [(states, _)] = play(argos, policy, episodes=1, max_ticks=400)
    failed = states[-1].failures == 1
    assert (failed.sum(), states[-1].observations[failed][:, WHEELS].any()) == (1, False)
    np.testing.assert_array_equal(states[-1].observations[:, 4] > 1, failed)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"robots": 65}, 'robots (SWARM_ROBOTS) should be a whole number from 2 to 64, not "65"'),
        ({"episodes": "3x"}, "episodes (SWARM_EPISODES) should be a whole number"),
        ({"arena": lambda text: text.replace("<settings ", '<settings gate="1" ')}, "gate is not a setting"),
        ({"timeout": 1}, "no reply from the trainer for 1 s"),
    ],
)
def test_argos_example_fails_with_the_reason(argos, ports, settings, said):
    with argos(port=ports[0], **settings) as process:
        output, _ = process.communicate(timeout=PATIENCE)
    assert (process.returncode, said in output) == (1, True), output


def test_argos_example_runs_and_fine_tunes_a_policy_of_the_built_in_simulator(argos, cli, ports):
    recipe = EXAMPLE.parents[1] / "recipes" / "to-argos.yaml"
    assert cli("--config", recipe, "--num-steps", 80_000, "--device", "cpu", "--save", "home")[0] == 0
    for robots, port in zip((4, 16), ports, strict=False):
        evaluate = ["--load", "home", "--eval-only", "--num-robots", robots, "--eval-episodes", 10]
        at_home = json.loads(cli(*evaluate)[1])
        with argos(port=port, robots=robots):
            there = json.loads(cli(*evaluate, "--simulator", "argos", "--port", port)[1])
        assert there["eval/success_rate"] >= 0.9
        assert there["gsp/r2"] > max(at_home["gsp/r2"] - 0.15, 0.7)
    with argos(port=ports[2], robots=16):
        outside = ["--simulator", "argos", "--port", ports[2], "--num-steps", 300, "--rollout-length", 100]
        assert cli("--fine-tune", "home", *outside, "--save", "tuned")[0] == 0
    assert read_metrics("tuned")[-1]["train/updates"] > 0
