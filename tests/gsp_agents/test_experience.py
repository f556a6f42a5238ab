"""What reaches the buffers, from a task whose observations say where they came from."""

import numpy as np
import pytest

from gsp_agents import Actor, Spec, Step, TrainingLoop, evaluate

WORLD, ROBOT, EPISODE, TIME = range(4)
LENGTH, FAILS_AT = 5, 3


class Numbered:
    """World 0 times out, 1 terminates, and 2 is interrupted once. Robot 1 fails. World 2 answers at half the pace."""

    spec = Spec(worlds=3, robots=2, observation_size=31, action_count=2, transport=True)

    def reset(self, seed, *, held_out=False):
        self.episode, self.time, self.ready, self.calls = np.zeros(3, int), np.zeros(3, int), {0, 1, 2}, 0

    def send(self, world_ids, actions):
        for world in world_ids.tolist():
            ended = self.time[world] == LENGTH
            self.episode[world] += ended
            self.time[world] = 0 if ended else self.time[world] + 1
            self.ready.add(world)

    def receive(self):
        self.calls += 1
        ids = np.array(sorted(self.ready - ({2} if self.calls % 2 and self.ready != {2} else set())))
        self.ready -= set(ids.tolist())
        time, episode = self.time[ids], self.episode[ids]
        observation = np.zeros((len(ids), 2, 31), np.float32)
        for entry, values in enumerate([ids[:, None], np.arange(2), episode[:, None], time[:, None]]):
            observation[..., entry] = values
        observation[..., 10] = 8 * time[:, None]  # So that the proximity message is the time.
        interrupted = (time == LENGTH) & (ids == 2) & (episode == 0)
        return Step(
            world_ids=ids,
            observation=observation,
            reward=np.repeat(time[:, None], 2, axis=1).astype(np.float32),
            alive=np.stack([time >= 0, time < FAILS_AT], axis=1),
            terminated=(time == LENGTH) & (ids == 1),
            truncated=(time == LENGTH) & (ids != 1) & ~interrupted,
            interrupted=interrupted,
            label=(time / 1000).astype(np.float32),
            latest_label=(time / 1000).astype(np.float32),
        )


def filled(small, **settings):
    actor = Actor(small | {"warmup": 1000, "gamma": 0.5} | settings, Numbered.spec)
    TrainingLoop(actor, Numbered()).run(90)
    return actor


@pytest.mark.parametrize("n", [1, 3])
def test_experience_bootstraps_all_but_terminations_within_one_episode(small, n):
    batch = filled(small, n_step=n, reward_scale=0.25)._experience.buffer.sample(5000)
    before, after = batch.observation, batch.next_observation
    np.testing.assert_array_equal(after[:, :TIME], before[:, :TIME])
    interrupted = (before[:, WORLD] == 2) & (before[:, EPISODE] == 0)
    last = np.where(before[:, ROBOT] == 1, FAILS_AT - 1, LENGTH - interrupted)
    np.testing.assert_array_equal(after[:, TIME], np.minimum(before[:, TIME] + n, last))
    spans = (after[:, TIME] - before[:, TIME]).astype(int)
    terminal = (before[:, WORLD] == 1) & (after[:, TIME] == LENGTH)
    np.testing.assert_array_equal(batch.discount, np.where(terminal, 0, 0.5**spans))
    returns = [sum(0.5**k * (t + 1 + k) for k in range(span)) for t, span in zip(before[:, TIME], spans, strict=True)]
    np.testing.assert_allclose(batch.reward, 0.25 * np.array(returns))
    assert set(before[:, TIME]) == set(range(LENGTH))
    assert interrupted.any()


@pytest.mark.parametrize("training", ["regression", "ddpg"])
def test_experience_pairs_what_was_heard_with_the_next_turn(small, training):
    settings = {"gsp": True, "attention": True, "gsp_sequence_length": 3, "gsp_training": training, "noise": 0}
    batch = filled(small, **settings)._gsp.buffer.sample(2000)
    windows = (batch.inputs if training == "regression" else batch.observation.reshape(-1, 3, 2))[..., 0]
    now = windows[:, -1]
    np.testing.assert_allclose(windows, np.maximum(now[:, None] + [-2, -1, 0], 0))
    if training == "regression":
        np.testing.assert_allclose(batch.labels[:, 0], (now + 1) / 10, rtol=1e-5)
    else:
        np.testing.assert_allclose(batch.reward, -((batch.action[:, 0] - (now + 1) / 10) ** 2), rtol=1e-4)
        np.testing.assert_allclose(batch.next_observation[:, -2], now + 1)


def test_experience_horizon_is_the_mean_of_labels_within_one_episode(small):
    actor = filled(small, gsp=True, gsp_horizon=3)
    batch = actor._gsp.buffer.sample(2000)
    now = batch.inputs[:, -1, 0]
    assert set(now.round()) == {0, 1, 2}
    np.testing.assert_allclose(batch.labels[:, 0], (now + 2) / 10, rtol=1e-5)
    team = actor.team()
    team.policy.predictor.forward = lambda window: (window[:, :1] + 2) / 10
    metrics = evaluate(team, Numbered()).metrics
    assert metrics["gsp/r2"] == pytest.approx(1)
    assert metrics["gsp/label_std"] == pytest.approx(np.std(3 * [2, 3, 4] + [2, 3]) / 10, rel=1e-5)


def test_evaluation_scores_one_whole_episode_a_world(small):
    team = Actor(small | {"gsp": True}, Numbered.spec).team()
    team.policy.predictor.forward = lambda window: window[:, :1] / 10 + 0.05  # Always 0.05 below the label.
    result = evaluate(team, Numbered())
    assert result.returns.tolist() == [15] * 3
    assert result.steps.tolist() == [LENGTH] * 3
    whole, broken_off = [1, 2, 3, 4, 5, 1, 2], [1, 2, 3, 4, 1, 2]
    variance = np.var(np.array(3 * whole + broken_off) / 10)
    assert result.metrics["gsp/r2"] == pytest.approx(1 - 0.05**2 / variance, rel=1e-5)
    assert result.metrics["gsp/r2_previous_tick"] == pytest.approx(1 - 0.1**2 / variance, rel=1e-5)


@pytest.mark.parametrize("learn_every", [0.5, 4])
def test_training_updates_at_the_asked_rate(swarm, learn_every):
    loop = swarm(learn_every=learn_every)
    loop.run(30)
    before = loop.actor.updates
    loop.run(30 + 24)
    assert loop.actor.updates - before == 24 / learn_every
