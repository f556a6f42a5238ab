"""Several team sizes in one built-in environment."""

import numpy as np
import pytest

from gsp_agents import Evaluation, Evaluator, OpenOptions, make_simulator
from swarm_sim import Transport, TransportConfig

SHORT = {"action_repeat": 10, "max_ticks": 40}


def mixed(worlds=5, sizes=(2, 3, 5), **options):
    return make_simulator("builtin", num_robots=sizes, **SHORT).open(OpenOptions(worlds=worlds, **options))


def play(environment, steps):
    """Leaves some worlds waiting at each step."""
    rng, spec, rows = np.random.default_rng(steps), environment.spec, []
    for _ in range(steps):
        ids = np.sort(rng.choice(spec.worlds, 3, replace=False))
        shape = (3, spec.robots)
        environment.send(ids, rng.integers(9, size=shape) if spec.action_count else rng.uniform(-1, 1, (*shape, 2)))
        rows.append(environment.receive())
        assert rows[-1].world_ids.tolist() == ids.tolist()
    return rows


def test_team_sizes_are_dealt_in_turn_and_padded():
    environment = mixed(traced=4)
    environment.reset(0)
    first = environment.receive()
    assert (environment.spec.robots, first.team_sizes.tolist()) == (5, [2, 3, 5, 2, 3])
    assert len({environment.layout(world).start for world in range(5)}) == 5
    np.testing.assert_allclose([environment.layout(world).start for world in range(5)], first.payload[:, :2], 1e-6)
    for step in [first, *play(environment, 12)]:
        present = np.arange(5) < first.team_sizes[step.world_ids, None]
        assert (step.alive == present).all()
        assert not step.reward[~present].any()
        assert not step.observation[~present].any()
    assert [{len(tick.robot_states) for tick in trace} for trace in environment.traces] == [{2}, {3}, {5}, {2}]


def test_team_sizes_each_play_as_a_simulator_of_that_size():
    environment, alone = mixed(), Transport(TransportConfig(num_robots=3, **SHORT), 2)
    environment.reset(0)
    environment.receive()
    alone.restore({key[9:]: array for key, array in environment.state().items() if key.startswith("3_robots.")})
    for actions in np.random.default_rng(0).integers(9, size=(7, 5, 5)):
        environment.send(np.arange(5), actions)
        step, tick = environment.receive(), alone.step(actions[[1, 4], :3])
        np.testing.assert_equal(step.observation[[1, 4], :3], tick.observation)
        np.testing.assert_allclose(step.team_reward[[1, 4]], tick.reward.mean(axis=1), 1e-6)


@pytest.mark.parametrize("continuous", [False, True])
def test_team_sizes_restore_exactly(continuous):
    original, copy = (mixed(continuous=continuous) for _ in "ab")
    original.reset(3)
    original.receive()
    play(original, 6)
    copy.restore(original.state())
    np.testing.assert_equal(*([vars(step) for step in play(each, 12)] for each in (original, copy)))
    with pytest.raises(ValueError, match="no teams of 4"):
        mixed(sizes=[2, 3, 4]).restore(original.state())


def test_team_sizes_of_one_change_nothing():
    environment, alone = mixed(sizes=[3]), Transport(TransportConfig(num_robots=3, **SHORT), 5)
    environment.reset(7)
    alone.reset(7)
    assert environment.receive().team_sizes is None
    np.testing.assert_equal(environment.state(), alone.state())


def test_team_sizes_need_a_world_each_to_play():
    probe = mixed(1)
    assert probe.spec.robots == 5
    with pytest.raises(ValueError, match="3 team sizes need a world each"):
        probe.reset(0)


def test_team_sizes_are_scored_apart():
    simulator = make_simulator("builtin", num_robots=[8, 4], action_repeat=20)
    environment = simulator.open(OpenOptions(worlds=4))
    scores = Evaluator(simulator, environment).score_baseline("scripted")
    assert (scores["eval/success_rate_4_robots"], scores["eval/success_rate_8_robots"]) == (1, 1)
    result = Evaluation(np.zeros(4), np.zeros(4), np.array([True, False, True, True]))
    expected = {"eval/success_rate_4_robots": 1, "eval/success_rate_8_robots": 0.5}
    assert simulator.extra_metrics(environment, result) == expected


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("builtin", {"num_robots": [4, 4]}, "each size once"),
        ("builtin", {"num_robots": []}, "at least 1"),
        ("builtin", {"num_robots": [4, 65]}, "64"),
        ("builtin", {"num_robots": [8, 2], "max_num_robot_failures": 2}, r"below num_robots \(2\)"),
        ("builtin", {"num_robots": [4, 64], "use_gate": True, "gate_min": 2}, "64 robots"),
        ("builtin", {"num_robots": [2, 64], "ground_friction": 20, "wheel_traction": 2}, "teams of 2 robots"),
        ("argos", {"num_robots": [4, 8]}, "cannot mix team sizes"),
        ("coppeliasim", {"num_robots": [4, 8]}, "cannot mix team sizes"),
    ],
)
def test_team_sizes_are_each_checked(name, settings, said):
    with pytest.raises(ValueError, match=said):
        make_simulator(name, **settings).check(continuous=False)
