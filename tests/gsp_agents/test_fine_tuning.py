"""Fine-tuning on a few episodes keeps what the networks knew, and on many it learns what has changed."""

import numpy as np
import pytest
import torch

from gsp_agents import Actor, Parts, Spec, Step, TrainingLoop, evaluate

from .conftest import SMALL

PARTS = {"message": lambda observation: observation[:, 0], "target": lambda step: step.label}
FORMS = {
    "mlp": {},
    "recurrent": {"recurrent": True},
    "attention": {"attention": True},
    "ddpg": {"gsp_training": "ddpg", "noise": 0.5},
    "custom": {},
}
SETTINGS = SMALL | {"gsp": True, "gsp_prediction_scale": 0, "gsp_sequence_length": 2, "recurrent_num_layers": 1}
SETTINGS |= {"gamma": 0, "lr": 1e-2, "weight_decay": 0, "batch_size": 64, "gsp_batch_size": 64, "mem_size": 20_000}
SETTINGS |= {"warmup": 0, "eps_min": 1, "compile": False}


class Slope:
    """An episode shows one number throughout. The label, and the reward of action 1, are `slope` times that number
    plus the episode's own noise. So an episode is one sample, however many steps it has."""

    def __init__(self, worlds, length=20, slope=0.6):
        self.spec, self._length, self._slope = (
            Spec(worlds=worlds, robots=1, observation_size=1, action_count=2),
            length,
            slope,
        )

    def reset(self, seed, *, held_out=False):
        self._rng, self._tick = np.random.default_rng([seed, held_out]), 0
        self._actions = np.zeros((self.spec.worlds, 1))

    def send(self, world_ids, actions):
        self._actions[world_ids], self._tick = actions, (self._tick + 1) % (self._length + 1)

    def receive(self):
        worlds = self.spec.worlds
        if self._tick == 0:
            self._shown = self._rng.uniform(-1, 1, worlds).astype(np.float32)
            self._label = self._slope * self._shown + self._rng.normal(0, 0.2, worlds).astype(np.float32)
        no = np.zeros(worlds, bool)
        return Step(
            world_ids=np.arange(worlds),
            observation=self._shown[:, None, None],
            reward=(self._label[:, None] * self._actions * (self._tick > 0)).astype(np.float32),
            alive=~no[:, None],
            terminated=no,
            truncated=no | (self._tick == self._length),
            interrupted=no,
            label=self._label,
        )


def own_predictor(steps, heard, outputs):
    layers = torch.nn.Linear(steps * heard, 16), torch.nn.ReLU(), torch.nn.Linear(16, outputs)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)


def train(form, task, steps, *, start=None, **settings):
    parts = Parts(**PARTS, predictor=own_predictor if form == "custom" else None)
    actor = Actor(SETTINGS | FORMS[form] | {"lr_decay_steps": steps} | settings, task.spec, parts)
    if start:
        actor.restore_networks(start)
    TrainingLoop(actor, task).run(steps)
    return actor


def scores(actor, slope=0.6):
    """The predictor's R² and the policy's reward for a step, on held-out episodes. The best are 0.75 and 0.15."""
    metrics = evaluate(actor.team(2000), Slope(2000, 4, slope)).metrics
    return np.array([metrics["gsp/r2"], metrics["eval/return"] / 4])


@pytest.fixture(scope="module", params=FORMS)
def trained(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "actor"
    actor = train(request.param, Slope(400), 8400, learn_every=40)
    actor.save(path)
    assert (scores(actor) > [0.6, 0.13]).all()
    return request.param, path, scores(actor)


def test_fine_tuning_on_two_episodes_keeps_the_predictor_and_the_policy(trained):
    form, path, before = trained

    def worst(**settings):
        runs = (
            train(form, Slope(1), 42, start=path, learn_every=0.5, batch_size=8, seed=seed, **settings)
            for seed in (1, 2)
        )
        return np.min([scores(actor) for actor in runs], axis=0)

    kept, at_full_rate = worst(), worst(lr_warmup_steps=0)
    assert (kept > 0.85 * before).all()
    assert (at_full_rate < 0.85 * before).all()


def test_fine_tuning_learns_a_task_that_has_changed(trained):
    form, path, before = trained
    actor = train(form, Slope(400, slope=-0.6), 8400, start=path, learn_every=25)
    assert (scores(actor, slope=-0.6) > 0.9 * before).all()


def test_fine_tuning_goes_on_warming_up_after_a_resume(tmp_path):
    train("mlp", Slope(4, 4), 100).save(tmp_path / "start")
    unbroken = train("mlp", Slope(4, 4), 100, start=tmp_path / "start")
    unbroken.save(tmp_path / "paused")
    resumed = Actor.load(tmp_path / "paused", parts=Parts(**PARTS))
    for actor in (unbroken, resumed):
        actor.learn()
    torch.testing.assert_close(resumed.policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("length", "steps", "warmup"), [(4, 1000, 500), (9, 2000, 1000), (9, 500, 500)])
def test_fine_tuning_warms_up_for_as_long_as_100_of_the_saved_episodes_took(tmp_path, length, steps, warmup):
    """A second fine-tuning, from a first that was shorter than its warm-up, takes as long."""
    train("mlp", Slope(50, length), steps, learn_every=200).save(tmp_path / "first")
    train("mlp", Slope(4, length), 40, start=tmp_path / "first").save(tmp_path / "second")
    for start in (tmp_path / "first", tmp_path / "second"):
        by_default, stated, shorter = (
            train("mlp", Slope(4), 80, start=start, lr_warmup_steps=each).policy.state_dict()
            for each in (None, warmup, warmup - 50)
        )
        torch.testing.assert_close(by_default, stated, rtol=0, atol=0)
        assert not any(torch.equal(by_default[name], shorter[name]) for name in shorter)
