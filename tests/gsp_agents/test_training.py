"""IPPO, MAPPO, SAC and QMIX in the training loop, with all that a task or a predictor may bring."""

from collections import ChainMap
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from gsp_agents import Actor, ActorConfig, Parts, Spec, Step, TrainingLoop, replay_bytes

FAILING = {"max_num_robot_failures": 2, "chance_failure": 1}
LSTM, ATTENTION, AS_AN_AGENT = {"recurrent": True}, {"attention": True}, {"gsp_training": "ddpg"}
CONTINUOUS, DISCRETE = {"continuous_actions": True}, {"continuous_actions": False}
PRIORITISED = {"n_step": 3, "priority_exponent": 0.6, "replace_target_counter": 5}
LOSSY = {"broadcast": True, "global_knowledge": True, "message_loss": 0.3, "message_delay": 1}
PREDICTORS = [LOSSY, LSTM | AS_AN_AGENT, ATTENTION, AS_AN_AGENT | {"neighbors": True}, LSTM, ATTENTION | AS_AN_AGENT]
LEARNERS = {
    "IPPO": {"learning_scheme": "IPPO"},
    "IPPO-lstm-continuous": {"learning_scheme": "IPPO", "use_lstm": True, **CONTINUOUS},
    "MAPPO-continuous": {"learning_scheme": "MAPPO", **CONTINUOUS},
    "MAPPO-lstm": {"learning_scheme": "MAPPO", "use_lstm": True},
    "SAC": {"learning_scheme": "SAC", **PRIORITISED},
    "SAC-discrete": {"learning_scheme": "SAC", **DISCRETE},
    "QMIX": {"learning_scheme": "QMIX", **PRIORITISED},
}
BRIEF = {"rollout_length": 7, "ppo_epochs": 2, "sequence_length": 3, "batch_size": 48, "gsp_learning_frequency": 2}


def saved(actor, path):
    actor.save(path)
    return load_file(path)


def check_resume(unbroken, resumed, folder):
    """Step 33 is in the middle of a rollout, of an episode and of an n-step return."""
    initial = saved(unbroken.actor, folder / "initial")
    unbroken.run(33)
    unbroken.actor.save(folder / "actor")
    unbroken.save(folder / "loop")
    resumed.restore(folder / "loop")
    resumed.actor.restore(folder / "actor")
    for loop in (unbroken, resumed):
        loop.run(72)
    final = saved(unbroken.actor, folder / "unbroken")
    np.testing.assert_equal(saved(resumed.actor, folder / "resumed"), final)
    assert resumed.take_metrics() == unbroken.take_metrics()
    assert not [key for key in initial if key.startswith("trained/") and np.array_equal(initial[key], final[key])]


@pytest.mark.parametrize(("turn", "learner"), list(enumerate(LEARNERS)))
@pytest.mark.parametrize("compiled", [True, False])
def test_training_with_a_predictor_and_failures_resumes_exactly(swarm, tmp_path, turn, learner, compiled):
    """The learners take the predictors in turn. Only an MLP is compiled here, as the others take longer."""
    predictor = LOSSY if compiled else PREDICTORS[turn % (len(PREDICTORS) - 1) + 1]
    settings = BRIEF | LEARNERS[learner] | predictor | {"compile": compiled, "weight_decay": 0}
    settings |= {"gsp": True, "gsp_message": "drive", "pooling": True}
    check_resume(swarm(FAILING, **settings), swarm(FAILING, **settings), tmp_path)


class Turbulent:
    """Robots fail, retire and time out at random, and so do whole worlds. What is not valid is NaN."""

    spec = Spec(worlds=3, robots=4, observation_size=3, action_count=5, action_mask=True, state_size=2)

    def reset(self, seed, *, held_out=False):
        self.restore({"time": np.zeros(1, int), "acting": np.zeros((3, 4), bool), "mask": np.ones((3, 4, 5), bool)})

    def send(self, world_ids, actions):
        assert np.take_along_axis(self.mask, actions[..., None], 2)[self.acting].all(), "a masked action was sent"

    def receive(self):
        self.time = self.time + 1
        rng, begins = np.random.default_rng(self.time), ~self.acting.any(axis=1, keepdims=True)
        failed, retired, timed_out = (rng.random((3, 3, 4)) < 0.06) & ~begins
        terminated, truncated, interrupted = (rng.random((3, 3)) < 0.05) & ~begins[:, 0]
        alive = (self.acting | begins) & ~failed
        valid = np.where(alive & ~interrupted[:, None], 1, np.nan)
        self.mask = rng.permuted(np.tile([True, True, False, False, False], (3, 4, 1)), axis=2)
        step = Step(
            world_ids=np.arange(3),
            observation=np.float32(rng.random((3, 4, 3)) * valid[..., None]),
            reward=np.float32(rng.random((3, 4)) * valid),
            alive=alive,
            terminated=terminated,
            truncated=truncated & ~terminated,
            interrupted=interrupted,
            retired=retired & alive,
            timed_out=timed_out & alive,
            state=np.float32(rng.random((3, 2)) * np.where(interrupted, np.nan, 1)[:, None]),
        )
        self.acting = step.acting
        truncated = step.truncated | ~(self.acting.any(axis=1) | step.ended)
        return replace(step, truncated=truncated, action_mask=self.mask & self.acting[..., None])

    def state(self):
        return {"time": self.time, "acting": self.acting, "mask": self.mask}

    def restore(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("learner", ["IPPO", "MAPPO-lstm", "SAC-discrete", "QMIX"])
def test_training_keeps_to_masks_and_learns_nothing_from_absent_robots(small, tmp_path, learner):
    def loop():
        return TrainingLoop(Actor(small | BRIEF | LEARNERS[learner], Turbulent.spec), Turbulent())

    check_resume(loop(), resumed := loop(), tmp_path)
    resumed.run(300)
    assert np.isfinite(resumed.take_metrics()["train/value_loss"])


@pytest.mark.parametrize("scheme", ["MAPPO", "QMIX"])
@pytest.mark.parametrize(("end", "bootstraps"), [("truncated", True), ("terminated", False)])
def test_training_bootstraps_a_time_out_from_its_final_observation(small, scheme, end, bootstraps):
    spec = Spec(robots=2, observation_size=1, action_count=2)
    actor = Actor(small | {"learning_scheme": scheme, "rollout_length": 2, "batch_size": 2, "compile": False}, spec)
    for time, ends in [(1, False), (2, True), (3, False)]:
        blank = replace(Step.interruption(spec, np.zeros(1, int)), interrupted=np.zeros(1, bool))
        seen = {"observation": blank.observation + time, "alive": ~blank.alive, end: np.array([ends])}
        actor.act(replace(blank, **seen))
    batch = actor._experience.store.batch()
    if scheme == "QMIX":
        assert (batch.next_observation.ravel().tolist(), bool(batch.discount[0])) == ([2 * bootstraps] * 2, bootstraps)
    else:
        advantages = batch.advantages(batch.observation[..., 0], gamma=1, gae_lambda=1)
        assert advantages[:, 0, 0].tolist() == [2 * bootstraps - 1, 0]


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_scheme": "QMIX", **PRIORITISED},
        {"learning_scheme": "SAC", **PRIORITISED},
        {"learning_scheme": "DDQN", "gsp": True, **LSTM, **AS_AN_AGENT},
        {"learning_scheme": "MAPPO", "use_lstm": True, "gsp": True, **ATTENTION},
    ],
    ids=lambda settings: settings["learning_scheme"],
)
def test_training_memory_is_within_its_estimate(small, settings):
    def allocated(part):
        if isinstance(part, np.ndarray):
            return {id(part): part.nbytes} if part.base is None else {}
        inside = vars(part).values() if type(part).__module__.startswith("gsp_buffers") else ()
        return dict(ChainMap(*map(allocated, part if isinstance(part, list) else inside)))

    spec = Spec(worlds=4, robots=3, observation_size=31, action_count=50, action_mask=True, transport=True)
    config, spec = ActorConfig(**small | settings | {"mem_size": 10_000}), replace(spec, state_size=200)
    held = sum(allocated(list(Actor(config, spec)._buffers().values())).values())
    assert held <= replay_bytes(config, spec, Parts()) < 2 * held
