"""The tasks here fail as soon as they are sent an action that they have masked."""

import json
import runpy
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from onnxruntime import InferenceSession
from pettingzoo import ParallelEnv

from gsp_agents import Actor, Head, Learner, Parts, PettingZooEnvironment, StepError, TrainingLoop, Update, evaluate
from gsp_agents.actions import random_policy
from gsp_agents.learners.dqn import Dqn
from gsp_agents.networks import Mlp, frozen_copy
from gsp_buffers import Batch
from swarm_app import train

EXAMPLES = Path(__file__).parents[2] / "examples"
LEARNING = {"gamma": 0.5, "lr": 1e-2, "warmup": 100, "learn_every": 4, "batch_size": 32, "replace_target_counter": 20}


class Doors(gymnasium.Env):
    """Two of four doors are open at each of three steps. A door pays its index, so the best is often shut."""

    action_space = Discrete(4, start=10)

    def __init__(self, where="info", seeded=True, strict=True, shuts_all_at=None):
        self.where, self.seeded, self.strict, self.shuts_all_at = where, seeded, strict, shuts_all_at
        self.mask, self.sent = np.zeros(4, np.int8), Counter()
        self.observation_space = MultiBinary(4)
        if where == "observation":
            self.observation_space = Dict(observation=MultiBinary(4), action_mask=MultiBinary(4))
        if where == "method":
            self.action_masks = lambda: [bool(entry) for entry in self.mask]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.time = 0
        return self.draw()

    def step(self, action):
        door = action - 10
        assert self.mask[door] or not self.strict, f"door {door} is shut"
        self.sent[door] += 1
        self.time += 1
        best = door == np.flatnonzero(self.mask).max()
        observation, info = self.draw()
        return observation, float(door), self.time == 3, False, info | {"is_success": best}

    def draw(self):
        self.mask[:] = self.np_random.permutation([0, 0, 1, 1]) * (self.time not in (3, self.shuts_all_at))
        if self.where == "observation":
            return {"observation": self.mask, "action_mask": self.mask}, {}
        says = self.where == "info" or (self.where == "step only" and self.time)
        return self.mask, {"action_mask": self.mask} if says else {}


class Corridors(ParallelEnv):
    """Each agent has doors of its own."""

    possible_agents = ("left", "right")

    def __init__(self, where="info"):
        self.doors = {agent: Doors(where) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.doors[agent].observation_space

    def action_space(self, agent):
        return Doors.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.doors)
        return self.by_agent([doors.reset(seed=seed + 2 * n) for n, doors in enumerate(self.doors.values())])

    def step(self, actions):
        results = self.by_agent([doors.step(actions[agent]) for agent, doors in self.doors.items()])
        self.agents = [agent for agent in self.agents if not results[2][agent]]
        return results

    def by_agent(self, rows):
        return [dict(zip(self.doors, column, strict=True)) for column in zip(*rows, strict=True)]


def trained(environment, settings, steps, **parts):
    loop = TrainingLoop(Actor(settings, environment.spec, Parts(**parts)), environment)
    loop.run(steps)
    loop.take_metrics()  # Raises if a loss was not finite.
    return loop


def best_allowed(step):
    return (step.action_mask * np.arange(1, 5)).argmax(axis=2)


@pytest.mark.parametrize(
    ("library", "where", "settings"),
    [
        ("gymnasium", "info", {"learning_scheme": "DQN"}),
        ("gymnasium", "observation", {"n_step": 2}),
        ("gymnasium", "method", {"priority_exponent": 0.5}),
        ("pettingzoo", "info", {}),
        ("pettingzoo", "observation", {"learning_scheme": "DQN", "n_step": 2, "priority_exponent": 0.5}),
    ],
)
def test_masks_task_is_learned_without_a_masked_action(small, gym, tmp_path, library, where, settings):
    def worlds(count):
        if library == "gymnasium":
            return gym(Doors, count, where=where)
        return PettingZooEnvironment(partial(Corridors, where), count)

    trained(worlds(8), small | LEARNING | settings, 1000).actor.save(tmp_path / "actor")
    held_out = worlds(30)
    learned = evaluate(Actor.load(tmp_path / "actor").team(30), held_out).returns.mean()
    best, at_random = (
        evaluate(each, held_out).returns.mean() for each in (best_allowed, random_policy(held_out.spec, 0))
    )
    assert learned > at_random + 0.9 * (best - at_random) > at_random + 1


def test_masks_random_actions_are_uniform_over_those_allowed(gym):
    environment = gym(Doors)
    step, policy = environment.receive(), random_policy(environment.spec, 0)
    step = replace(step.rows(np.zeros(3000, int)), action_mask=np.tile([1, 0, 1, 1], (3000, 1, 1)))
    np.testing.assert_allclose(np.bincount(policy(step).ravel()), [1000, 0, 1000, 1000], rtol=0.1)


@pytest.mark.parametrize("scheme", ["DQN", "DDQN"])
@pytest.mark.parametrize("weight", [None, np.float32([1, 0.5, 0.2])])
def test_masks_target_is_the_best_allowed_value(small, gym, scheme, weight):
    config = Actor(small | {"learning_scheme": scheme}, gym(Doors).spec).config
    q = Mlp(2, config.widths, 4)
    learner, rng = Dqn(config, torch.device("cpu"), q, frozen_copy(q)), np.random.default_rng(0)
    with torch.no_grad():
        learner.head.q.layers[-1].bias += torch.tensor([0, 10, 20, 30])
        learner.target.layers[-1].bias += torch.tensor([20, 10, 0, 30])
    states, next_obs = rng.random((2, 3, 2), np.float32)
    mask, action = np.array([[1, 1, 1, 0], [0, 1, 0, 0], [1, 1, 0, 0]], bool), np.array([0, 2, 1])
    with torch.no_grad():
        value = learner.head.q(torch.tensor(states)).numpy()[range(3), action]
        ahead = learner.target(torch.tensor(next_obs)).numpy()[range(3), {"DQN": [0, 1, 0], "DDQN": [2, 1, 1]}[scheme]]
    reward, discount = np.float32([1, 2, 3]), np.float32([0.5, 0.25, 0.9])
    errors = learner.update(Batch(states, action, reward, next_obs, discount, weight, np.arange(3), mask), 1).errors
    np.testing.assert_allclose(errors, reward + discount * ahead - value, rtol=1e-5)


def test_masks_in_replay_belong_to_the_next_observation(small, gym):
    buffer = trained(gym(Doors, 3), small | {"n_step": 2}, 90).actor._experience.buffer
    batch = buffer.take(np.arange(len(buffer)))
    going_on = batch.discount > 0
    assert 0 < going_on.sum() < len(buffer)
    np.testing.assert_array_equal(batch.next_action_mask[going_on], batch.next_observation[going_on])


def resumed(first, environment, settings, folder):
    first.save(folder / "loop")
    first.actor.save(folder / "actor")
    loop = TrainingLoop(Actor(settings, environment.spec), environment)
    loop.restore(folder / "loop")
    loop.actor.restore(folder / "actor")
    return loop


def test_masks_run_resumes_exactly(small, gym, tmp_path):
    settings = small | {"n_step": 2, "priority_exponent": 0.5}
    first = trained(gym(Doors, 3), settings, 45)
    second = resumed(first, gym(Doors, 3), settings, tmp_path)
    for loop in (first, second):
        loop.run(90)
    torch.testing.assert_close(second.actor.policy.state_dict(), first.actor.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [20, 40, 60, 80])
def test_masks_hold_on_a_resume_of_a_task_that_ignores_its_seed(small, gym, tmp_path, steps):
    first = trained(gym(Doors, 20, seeded=False), small | {"warmup": 1000}, steps)
    second = resumed(first, gym(Doors, 20, seeded=False), small, tmp_path)
    third = resumed(second, gym(Doors, 20, seeded=False), small | {"warmup": 1000}, tmp_path)
    third.run(200)
    assert third.episodes >= first.episodes + 20


def test_masks_run_from_before_they_were_applied_keeps_its_networks_and_drops_its_replay(small, gym, tmp_path):
    first = trained(gym(Doors, 10, where="nowhere", strict=False), small, 70)
    second = resumed(first, gym(Doors, 10), small, tmp_path)
    torch.testing.assert_close(second.actor.policy.state_dict(), first.actor.policy.state_dict(), rtol=0, atol=0)
    assert (second.actor.steps, second.episodes, len(second.actor._experience.buffer)) == (70, 10, 0)
    second.run(120)
    assert second.actor.updates > first.actor.updates

    evaluate(Actor.load(tmp_path / "actor").team(10), gym(Doors, 10))
    TrainingLoop(Actor.load(tmp_path / "actor"), gym(Doors, 10)).run(120)
    with pytest.raises(ValueError, match="was built for"):
        TrainingLoop(Actor.load(tmp_path / "actor"), gym(Doors, 2))


class LastDoor(Head):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, memory):
        return torch.full((len(inputs),), 3), memory


class Unaware(Learner):
    def __init__(self, config, inputs, spec, device):
        super().__init__(device)
        self.head = LastDoor()

    def update(self, batch, number, lr_share=1.0):
        return Update({}, torch.zeros(len(batch.index)))


def test_masks_bind_a_learner_that_knows_nothing_of_them(small, gym, caplog):
    environment = gym(Doors, 20)
    team = trained(environment, small | {"epsilon": 0}, 100, learner=Unaware).actor.team()
    assert "takes no action_mask" in caplog.text
    environment.reset(1)
    step = environment.receive()
    expected = [3 if mask[3] else mask.tolist().index(True) for mask in step.action_mask[:, 0]]
    assert team(step)[:, 0].tolist() == expected


def test_masks_reach_the_example_learner(small, gym, caplog):
    dueling = runpy.run_path(str(EXAMPLES / "own_parts/learner.py"))["Dueling"]
    actor, held_out = trained(gym(Doors, 8), small | LEARNING, 1000, learner=dueling).actor, gym(Doors, 30)
    assert evaluate(actor.team(30), held_out).returns.mean() > 0.95 * evaluate(best_allowed, held_out).returns.mean()
    assert not caplog.text


def test_masks_command_trains_evaluates_and_exports(small, gym, tmp_path):
    environment, run, folder = gym(Doors, 40), tmp_path / "run", tmp_path / "policy"
    settings = {"simulator": "Tiny-v0", "num_steps": 40, "eval_episodes": 10, "warmup": 10, "batch_size": 8}
    train(**settings, hidden_sizes=[8], save=run, export_onnx=folder)
    train(load=run, num_steps=60)
    train(simulator="Tiny-v0", eval_only=True, baseline="random", eval_episodes=20)

    described, step = json.loads((folder / "policy.json").read_text()), environment.receive()
    assert (described["inputs"]["action_mask"], described["actions"]) == ([4], {"count": 4, "start": 10})
    given = {"observation": step.observation[:, 0], "action_mask": np.float32(step.action_mask[:, 0])}
    (action,) = InferenceSession(folder / "policy.onnx").run(None, given)
    assert step.action_mask[range(40), 0, action - 10].all()
    actor = Actor.load(next(run.glob("checkpoints/*40/actor.safetensors")))
    np.testing.assert_array_equal(action - 10, actor.team(40)(step)[:, 0])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"shuts_all_at": 1}, "robot 0 in world 0 allows no action"),
        ({"where": "step only"}, "none at its first reset"),
    ],
)
def test_masks_that_cannot_be_kept_stop_the_run(small, gym, arguments, said):
    with pytest.raises(StepError, match=said):
        trained(gym(Doors, strict=False, **arguments), small, 5)


@pytest.mark.parametrize(
    ("actions", "said"),
    [(Discrete(5), "a 0 or 1 for each of 5 actions"), (Box(0, 1, (4,)), "action_mask, which needs Discrete actions")],
)
def test_masks_that_do_not_fit_the_actions_are_refused(gym, monkeypatch, actions, said):
    monkeypatch.setattr(Doors, "action_space", actions)
    with pytest.raises(ValueError, match=said):
        gym(Doors)
