"""The example of a user's own on-policy learner."""

import runpy
from pathlib import Path

import numpy as np
import torch

from gsp_agents import Actor, GymnasiumEnvironment, Parts, TrainingLoop, evaluate

from .test_stores import CASES, Play, mask_at

PARTS = Parts(learner=runpy.run_path(str(Path(__file__).parents[2] / "examples/own_parts/on_policy.py"))["A2C"])
SETTINGS = {
    "learning_scheme": "IPPO",
    "gamma": 0.95,
    "reward_scale": 0.1,
    "lr": 5e-3,
    "lr_decay_steps": 12_000,
    "rollout_length": 8,
}


def cartpole(worlds):
    environment = GymnasiumEnvironment("CartPole-v1", worlds)
    return TrainingLoop(Actor(SETTINGS | {"device": "cpu"}, environment.spec, PARTS), environment)


def test_own_on_policy_learner_balances_the_pole():
    """Acting at random: about 22. Typical: 90 to 330."""
    (loop := cartpole(16)).run(12_000)
    assert evaluate(loop.actor.team(5), GymnasiumEnvironment("CartPole-v1", 5)).metrics["eval/return"] > 60


def test_own_on_policy_learner_resumes_bit_for_bit(tmp_path):
    unbroken, resumed = cartpole(3), cartpole(3)
    unbroken.run(100)  # In the middle of a rollout.
    unbroken.save(tmp_path / "loop")
    unbroken.actor.save(tmp_path / "actor")
    resumed.restore(tmp_path / "loop")
    resumed.actor.restore(tmp_path / "actor")
    for seed, loop in enumerate((unbroken, resumed)):
        torch.manual_seed(seed)  # The head draws from torch's own generator, whose state must not matter.
        loop.run(300)
        loop.actor.save(tmp_path / f"end{seed}")
    assert resumed.actor.updates == 12
    assert (tmp_path / "end0").read_bytes() == (tmp_path / "end1").read_bytes()


def test_own_on_policy_learner_takes_masks_and_absent_robots():
    play = Play("IPPO", *(script for script, _, _ in CASES.values()), masks=True, parts=PARTS).run()
    rollout = play.store.buffer.drain()
    assert all(mask_at(t, robot)[rollout.action[t, world, robot]] for t, world, robot in np.argwhere(rollout.valid))
    play.actor._learner.update(rollout, 1)
    assert all(weight.isfinite().all() for weight in play.actor._learner.parameters())
