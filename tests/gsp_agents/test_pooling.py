"""Pooled inputs, and the teams of any size that they allow."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from gsp_agents import Actor, BuiltinEnvironment, StepError, make_simulator
from gsp_agents.pooling import pooled
from gsp_agents.team import Team

NAN = math.nan
SIZES = [2, 3, 6]


def test_pooling_worked_by_hand():
    heard = torch.tensor([[[1.0, -4], [NAN, NAN], [7, -2]], [[NAN, NAN], [5, 6], [NAN, NAN]], [[NAN, NAN]] * 3])
    assert pooled(heard).tolist() == [[4, -3, 3, 1, 1, -4, 7, -2], [5, 6, 0, 0, 5, 6, 5, 6], [0] * 8]


@pytest.mark.parametrize("values", [[1, 2, 5, 8], [1, NAN, 2, 5, NAN, NAN, 8]])
def test_pooling_on_a_ring_spaces_those_heard_evenly(values):
    """They stand at 0, 90, 180 and 270 degrees from the listener."""
    expected = [4, math.sqrt(7.5), 1, 8, 1, (1 - 5) / 4, (2 - 8) / 4]
    found = pooled(torch.tensor(values, dtype=torch.float32)[None, :, None], on_ring=True)
    assert found[0].tolist() == pytest.approx(expected, abs=1e-6)


class LossesByListener:
    """Stands in for the radio's generator, so that a listener loses the same messages in a team of any width."""

    def __init__(self):
        self.calls = 0

    def random(self, shape):
        self.calls += 1
        return np.broadcast_to(np.random.default_rng(self.calls).random(shape[1])[:, None, None], shape)


def alone(step, world):
    size, row = SIZES[world], step.rows([world])
    own = {name: getattr(row, name)[:, :size] for name in ("observation", "reward", "alive", "robot_states")}
    return replace(row, **own, world_ids=np.zeros(1, int), team_sizes=None)


@pytest.fixture
def mixed():
    simulator = make_simulator(
        "builtin", num_robots=SIZES, action_repeat=10, max_ticks=60, max_num_robot_failures=1, chance_failure=1
    )
    environment = BuiltinEnvironment(simulator, len(SIZES), continuous=True)
    environment.reset(0)
    return environment


@pytest.mark.parametrize(
    "settings",
    [
        {"compile": True, "broadcast": True, "global_knowledge": True, "message_loss": 0.4, "message_delay": 1},
        {"recurrent": True, "message_delay": 2},
        {"neighbors": True, "global_knowledge": True},
        {"neighbors": True, "neighbor_hops": 2, "pooling": False, "message_loss": 0.4, "message_delay": 1},
    ],
    ids=["broadcast", "shared", "neighbors", "lossy neighbors"],
)
def test_pooling_world_of_a_mixed_run_acts_as_it_would_alone(small, mixed, tmp_path, settings):
    small |= {"learning_scheme": "MAPPO", "continuous_actions": True, "use_lstm": True, "compile": False}
    small |= {"observation_scaling": "transport", "gsp": True, "gsp_message": "drive", "pooling": True} | settings
    actor, generator = Actor(small, mixed.spec), torch.Generator().manual_seed(0)
    for weight in actor.policy.requires_grad_(False).parameters():
        weight.normal_(0, 0.2, generator=generator)
    actor.save(tmp_path / "actor")
    together, apart = Team(actor.policy, len(SIZES), LossesByListener()), []
    for size in SIZES:
        single = Actor(small | {"compile": False}, replace(mixed.spec, worlds=1, robots=size))
        single.restore_policy(tmp_path / "actor")
        apart.append(Team(single.policy, 1, LossesByListener()))
    for _ in range(10):
        found = together.choose(step := mixed.receive())
        for world, team in enumerate(apart):
            expected = team.choose(alone(step, world))
            for name in ("inputs", "prediction", "state", "action"):
                own = getattr(found, name)[[world], : SIZES[world]]
                np.testing.assert_allclose(own, getattr(expected, name), atol=1e-5, err_msg=name)
        mixed.send(step.world_ids, found.action)


@pytest.mark.parametrize("key", ["gsp", "global_knowledge"])
def test_pooling_is_needed_for_mixed_teams(small, mixed, key):
    with pytest.raises(StepError, match="need pooling"):
        Actor(small | {"learning_scheme": "TD3", key: True}, mixed.spec).act(mixed.receive())
