"""The spaces that tasks declare, and the forms in which they give their values."""

import math
from collections import OrderedDict
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from onnxruntime import InferenceSession
from pettingzoo import ParallelEnv

from gsp_agents import Actor, PettingZooEnvironment, Spec, StepError, TrainingLoop, evaluate
from gsp_agents.actions import in_task_units, random_policy

UNIT, TWO = Box(0, 1, (1,)), Discrete(2)


class Pays(gymnasium.Env):
    """One step, whose reward is the sum of the action. `says` replaces parts of what the step returns."""

    def __init__(self, actions=TWO, observations=UNIT, sign=1, **says):
        self.action_space, self.observation_space, self.sign, self.says, self.sent = (
            actions,
            observations,
            sign,
            says,
            [],
        )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.sent.append(np.ravel(action).tolist())
        observation, reward = self.observation_space.sample(), self.sign * float(np.sum(action))
        row = {"observation": observation, "reward": reward, "terminated": True, "truncated": False, "info": {}}
        return tuple((row | self.says).values())


def sent_to(environment):
    return np.array([action for world in environment._worlds for action in world.unwrapped.sent])


def trained(environment, settings, steps):
    loop = TrainingLoop(Actor(settings, environment.spec), environment)
    loop.run(steps)
    return loop


@pytest.mark.parametrize(("low", "high", "sign", "best"), [(0, 3, 1, 3), (-3, 2, -1, 3)])
def test_spaces_integer_box_is_learned_up_to_its_bound(small, gym, low, high, sign, best):
    task = partial(gym, Pays, 8, actions=Box(low, high, (1,), np.int64), sign=sign)
    settings = small | {"learning_scheme": "DDPG", "lr": 1e-2, "warmup": 100, "batch_size": 32}
    assert evaluate(trained(task(), settings, 400).actor.team(), task()).returns.tolist() == [best] * 8


@pytest.mark.parametrize("box", [Box(-2, 1, (), np.int8), Box(252, 255, (2, 2), np.uint8), Box(0, 1, (1,), bool)])
@pytest.mark.parametrize("explorer", ["warm-up", "baseline"])
def test_spaces_integer_box_is_explored_evenly(small, gym, box, explorer):
    environment = gym(Pays, 40, actions=box)
    if explorer == "baseline":
        for seed in range(15):
            evaluate(random_policy(environment.spec, seed), environment)
    else:
        trained(environment, small | {"learning_scheme": "TD3", "warmup": 2000}, 1200)
    values, counts = np.unique(sent_to(environment), return_counts=True)
    assert values.tolist() == list(range(int(box.low.min()), int(box.high.max()) + 1))
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_spaces_float_box_is_never_left_and_its_bounds_are_reached(small, gym, dtype, shape):
    box = Box(dtype(0.1), dtype(0.3), shape, dtype)
    environment = gym(Pays, 10, actions=box)
    trained(environment, small | {"learning_scheme": "DDPG", "noise": 5, "warmup": 0, "batch_size": 100}, 60)
    sent = sent_to(environment)
    np.testing.assert_allclose([sent.min(), sent.max()], [box.low.min(), box.high.max()], rtol=1e-6)


@pytest.mark.parametrize(("integers", "low", "high"), [(False, (0.1, -0.3), (0.3, 0.7)), (True, (0, -3), (3, 2))])
def test_spaces_export_gives_the_actors_actions_within_the_bounds(small, tmp_path, integers, low, high):
    spec = Spec(observation_size=1, action_low=low, action_high=high, integer_actions=integers)
    actor = Actor(small | {"learning_scheme": "DDPG", "hidden_sizes": [1]}, spec)
    for weight, value in zip(actor.policy.requires_grad_(False).parameters(), [1, 0, 1, -20], strict=True):
        weight.fill_(value)  # The action is tanh(observation - 20).
    actor.export_onnx(tmp_path)
    observation = np.float32([0, *np.linspace(18.01, 22, 40), 40])[:, None]
    (action,) = InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": observation})
    assert action.dtype == (np.int64 if integers else np.float32)
    assert ((np.float64(low) <= action) & (action <= np.float64(high))).all()
    np.testing.assert_allclose(action[[0, -1]], [low, high], atol=1e-6)
    np.testing.assert_allclose(action, in_task_units(np.tanh(observation - 20), spec), atol=1e-6)


@pytest.mark.parametrize(
    ("spaces", "said"),
    [
        ({"actions": Box(0, np.inf, (1,))}, r"actions Box\(0.0, inf"),
        ({"actions": Box(0, np.inf, (1,), np.int64)}, "bounded Box"),
        ({"actions": Box(np.finfo("f").min, np.finfo("f").max, (1,))}, "bounds that the task really uses"),
        ({"actions": Tuple([TWO, TWO])}, "actions Tuple"),
        ({"observations": Sequence(TWO)}, "observations Sequence.* no fixed size"),
        ({"observations": gymnasium.Space()}, "no fixed size"),
    ],
)
def test_spaces_that_cannot_be_learned_are_refused_by_name(gym, spaces, said):
    with pytest.raises(ValueError, match=f"Tiny-v0 .*{said}"):
        gym(Pays, **spaces)


@pytest.mark.parametrize(
    "arguments",
    [
        {"reward": np.float32([1]), "terminated": np.array([True]), "truncated": np.array([False])},
        {"reward": torch.ones(1, 1), "terminated": 1, "truncated": np.True_, "info": {"is_success": np.ones(1)}},
        {"reward": 1, "observations": Box(0, 255, (8, 8, 3), np.uint8), "actions": Discrete(3, start=-5)},
        {"reward": True, "observations": Tuple([MultiDiscrete([2, 3]), Discrete(2, start=4), MultiBinary(2)])},
    ],
)
def test_spaces_values_train_in_any_usual_form(small, gym, arguments):
    environment = gym(Pays, 2, **arguments)
    environment.receive()
    environment.send(np.array([0]), np.zeros((1, 1), int))
    environment.receive()
    environment.send(np.arange(2), np.zeros((2, 1), int))
    mixed = environment.receive()  # One world begins an episode as the other ends one.
    assert (mixed.reward.tolist(), mixed.terminated.tolist(), mixed.truncated.any()) == (
        [[0], [1]],
        [False, True],
        False,
    )
    metrics = trained(environment, small, 40).take_metrics()
    assert (metrics["train/return"], metrics["train/updates"] > 0) == (1, True)


@pytest.mark.parametrize(
    ("says", "said"),
    [
        ({"reward": math.nan}, "reward of Tiny-v0 is NaN"),
        ({"reward": np.float32([-np.inf])}, "reward of Tiny-v0 is NaN or infinite"),
        ({"reward": np.ones(2)}, "reward of Tiny-v0 should be one number"),
        ({"reward": None}, "reward of Tiny-v0 should be one number"),
        ({"terminated": [True, False]}, "terminated flag of Tiny-v0 should be one number"),
        ({"observation": np.zeros(2)}, "observation of Tiny-v0 does not fit .* 2 entries, not 1"),
    ],
)
def test_spaces_values_that_mean_nothing_are_named_even_for_a_baseline(gym, says, said):
    environment = gym(Pays, **says)
    with pytest.raises(StepError, match=said):
        evaluate(random_policy(environment.spec, 0), environment)


def test_spaces_worlds_may_share_one_observation_array(gym):
    shared = np.zeros(1, np.float32)

    class Reusing(Pays):
        def step(self, action):
            shared[0] = action
            return shared, 0.0, False, False, {}

    environment = gym(Reusing, 2)
    environment.receive()
    environment.send(np.arange(2), np.array([[0], [1]]))
    assert environment.receive().observation.ravel().tolist() == [0, 1]


class Pair(ParallelEnv):
    """Two steps, with rewards and flags as arrays of one entry."""

    possible_agents = ("a", "b")

    def __init__(self, spaces=(UNIT, UNIT), seen=None):
        self.observation_space, self.seen = dict(zip("ab", spaces, strict=True)).get, seen

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["a", "b"], 0
        return self.observe(), {}

    def step(self, actions):
        self.time += 1
        self.agents = self.agents if self.time < 2 else []
        over, never = ({agent: np.array([flag]) for agent in "ab"} for flag in (self.time == 2, False))
        return self.observe(), {agent: np.float32([action]) for agent, action in actions.items()}, over, never, {}

    def observe(self):
        return self.seen or {agent: self.observation_space(agent).sample() for agent in "ab"}


def test_spaces_pettingzoo_reward_of_one_entry_is_learned(small):
    task = partial(PettingZooEnvironment, Pair, 4)
    actor = trained(task(), small | {"gamma": 0.5, "lr": 1e-2}, 300).actor
    assert evaluate(actor.team(), task()).returns.tolist() == [2] * 4


@pytest.mark.parametrize(
    "spaces",
    [
        (Discrete(3), Discrete(5)),
        (Dict(x=UNIT), Dict(y=UNIT)),
        (Dict(x=UNIT), Dict(x=UNIT, y=UNIT)),
        (Dict(x=UNIT, y=Box(0, 1, (2,))), Dict(x=Box(0, 1, (2,)), y=UNIT)),
        (Tuple([UNIT]), Tuple([UNIT, TWO])),
        (Dict(x=UNIT), Tuple([UNIT])),
        (MultiDiscrete([2, 3]), MultiDiscrete([3, 2])),
        (Box(0, 1, ()), TWO),
    ],
)
def test_spaces_pettingzoo_agents_that_observe_other_things_are_of_two_kinds(spaces):
    assert PettingZooEnvironment(partial(Pair, spaces)).spec.kind_of == (0, 1)


def test_spaces_pettingzoo_agents_may_differ_in_key_order_bounds_and_types():
    spaces = (
        Dict(OrderedDict(y=Box(0, 9, (1,), np.uint8), x=Discrete(2))),
        Dict(OrderedDict(x=Discrete(2, start=5), y=Box(-1, 1, (1,)))),
    )
    seen = {"a": {"x": 0, "y": [7]}, "b": {"y": [-0.5], "x": 6}}
    step = PettingZooEnvironment(partial(Pair, spaces, seen)).receive()
    assert step.observation.tolist() == [[[7, 1, 0], [-0.5, 0, 1]]]
