"""Agents of several kinds, and MultiDiscrete actions, from the command line to ONNX."""

import json
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete
from onnxruntime import InferenceSession

from gsp_agents import Actor
from gsp_agents.simulators.kinds import own_actions
from runkit import read_metrics
from swarm_app import train
from swarm_app.checkpoint import ACTOR, Checkpoint
from swarm_app.environments import open_environment

from .test_defaults import composed
from .test_schemes import LEARNERS, PPO, SMALL, flags

SPEAKER = {"simulator": "pettingzoo:mpe2.simple_speaker_listener_v4:parallel_env"}
SPEAKER |= {"simulator_arguments": '{"max_cycles": 5}'}
TAG = {"simulator": "vmas:simple_tag", "simulator_arguments": '{"max_steps": 5}'}
DIALS = {"simulator": "Dials-v0"}
MAPPO = {"learning_scheme": "MAPPO", **PPO}
DISCRETE = {"continuous_actions": False}


class Dials(gymnasium.Env):
    observation_space, action_space = Box(-9, 9, (3,)), MultiDiscrete([3, 4], start=[-1, 5])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-9, 9, 3).astype(np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.reset()[0], float(action.sum()), False, False, {}


@pytest.fixture(autouse=True)
def dials(monkeypatch):
    registered = gymnasium.envs.registration.EnvSpec("Dials-v0", Dials, max_episode_steps=5, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, "Dials-v0", registered)


def trained(cli, settings, *more):
    code, _, errors = cli(*flags(SMALL | settings), "--num-worlds", 2, "--num-steps", 30, "--save", "run")
    assert code == 0, errors
    code, _, errors = cli("--load", "run", "--num-steps", 50, *more)
    assert code == 0, errors
    assert "train/value_loss" in read_metrics("run")[-1]


@pytest.mark.parametrize(
    "settings",
    [
        SPEAKER | LEARNERS["QMIX"],
        SPEAKER | LEARNERS["SAC"],
        SPEAKER | LEARNERS["MAPPO"],
        TAG | LEARNERS["QMIX"],
        DIALS | LEARNERS["SAC"],
        DIALS | LEARNERS["SAC"] | DISCRETE,
    ],
    ids=lambda settings: f"{settings['simulator']}-{settings['learning_scheme']}",
)
def test_kinds_and_choices_train_and_resume(cli, settings):
    trained(cli, settings | {"compile": False})


@pytest.mark.parametrize(
    "settings",
    [SPEAKER | MAPPO, TAG | LEARNERS["IPPO"], DIALS | MAPPO, DIALS | LEARNERS["QMIX"]],
    ids=lambda settings: f"{settings['simulator']}-{settings['learning_scheme']}",
)
def test_kinds_and_choices_are_exported_to_act_as_the_actor_does(cli, settings):
    trained(cli, settings, "--export-onnx", "policy")
    described = json.loads(Path("policy/policy.json").read_text())
    kinds = described.get("kinds", [described | {"file": "policy.onnx", "robots": [0]}])
    assert {file.name for file in Path("policy").iterdir()} == {"policy.json", *(kind["file"] for kind in kinds)}
    team = Actor.load(Checkpoint.read(Path("run")).directory / ACTOR).team(8)
    with closing(open_environment(composed(load="run"), 8)) as environment:
        environment.reset(1)
        step = environment.receive()
        expected = own_actions(environment.spec, team(step))
    for kind in kinds:
        session, (size,) = InferenceSession(f"policy/{kind['file']}"), kind["inputs"]["observation"]
        for robot in kind["robots"]:
            (action,) = session.run(None, {"observation": step.observation[:, robot, :size]})
            if {"count", "choices"} <= kind["actions"].keys():
                expected[robot] = np.column_stack(np.divmod(expected[robot], 4)) + Dials.action_space.start
            np.testing.assert_allclose(action, expected[robot], atol=1e-5)


def test_kinds_are_described_and_their_files_are_checked_before_training(cli):
    plan = cli(*flags(SPEAKER), "--dry-run")[1]
    assert "2 kinds of agent: 1 with 3 observations, 3 discrete actions; 1 with 11 observations, 5 discrete" in plan
    Path("policy").mkdir()
    Path("policy/policy.onnx").write_text("mine")
    assert cli(*flags(SPEAKER), "--export-onnx", "policy", "--dry-run")[0] == 0
    Path("policy/policy-1.onnx").write_text("mine")
    code, _, errors = cli(*flags(SPEAKER), "--export-onnx", "policy", "--num-steps", 10, "--save", "run")
    assert (code, "policy-1.onnx is not part of" in errors, Path("run").exists()) == (2, True, False)


def test_choices_are_discrete_to_ppo(cli):
    plan = train(**DIALS, **DISCRETE, dry_run=True).plan
    assert (plan["Learner"][:4], plan["Task"].endswith("3 by 4 discrete actions")) == ("IPPO", True)
    code, _, errors = cli(*flags(DIALS), "--continuous-actions", "--dry-run")
    assert (code, "only discrete actions" in errors) == (2, True)
