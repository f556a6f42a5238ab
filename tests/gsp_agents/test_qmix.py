"""QMIX beside a plain update written from the paper, and on the paper's two-step game."""

import runpy
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from ruamel.yaml import YAML
from torch.nn.functional import elu

from gsp_agents import Actor, ActorConfig, PettingZooEnvironment, TrainingLoop, evaluate
from gsp_agents.learners.qmix import Mixer
from gsp_agents.stores.teams import TeamBatch

from .test_learners import (
    INPUTS,
    ROWS,
    STATE,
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
    team_encoding,
)

ROOT = Path(__file__).parents[2]


def mixed(mixer, values, inputs, state):
    """One team's value, from the robots that are present."""
    robots = team_encoding(mixer.encoder, inputs, torch.tensor(state).double())
    team = sum(robots) / len(robots)
    first = torch.stack([mixer.first_weights(robot).abs() for robot in robots]) / len(robots)
    hidden = elu(torch.stack(values) @ first + mixer.first_bias(team))
    return hidden @ mixer.second_weights(team).abs() + mlp(mixer.second_bias, team)[0]


@compiled_or_not
@pytest.mark.parametrize(("actions", "weighted"), [("discrete", False), ("masked", True)])
def test_qmix_updates_match_the_paper(small, actions, weighted, compiled):
    config, learner = learner_for(small, "QMIX", actions, mixer_size=8, replace_target_counter=2, compile=compiled)
    reference = deepcopy(learner).double()
    q, optimizer = reference.head.q, adam(config.lr / 2, reference.head, reference.mixer)
    for number in (1, 2, 3):
        batch, errors = batch_for(config, weighted, number, actions), []
        for row, (inputs, action, target, next_obs, discount) in enumerate(zip(*columns(batch), strict=True)):
            if discount:
                here, ahead = np.flatnonzero(batch.next_present[row]), []
                for robot in here:
                    allowed = np.flatnonzero(batch.next_action_mask[row, robot] if actions == "masked" else [1, 1, 1])
                    best = allowed[mlp(q, next_obs[robot])[allowed].argmax()]
                    ahead.append(mlp(reference.target, next_obs[robot])[best])
                target += discount * mixed(reference.target_mixer, ahead, next_obs[here], batch.next_state[row])
            here = np.flatnonzero(batch.present[row])
            values = [mlp(q, inputs[robot])[int(action[robot])] for robot in here]
            errors.append(target - mixed(reference.mixer, values, inputs[here], batch.state[row]))
        errors = torch.stack(errors)
        descend(optimizer, loss := (errors**2 * (torch.tensor(batch.weight) if weighted else 1)).mean())
        blend(reference.target, q, number == 2)
        blend(reference.target_mixer, reference.mixer, number == 2)
        metrics, ours = learner.update(batch, number, 0.5)
        np.testing.assert_allclose(ours, errors.detach(), atol=1e-4)
        assert float(metrics["value_loss"]) == pytest.approx(loss.item(), rel=1e-4)
        assert_same_weights(learner, reference)


def test_qmix_target_worked_by_hand(small):
    _, learner = learner_for(small, "QMIX", "masked", mixer_size=1)
    fix_outputs(learner.head.q, [1.0, 3.0, 2.0])
    fix_outputs(learner.target, [7.0, 4.0, 6.0])
    for mixer, last_bias in ((learner.mixer, 10.0), (learner.target_mixer, 20.0)):
        fix_outputs(mixer.second_bias, [last_bias])
        for layer, value in ((mixer.first_weights, -2), (mixer.first_bias, 1), (mixer.second_weights, -3)):
            layer.weight.data.zero_()
            layer.bias.data.fill_(value)
    inputs, state = np.zeros((1, 3, INPUTS), np.float32), np.zeros((1, STATE), np.float32)
    now = inputs, np.array([[True, True, False]]), state, np.array([[0, 1, 2]]), np.float32([5])
    later = inputs, np.array([[False, True, True]]), state, np.array([[[1, 0, 0], [1, 1, 1], [1, 0, 1]]], bool)
    # The values taken are 1 and 3. Next, the online network picks actions 1 and 2, which the target values at 4 and 6.
    value, next_value = 3 * (2 * 2 + 1) + 10, 3 * (2 * 5 + 1) + 20
    batch = TeamBatch(*now, *later, np.float32([0.5]), None, np.arange(1))
    assert learner.update(batch, 1).errors.tolist() == [5 + 0.5 * next_value - value]


@pytest.fixture
def mixing():
    """A mixer, and its arguments for four robots."""
    torch.manual_seed(0)
    values, inputs, present = 5 * torch.randn(4, ROWS), torch.randn(4, ROWS, INPUTS), torch.rand(4, ROWS) < 0.7
    return Mixer(INPUTS, STATE, 16), values, inputs, present, torch.randn(ROWS, STATE)


def test_qmix_team_value_rises_with_each_present_robots(mixing):
    mixer, values, inputs, present, state = mixing
    (grad,) = torch.autograd.grad(mixer(values.requires_grad_(), inputs, present, state).sum(), values)
    assert (grad[present] > 0).all()
    assert (grad[~present] == 0).all()


def test_qmix_mixer_ignores_the_order_and_padding_of_robots(mixing):
    mixer, values, inputs, present, state = mixing
    expected, order = mixer(values, inputs, present, state), [2, 0, 3, 1]
    torch.testing.assert_close(mixer(values[order], inputs[order], present[order], state), expected)
    padded = torch.cat([9 * values, values]), torch.cat([9 * inputs, inputs]), torch.cat([present & False, present])
    torch.testing.assert_close(mixer(*padded, state), expected)
    assert not torch.allclose(mixer(values, inputs, present, -state), expected)


@pytest.mark.parametrize("seed", [1, 2, 4])  # Untrained, these do not get 8 by luck.
@pytest.mark.parametrize(("scheme", "expected"), [("QMIX", 8), ("DDQN", 7)])
def test_qmix_solves_the_two_step_game_that_independent_learners_fail(scheme, expected, seed):
    recipe = YAML(typ="safe", pure=True).load(ROOT / "recipes/two-step-game.yaml")
    path, name = recipe["simulator"].split(":")[1:]
    game = runpy.run_path(str(ROOT / path))[name]
    settings = {key: value for key, value in recipe.items() if key in ActorConfig.model_fields}
    settings |= {"learning_scheme": scheme, "seed": seed, "lr_decay_steps": 1500, "device": "cpu"}
    environment = PettingZooEnvironment(game, recipe["num_worlds"])
    TrainingLoop(actor := Actor(settings, environment.spec), environment).run(1500)
    assert evaluate(actor.team(1), PettingZooEnvironment(game)).metrics["eval/return"] == expected
