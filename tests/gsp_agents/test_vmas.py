import random
import sys

import numpy as np
import pytest
import torch
import vmas
from safetensors.numpy import load, save

from gsp_agents import OpenOptions, evaluate, make_simulator
from gsp_agents.simulators import vmas as adapter
from swarm_app.cli import main

WORLDS = 4
ALL = np.arange(WORLDS)


def opened(name, *, continuous=True, hidden=(), seed=0, **arguments):
    simulator = make_simulator(f"vmas:{name}", simulator_arguments=arguments, hidden_observations=hidden)
    environment = simulator.open(OpenOptions(worlds=WORLDS, continuous=continuous))
    environment.reset(seed)
    return environment


def random_actions(spec, steps):
    """Some of the continuous ones are out of bounds."""
    generator, shape = np.random.default_rng(0), (steps, WORLDS, spec.robots)
    if spec.action_count:
        return generator.integers(spec.action_count, size=shape)
    return 1.2 * generator.uniform(spec.action_low, spec.action_high, (*shape, spec.action_size)).astype(np.float32)


def stepped(environment, actions, worlds=ALL):
    environment.send(worlds, actions[worlds])
    return environment.receive()


def plain_step(plain, actions):
    observations, rewards, done, _ = plain.step(list(torch.tensor(actions).unbind(1)))
    return torch.stack(observations, 1).numpy(), torch.stack(rewards, 1).numpy().reshape(WORLDS, -1), done.numpy()


def to_goal(observation):
    """A policy for navigation."""
    return -2 * observation[..., 4:6]


def staggered(environment):
    """Puts world 0 a step ahead, so that it is reset by itself."""
    environment.receive()
    stepped(environment, random_actions(environment.spec, 1)[0], ALL[:1])
    return environment


@pytest.mark.parametrize("continuous", [True, False])
@pytest.mark.parametrize("name", ["navigation", "balance", "transport", "simple_reference", "discovery"])
def test_vmas_trajectories_are_those_of_plain_vmas(name, continuous):
    environment = opened(name, continuous=continuous, seed=3, max_steps=12)
    plain = vmas.make_env(name, WORLDS, continuous_actions=continuous, clamp_actions=True)
    for episode in range(2):
        step = stepped(environment, random_actions(environment.spec, 1)[0]) if episode else environment.receive()
        np.testing.assert_array_equal(step.observation, torch.stack(plain.reset(seed=None if episode else 3), 1))
        assert not step.reward.any()
        for actions in random_actions(environment.spec, 12):
            assert not step.ended.any()
            step = stepped(environment, actions)
            np.testing.assert_equal((step.observation, step.reward, step.terminated), plain_step(plain, actions))
        assert step.truncated.all()


def test_vmas_held_out_returns_are_those_of_plain_vmas_though_episodes_end_early():
    evaluation = evaluate(lambda step: to_goal(step.observation), opened("navigation", n_agents=2))
    plain = vmas.make_env("navigation", WORLDS, clamp_actions=True, max_steps=100, n_agents=2)
    observation = torch.stack(plain.reset(seed=2**31), 1).numpy()
    returns, running = np.zeros(WORLDS), np.ones(WORLDS, bool)
    while running.any():
        observation, reward, done = plain_step(plain, to_goal(observation))
        returns += reward.mean(axis=1) * running
        running &= ~done
    assert len(set(evaluation.steps)) > 1
    np.testing.assert_allclose(evaluation.returns, returns, rtol=1e-6)


def test_vmas_a_goal_reached_at_the_time_limit_terminates():
    steps = evaluate(lambda step: to_goal(step.observation), opened("navigation", n_agents=1)).steps
    environment = opened("navigation", n_agents=1, max_steps=int(steps.min()))
    environment.reset(0, held_out=True)
    step = environment.receive()
    while not step.ended.any():
        step = stepped(environment, to_goal(step.observation))
    np.testing.assert_array_equal(step.terminated, steps == steps.min())
    np.testing.assert_array_equal(step.truncated, steps > steps.min())


@pytest.mark.parametrize("name", sorted(adapter._INDEPENDENT_STARTS))
def test_vmas_a_start_that_was_copied_in_plays_as_it_does_where_it_was_drawn(name, monkeypatch):
    monkeypatch.setattr(adapter, "_STARTS_DRAWN", WORLDS)
    environment = staggered(opened(name, max_steps=6))
    actions = random_actions(environment.spec, 6)
    for each in actions:
        step = stepped(environment, each)
    assert step.truncated.tolist() == [False, True, True, True]
    assert not step.reward[0].any()
    spare = environment._starts._task  # World 0 took its last row.
    with torch.inference_mode():
        first = [spare.scenario.observation(agent)[-1] for agent in spare.agents]
        np.testing.assert_array_equal(step.observation[0], torch.stack(first))
        expected = [plain_step(spare, each[::-1].copy()) for each in actions]
    for each, (observation, reward, _) in zip(actions, expected, strict=True):
        step = stepped(environment, each)
        np.testing.assert_allclose(step.observation[0], observation[-1], atol=1e-6)
        np.testing.assert_allclose(step.reward[0], reward[-1], atol=1e-4)


def test_vmas_no_start_comes_twice_and_held_out_ones_are_apart(monkeypatch):
    monkeypatch.setattr(adapter, "_STARTS_DRAWN", 7)
    environment, starts = opened("transport", max_steps=1), []
    for seed, held_out in [(0, False), (1, False), (0, True), (1, True)]:
        environment.reset(seed, held_out=held_out)
        staggered(environment)
        for actions in random_actions(environment.spec, 10):
            step = stepped(environment, actions)
            starts += [row.tobytes() for row in step.observation[~step.ended]]
    assert len(set(starts)) == len(starts) == 80


@pytest.mark.parametrize("name", ["navigation", "buzz_wire"])
def test_vmas_a_world_is_not_changed_by_waiting_or_by_the_reset_of_another(name):
    steady, halting = opened(name, max_steps=4), opened(name, max_steps=4)
    steady.receive()
    halting.receive()
    for actions in random_actions(steady.spec, 4) / 10:
        assert stepped(halting, actions, ALL[:1]).world_ids.tolist() == [0]
        expected, step = stepped(steady, actions), stepped(halting, actions)
        np.testing.assert_array_equal(step.observation[1:], expected.observation[1:])
        np.testing.assert_array_equal(step.reward[1:], expected.reward[1:])
    assert step.truncated[1:].all()


@pytest.mark.parametrize("name", ["navigation", "balance", "transport", "simple_reference", "discovery", "give_way"])
def test_vmas_resumes_bit_for_bit(name, monkeypatch):
    monkeypatch.setattr(adapter, "_STARTS_DRAWN", 7)
    original, resumed = opened(name, seed=5, max_steps=3), opened(name, max_steps=3)
    actions = random_actions(original.spec, 10)
    original.receive()
    for each in actions[:3]:  # The next row resets all the worlds at once.
        stepped(original, each)
    original.send(ALL, actions[0])
    staggered(original)
    for each in actions[:6]:
        stepped(original, each)
    resumed.restore(load(save(original.state())))
    for each in actions:
        np.testing.assert_equal(vars(stepped(resumed, each)), vars(stepped(original, each)))


def test_vmas_neither_reads_nor_changes_global_generators():
    def draws():
        return torch.rand(1).item(), np.random.random(), random.random()

    def seed_all(seed):
        for seeder in (torch.manual_seed, np.random.seed, random.seed):
            seeder(seed)

    observations = []
    for seed in (1, 2):
        seed_all(seed)
        expected = draws()
        seed_all(seed)
        with pytest.raises(ValueError, match="wind"):
            opened("navigation", wind=1)
        environment = staggered(opened("navigation", max_steps=2))
        observations.append([stepped(environment, each).observation for each in random_actions(environment.spec, 5)])
        assert draws() == expected
    np.testing.assert_array_equal(*observations)


def test_vmas_hides_observations():
    whole, part = opened("transport").receive(), opened("transport", hidden=(0, 2)).receive()
    np.testing.assert_array_equal(part.observation, np.delete(whole.observation, [0, 2], axis=2))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("navigaton", {}, "Did you mean navigation"),
        ("", {}, "It has .*balance"),
        ("balance", {"n_agent": 3}, "simulator_arguments.*n_agent.*not used"),
        ("balance", {"n_agents": 1}, "refuses {'n_agents': 1}"),
        ("balance", {"n_agents": "four"}, "simulator_arguments"),
        ("balance", {"seed": 1}, "seed is not a keyword"),
        ("balance", {"max_steps": 0}, "max_steps must be a positive integer"),
        ("het_mass", {}, "not supported"),
    ],
)
def test_vmas_mistakes_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_simulator(f"vmas:{name}", simulator_arguments=arguments).open(OpenOptions())


def test_vmas_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vmas.scenarios", None)
    with pytest.raises(ModuleNotFoundError, match="`vmas` extra"):
        opened("balance")


@pytest.mark.parametrize(
    ("simulator", "learner"),
    [("vmas:navigation", "DDQN"), ("vmas:balance", "TD3"), ("pettingzoo:mpe2.simple_spread_v4:parallel_env", "DDQN")],
)
def test_vmas_and_mpe_tasks_train_and_resume(simulator, learner, tmp_path):
    arguments = '{"max_steps": 10}' if simulator.startswith("vmas") else '{"max_cycles": 10}'
    task = ["--simulator", simulator, "--simulator-arguments", arguments, "--learning-scheme", learner]
    sizes = ["--num-worlds", "4", "--warmup", "16", "--batch-size", "8", "--mem-size", "500", "--eval-episodes", "2"]
    assert main([*task, *sizes, "--num-steps", "60", "--device", "cpu", "--save", str(tmp_path / "run")]) == 0
    assert main(["--load", str(tmp_path / "run"), "--num-steps", "100"]) == 0
