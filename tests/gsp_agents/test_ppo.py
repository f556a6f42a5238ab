"""IPPO and MAPPO beside a plain update written from the papers, one robot's step at a time."""

import math
from copy import deepcopy
from itertools import cycle, islice, product

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, Normal

from gsp_agents.learners.normalisation import ReturnScale
from gsp_buffers import Rollout

from .test_learners import (
    INPUTS,
    ROBOTS,
    adam,
    assert_same_weights,
    batch_for,
    compiled_or_not,
    descend,
    fix_outputs,
    learner_for,
    mlp,
    team_encoding,
)

GAMMA, LAMBDA = 0.9, 0.8


def double(array):
    return torch.tensor(array, dtype=torch.float64)


def log_prob_and_entropy(actor, features, actions, action, mask):
    outputs = mlp(actor, features)
    if actions == "continuous":
        policy = Independent(Normal(outputs, actor.log_std.exp()), 1)
        return policy.log_prob(double(action)), policy.entropy()
    if actions == "multi":
        policies = Categorical(logits=outputs[:3]), Categorical(logits=outputs[3:])
        picks = np.abs(action[0] - [-2 / 3, 0, 2 / 3]).argmin(), np.abs(action[1] - [-1 / 2, 1 / 2]).argmin()
        log_prob = sum(policy.log_prob(torch.tensor(pick)) for policy, pick in zip(policies, picks, strict=True))
        return log_prob, sum(policy.entropy() for policy in policies)
    allowed = [index for index in range(3) if mask is None or mask[index]]
    policy = Categorical(logits=outputs[allowed])
    return policy.log_prob(torch.tensor(allowed.index(action))), policy.entropy()


class PlainPpo:
    """It borrows only the learner's weights."""

    def __init__(self, learner, config, actions):
        self.networks, self.config, self.actions = deepcopy(learner).double(), config, actions
        self.adam, self.rng = adam(config.lr / 2, self.networks), np.random.default_rng(3)
        self.all_returns, self.mean, self.deviation, self.clipped = [], 0, 1, set()

    def features(self, rollout, times, world, robot):
        """At each of `times`, starting from the memory stored for the first."""
        encoder, inputs = self.networks.head.encoder, double(rollout.observation[times, world, robot])
        if encoder is None:
            return list(inputs)
        features, memory = [], tuple(double(rollout.memory[times[0], world, robot]).view(2, 2, 8))
        for t, each in zip(times, inputs, strict=True):
            output, memory = encoder.lstm(encoder.embedding(each)[None], memory)
            features.append(torch.cat([each, encoder.read_out(output[0])]))
            if t < len(rollout.valid) and not rollout.valid[t, world, robot]:
                memory = None
        return features

    def values(self, rollout, t, world, features):
        """Both `features` and the result are by robot."""
        critic, here = self.networks.critic, [robot for robot in features if rollout.present[t, world, robot]]
        if self.config.learning_scheme == "IPPO":
            return {robot: mlp(critic, features[robot])[0] for robot in here}
        encoded = team_encoding(critic.encoder, [features[robot] for robot in here], double(rollout.state[t, world]))
        return {robot: mlp(critic.output, each)[0] for robot, each in zip(here, encoded, strict=True)}

    @torch.no_grad()
    def advantages_and_returns(self, rollout):
        value, (steps, worlds, _) = {}, rollout.valid.shape
        for t, world in product(range(steps + 1), range(worlds)):
            features = {robot: self.features(rollout, [t], world, robot)[0] for robot in range(ROBOTS)}
            for robot, scaled in self.values(rollout, t, world, features).items():
                value[t, world, robot] = self.mean + self.deviation * float(scaled)
        advantages, returns = np.zeros((2, *rollout.valid.shape))
        for start, *stream in np.argwhere(rollout.valid):
            for t in range(start, steps):
                if not rollout.valid[t, *stream]:
                    break
                ahead = 0 if rollout.terminated[t, *stream] else GAMMA * value[t + 1, *stream]
                error = rollout.reward[t, *stream] + ahead - value[t, *stream]
                advantages[start, *stream] += (GAMMA * LAMBDA) ** (t - start) * error
            returns[start, *stream] = advantages[start, *stream] + value[start, *stream]
        return advantages, returns

    def update(self, rollout):
        config, valid = self.config, rollout.valid
        advantages, returns = self.advantages_and_returns(rollout)
        self.all_returns += list(returns[valid])
        self.mean, self.deviation = np.mean(self.all_returns), np.std(self.all_returns)
        advantages = (advantages - advantages[valid].mean()) / advantages[valid].std()
        returns = (returns - self.mean) / self.deviation

        length = config.sequence_length if config.use_lstm else 1
        spans = [list(range(len(valid)))[start : start + length] for start in range(0, len(valid), length)]
        groups = [list(range(ROBOTS))] if config.learning_scheme == "MAPPO" else [[robot] for robot in range(ROBOTS)]
        pieces = [(t, w, group) for t, w, group in product(spans, range(2), groups) if valid[t, w][:, group].any()]
        size, metrics = config.batch_size // (length * len(groups[0])), []
        for _ in range(config.ppo_epochs):
            shuffled = cycle(pieces[index] for index in self.rng.permutation(len(pieces)))
            for _ in range(math.ceil(len(pieces) / size)):
                minibatch = islice(shuffled, size)
                terms = [each for piece in minibatch for each in self.terms(rollout, advantages, returns, *piece)]
                actor_loss, value_loss, entropy, _ = means = torch.stack(terms).mean(dim=0)
                descend(self.adam, actor_loss + 0.7 * value_loss - 0.05 * entropy, config.max_grad_norm)
                metrics.append(means.tolist())
        return dict(zip(["actor_loss", "value_loss", "entropy", "approx_kl"], np.mean(metrics, axis=0), strict=True))

    def terms(self, rollout, advantages, returns, times, world, robots):
        unrolled = {robot: self.features(rollout, times, world, robot) for robot in robots}
        for place, t in enumerate(times):
            features = {robot: unrolled[robot][place] for robot in robots}
            for robot, value in self.values(rollout, t, world, features).items():
                if not rollout.valid[at := (t, world, robot)]:
                    continue
                mask = None if rollout.action_mask is None else rollout.action_mask[at]
                log_prob, entropy = log_prob_and_entropy(
                    self.networks.head.actor, features[robot], self.actions, rollout.action[at], mask
                )
                ratio = (log_prob - float(rollout.log_prob[at])).exp()
                gain = min(ratio * advantages[at], ratio.clamp(0.8, 1.2) * advantages[at])
                self.clipped.add(bool(gain != ratio * advantages[at]))
                yield torch.stack([-gain, (value - returns[at]) ** 2, entropy, ratio - 1 - ratio.log()])


@compiled_or_not
@pytest.mark.parametrize(
    ("scheme", "actions", "lstm"),
    [
        *product(["IPPO", "MAPPO"], ["discrete", "masked", "continuous", "multi"], [False]),
        ("IPPO", "continuous", True),
        ("MAPPO", "masked", True),
    ],
)
def test_ppo_updates_match_the_paper(small, scheme, actions, lstm, compiled):
    settings = {"gamma": GAMMA, "gae_lambda": LAMBDA, "value_coef": 0.7, "entropy_coef": 0.05, "ppo_epochs": 2}
    settings |= {"use_lstm": lstm, "sequence_length": 3, "batch_size": 18, "max_grad_norm": 0.5 if lstm else None}
    config, learner = learner_for(small, scheme, actions, compile=compiled, **settings)
    reference = PlainPpo(learner, config, actions)
    for number in (1, 2):
        rollout = batch_for(config, seed=number, actions=actions)
        expected, metrics = reference.update(rollout), learner.update(rollout, number, 0.5).metrics
        assert {name: float(metrics[name]) for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
        assert learner.return_scale.mean_and_deviation == pytest.approx((reference.mean, reference.deviation), 1e-5)
        assert_same_weights(learner, reference.networks)
    assert reference.clipped == {False, True}


@pytest.mark.parametrize("scheme", ["IPPO", "MAPPO"])
def test_ppo_losses_worked_by_hand(small, scheme):
    _, learner = learner_for(small, scheme, gamma=0.5, gae_lambda=0.5, ppo_epochs=1, rollout_length=2)
    fix_outputs(learner.head.actor, np.log([0.5, 0.25, 0.25]))
    fix_outputs(learner.critic.output if scheme == "MAPPO" else learner.critic, [2.0])
    steps = lambda *values: np.reshape(values, (-1, 1, 1))  # noqa: E731
    rollout = Rollout(
        observation=np.zeros((3, 1, 1, INPUTS), np.float32),
        present=steps(True, True, True),
        memory=np.zeros((3, 1, 1, 0), np.float32),
        state=np.zeros((3, 1, 2), np.float32),
        action=steps(0, 1),
        log_prob=np.log(steps(0.25, 0.125), dtype=np.float32),
        action_mask=None,
        reward=np.float32(steps(2, 6)),
        terminated=steps(False, True),
        valid=steps(True, True),
    )
    # The TD errors are 2 + 1 - 2 = 1 and 6 - 2 = 4, so the advantages are 2 and 4, and the returns 4 and 6.
    # Normalised, both pairs are -1 and 1. Both ratios are 2, which is clipped only where the advantage is positive.
    expected = {
        "actor_loss": -(2 * -1 + 1.2 * 1) / 2,
        "value_loss": ((2 + 1) ** 2 + (2 - 1) ** 2) / 2,
        "entropy": 1.5 * math.log(2),
        "approx_kl": 2 - 1 - math.log(2),
        "value": 5,
    }
    assert {name: float(each) for name, each in learner.update(rollout, 1).metrics.items()} == pytest.approx(
        expected, rel=1e-5
    )


def test_ppo_learns_nothing_from_a_rollout_without_steps(small):
    config, learner = learner_for(small, "MAPPO")
    rollout, before = batch_for(config), deepcopy(learner.state_dict())
    rollout.valid[:] = False
    assert learner.update(rollout, 1).metrics == {}
    torch.testing.assert_close(learner.state_dict(), before, rtol=0, atol=0)


def test_ppo_return_scale_forgets_old_returns_and_never_divides_by_zero():
    scale = ReturnScale()
    scale.add(np.float32([7, 7]))
    assert scale.mean_and_deviation == (7, 1e-4)
    for returns in [[6, 8]] * 100 + [[-30, -10]] * 500:
        scale.add(np.float32(returns))
    assert scale.mean_and_deviation == pytest.approx((-20, 10), rel=1e-3)


@pytest.mark.parametrize("actions", ["discrete", "masked", "continuous", "multi"])
@torch.no_grad()
def test_ppo_head_draws_from_the_distribution_that_it_reports(small, actions):
    _, learner = learner_for(small, "IPPO", actions)
    head, rows, inputs = learner.head, 20_000, 10 * torch.randn(INPUTS)
    mask = [True, False, True] if actions == "masked" else None
    noise = torch.from_numpy(head.distribution.noise(np.random.default_rng(0), rows))
    given = inputs.expand(rows, -1), torch.zeros(rows, 0)
    masks = None if mask is None else torch.tensor(mask).expand(rows, -1)
    (drawn, log_probs, _), mode = head.sample(*given, noise, masks), head(*given, masks)[0][0]
    for action, log_prob in zip(drawn[:10], log_probs, strict=False):
        expected = log_prob_and_entropy(head.actor, inputs, actions, action.numpy(), mask)[0]
        assert float(log_prob) == pytest.approx(float(expected), abs=1e-4)
    if actions == "continuous":
        torch.testing.assert_close(drawn.std(dim=0), head.actor.log_std.exp(), rtol=0.02, atol=0)
        torch.testing.assert_close(drawn.mean(dim=0).clamp(-1, 1), mode, rtol=0, atol=0.02)
    else:
        _, firsts, counts = np.unique(drawn, axis=0, return_index=True, return_counts=True)
        np.testing.assert_allclose(counts / rows, log_probs[firsts].exp(), atol=0.01)
        assert torch.equal(mode, drawn[log_probs.argmax()])
