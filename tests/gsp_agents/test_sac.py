"""SAC beside a plain update written from the papers, one transition at a time."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

from gsp_agents.learners.distributions import SquashedGaussian
from gsp_buffers import Batch

from .test_learners import (
    INPUTS,
    ROWS,
    adam,
    assert_same_weights,
    batch_for,
    blend,
    columns,
    compiled_or_not,
    descend,
    fix_outputs,
    learner_for,
    mlp,
)


def value_and_entropy(actor, critics, inputs, mask, noise):
    outputs = mlp(actor, inputs)
    if noise is None:
        allowed = [action for action in range(3) if mask is None or mask[action]]
        policy = Categorical(logits=outputs[allowed])
        values = [min(mlp(critic, inputs)[action] for critic in critics) for action in allowed]
        return policy.probs @ torch.stack(values), policy.entropy()
    mean, deviation = outputs[:2], outputs[2:].exp()
    action = (mean + deviation * noise).tanh()
    policy = TransformedDistribution(Normal(mean, deviation), TanhTransform())
    return min(mlp(critic, inputs, action)[0] for critic in critics), -policy.log_prob(action).sum()


@compiled_or_not
@pytest.mark.parametrize(
    ("actions", "weighted", "target_entropy"),
    [("continuous", False, None), ("continuous", True, 5.0), ("discrete", False, None), ("masked", True, None)],
)
def test_sac_updates_match_the_paper(small, actions, weighted, target_entropy, compiled):
    settings = {"initial_temperature": 0.4, "target_entropy": target_entropy, "lr": 6e-3, "compile": compiled}
    config, learner = learner_for(small, "SAC", actions, continuous_actions=actions == "continuous", **settings)
    reference, rng, continuous = deepcopy(learner).double(), np.random.default_rng(3), actions == "continuous"
    actor, critics, log_temperature = reference.head.actor, reference.critics, reference.log_temperature
    actor_adam, critic_adam = adam(3e-3, actor), adam(3e-3, critics)
    temperature_adam, nothing = torch.optim.Adam([log_temperature], 3e-3), [None] * ROWS
    for number in (1, 2, 3):
        batch, temperature = batch_for(config, weighted, number, actions), log_temperature.exp().item()
        state, action, reward, next_obs, discount = columns(batch)
        masks, next_masks = (batch.action_mask, batch.next_action_mask) if actions == "masked" else (nothing, nothing)
        noise, next_noise = (
            torch.tensor(rng.standard_normal((2, ROWS, 2), np.float32)) if continuous else [nothing] * 2
        )

        errors = torch.zeros(ROWS, 2).double()
        for row in range(ROWS):
            ahead = value_and_entropy(actor, reference.target_critics, next_obs[row], next_masks[row], next_noise[row])
            target = (reward[row] + discount[row] * (ahead[0] + temperature * ahead[1])).detach()
            for index, critic in enumerate(critics):
                q = (
                    mlp(critic, state[row], action[row])[0]
                    if continuous
                    else mlp(critic, state[row])[int(action[row])]
                )
                errors[row, index] = target - q
        value_loss = ((errors**2).sum(dim=1) * (torch.tensor(batch.weight) if weighted else 1)).mean()
        descend(critic_adam, value_loss)

        rows = [value_and_entropy(actor, critics, *row) for row in zip(state, masks, noise, strict=True)]
        actor_loss = -sum(value + temperature * entropy for value, entropy in rows) / ROWS
        descend(actor_adam, actor_loss)
        entropy = np.mean([entropy.item() for _, entropy in rows])
        wanted = -2 if continuous else np.mean([0.3 * math.log(3 if mask is None else sum(mask)) for mask in masks])
        descend(temperature_adam, log_temperature[0] * (entropy - (target_entropy or wanted)))
        blend(reference.target_critics, critics, 0.25)

        metrics, ours = learner.update(batch, number, 0.5)
        np.testing.assert_allclose(ours, errors[:, 0].detach(), atol=1e-4)
        expected = {"value_loss": value_loss.item(), "actor_loss": actor_loss.item(), "entropy": entropy}
        assert {name: float(metrics[name]) for name in expected} == pytest.approx(expected, rel=1e-4)
        assert_same_weights(learner, reference)
        # Adam's first steps hardly depend on the size of a gradient, so only its state shows a wrong target entropy.
        average = temperature_adam.state[log_temperature]["exp_avg"].item()
        assert float(learner.temperature_descent.moments[0]) == pytest.approx(average, rel=1e-4)


def test_sac_discrete_target_worked_by_hand(small):
    _, learner = learner_for(small, "SAC", "masked")
    learner.log_temperature.data.fill_(math.log(2))
    fix_outputs(learner.head.actor, [0.0, 9.0, 0.0])
    fix_outputs(learner.critics[0], [1.0, 2.0, 3.0])
    for critic, values in zip(learner.target_critics, ([4.0, 50.0, 9.0], [6.0, 50.0, 8.0]), strict=True):
        fix_outputs(critic, values)
    states, masks = np.zeros((2, INPUTS), np.float32), np.array([[True, False, True]] * 2)
    batch = Batch(states, np.array([0, 2]), np.float32([1, 1]), states, np.float32([0.5, 0]), None, np.arange(2))
    batch.action_mask = batch.next_action_mask = masks
    # The mask leaves an even choice between actions whose lesser values are 4 and 8.
    assert learner.update(batch, 1).errors.tolist() == pytest.approx([1 + 0.5 * (6 + 2 * math.log(2)) - 1, 1 - 3])


def test_sac_continuous_target_worked_by_hand(small, monkeypatch):
    _, learner = learner_for(small, "SAC")
    monkeypatch.setattr(SquashedGaussian, "noise", lambda self, rng, rows: np.float32([[0, 1]]))
    learner.log_temperature.data.fill_(math.log(2))
    fix_outputs(learner.head.actor, [0.0, math.atanh(0.6) - 1, 0.0, 0.0])
    for critic, value in zip([learner.critics[0], *learner.target_critics], [1.0, 6.0, 4.0], strict=True):
        fix_outputs(critic, [value])
    states, action = np.zeros((1, INPUTS), np.float32), np.zeros((1, 2), np.float32)
    batch = Batch(states, action, np.float32([3]), states, np.float32([0.5]), None, np.arange(1))
    # The next action is (0, 0.6), where the slopes of tanh are 1 and 0.64.
    log_prob = -math.log(math.tau) - 1 / 2 - math.log(0.64)
    assert learner.update(batch, 1).errors.tolist() == pytest.approx([3 + 0.5 * (4 - 2 * log_prob) - 1])


@pytest.mark.parametrize("actions", ["continuous", "discrete"])
@pytest.mark.parametrize(("target_entropy", "rises"), [(10.0, True), (-10.0, False)])
def test_sac_temperature_rises_only_when_entropy_is_short(small, actions, target_entropy, rises):
    config, learner = learner_for(small, "SAC", actions, target_entropy=target_entropy)
    first, second = (learner.update(batch_for(config, actions=actions), n).metrics["temperature"] for n in (1, 2))
    assert (second > first) == rises


@compiled_or_not
def test_sac_stays_finite_where_its_actions_saturate(small, compiled):
    config, learner = learner_for(small, "SAC", compile=compiled)
    fix_outputs(learner.head.actor, [200.0, -200.0, 100.0, -100.0])
    assert all(each.isfinite() for each in learner.update(batch_for(config), 1).metrics.values())
    assert all(weight.isfinite().all() for weight in learner.parameters())
