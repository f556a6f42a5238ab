"""Agents with unlike spaces, actions of several entries, and a task's joint state."""

from dataclasses import asdict, replace
from functools import partial
from itertools import product

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from pettingzoo import ParallelEnv
from pydantic import TypeAdapter

from gsp_agents import Actor, OpenOptions, PettingZooEnvironment, Spec, StepError, TrainingLoop, make_simulator
from gsp_agents.actions import random_policy
from gsp_agents.simulators.kinds import existing_actions, own_actions, padded_observations, team_spec

GRID = MultiDiscrete([[2, 3], [1, 2]], start=[[5, -1], [7, 0]], dtype=np.int8)
TWO = Discrete(2)


class Crew(ParallelEnv):
    """Three steps. An agent observes 1, 2, ... plus the time, and `sent` keeps its actions."""

    def __init__(self, actions, sizes=None, masks=None, state_space=None):
        self.possible_agents = list(range(len(actions)))
        self.actions, self.sizes, self.masks = actions, sizes or [1] * len(actions), masks or {}
        self.sent, self.joint = [set() for _ in actions], np.zeros(2)
        if state_space:
            self.state_space = state_space

    def observation_space(self, agent):
        return Box(0, 9, (self.sizes[agent],))

    def action_space(self, agent):
        return self.actions[agent]

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe()

    def step(self, actions):
        for agent, action in actions.items():
            assert self.actions[agent].contains(action), action
            self.sent[agent].add(tuple(np.ravel(action).tolist()))
        self.time += 1
        self.agents = self.agents if self.time < 3 else []
        observations, infos = self.observe()
        rewards = {agent: float(np.sum(action)) for agent, action in actions.items()}
        return observations, rewards, dict.fromkeys(actions, not self.agents), {}, infos

    def observe(self):
        seen = {agent: np.arange(1, size + 1, dtype=np.float32) + self.time for agent, size in enumerate(self.sizes)}
        return seen, {agent: {"action_mask": mask} for agent, mask in self.masks.items()}

    def state(self):
        self.joint[:] = self.time, -self.time
        return self.joint


class Solo(gymnasium.Env):
    observation_space = Box(0, 1, (1,))

    def __init__(self, actions, mask=None):
        self.action_space, self.sent, self.info = actions, [set()], {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        assert self.action_space.contains(action), action
        self.sent[0].add(tuple(np.ravel(action).tolist()))
        return np.zeros(1, np.float32), 0.0, False, False, self.info


def crew(actions, worlds=1, sizes=None, masks=None, state_space=None, **options):
    return PettingZooEnvironment(partial(Crew, actions, sizes, masks, state_space), worlds, **options)


@pytest.fixture(params=["gymnasium", "pettingzoo"])
def alone(request, monkeypatch):
    """`alone(actions, flat, mask)` gives a task of one agent through either adapter."""

    def build(actions, flat, mask=None):
        options = OpenOptions(flat_actions=flat, load_code=lambda _: partial(Crew, [actions], masks={0: mask}))
        if request.param == "pettingzoo":
            return make_simulator("pettingzoo:tests:crew").open(options)
        registered = gymnasium.envs.registration.EnvSpec(
            "Solo-v0", lambda: Solo(actions, mask), disable_env_checker=True
        )
        monkeypatch.setitem(gymnasium.registry, "Solo-v0", registered)
        return make_simulator("Solo-v0").open(options)

    return build


def tried(environment, steps=200):
    """The actions that each agent of the first world gets from the random baseline."""
    policy = random_policy(environment.spec, 0)
    for _ in range(steps):
        step = environment.receive()
        environment.send(step.world_ids, policy(step))
    return environment._worlds[0].unwrapped.sent


def test_kinds_alike_agents_have_none():
    spec = crew([Discrete(3, start=1)] * 2, 4).spec
    assert spec == Spec(worlds=4, robots=2, observation_size=1, action_count=3, action_start=1)


def test_kinds_of_discrete_agents_are_padded_and_masked():
    environment = crew([Discrete(2, start=7), Discrete(3), Discrete(2, start=7)], sizes=[1, 3, 1])
    spec, step = environment.spec, environment.receive()
    assert (spec.kind_of, spec.action_count, spec.action_mask) == ((0, 1, 0), 3, True)
    assert spec.kinds == (
        Spec(robots=2, observation_size=1, action_count=2, action_start=7),
        Spec(observation_size=3, action_count=3),
    )
    assert step.observation.tolist() == [[[1, 0, 0], [1, 2, 3], [1, 0, 0]]]
    assert step.action_mask.tolist() == [[[1, 1, 0], [1, 1, 1], [1, 1, 0]]]
    environment.reset(0)
    assert tried(environment) == [{(7,), (8,)}, {(0,), (1,), (2,)}, {(7,), (8,)}]
    assert TypeAdapter(Spec).validate_python(asdict(spec)) == spec


def test_kinds_among_continuous_agents_scale_to_their_own_bounds():
    environment = crew([Discrete(3, start=4), Box(2, 6, (2,)), MultiBinary(1)], flat_actions=True)
    spec = environment.spec
    assert (spec.action_low, spec.action_high, spec.integer_actions) == ((-1, -1), (1, 1), False)
    assert [kind.choices for kind in spec.kinds] == [((4, 3),), (), ((0, 2),)]
    environment.receive()
    for values in ([-1, 1], [0, 0.5], [1, -1]):
        environment.send(np.arange(1), np.float32([[values] * 3]))
        environment.receive()
    assert environment._worlds[0].sent == [{(4,), (5,), (6,)}, {(2, 6), (4, 5), (6, 2)}, {(0,), (1,)}]


@pytest.mark.parametrize("flat", [False, True])
def test_kinds_train_and_restore_exactly(small, flat):
    build = partial(crew, [Discrete(3, start=1), GRID], 2, sizes=[2, 1], flat_actions=flat)
    original, copy = build(), build()
    loop = TrainingLoop(Actor(small | {"learning_scheme": "DDQN" if flat else "TD3"}, original.spec), original)
    loop.run(35)
    assert loop.actor.updates
    copy.restore(original.state())
    for environment in (original, copy):
        environment.send(loop._world_ids, loop._actions)
    np.testing.assert_equal(vars(copy.receive()), vars(original.receive()))


def test_kinds_keep_the_tasks_own_masks():
    environment = crew([Discrete(3), Discrete(4), TWO], masks={0: [1, 0, 1]})
    assert all(kind.action_mask for kind in environment.spec.kinds)
    assert tried(environment) == [{(0,), (2,)}, {(0,), (1,), (2,), (3,)}, {(0,), (1,)}]
    with pytest.raises(StepError, match="needs every agent's actions to be discrete"):
        crew([TWO, Box(0, 1)], masks={0: [1, 0]})
    late = crew([TWO, Discrete(3)])
    late._worlds[0].masks = {0: [1, 0]}
    with pytest.raises(StepError, match="none at its first reset"):
        late.receive()


def test_kinds_hide_entries_of_each_agents_own_observation():
    assert crew([TWO] * 2, sizes=[2, 3], hidden_observations=[0]).receive().observation.tolist() == [[[2, 0], [2, 3]]]
    with pytest.raises(ValueError, match="hidden_observations: 0 has entries 0 to 1"):
        crew([TWO] * 2, sizes=[2, 3], hidden_observations=[2])


def test_kinds_work_on_arrays_of_many_worlds():
    few, many = Spec(observation_size=1, action_count=2), Spec(observation_size=2, action_count=3)
    assert existing_actions(team_spec([few, many], 5)).tolist() == [[1, 1, 0], [1, 1, 1]]
    spec = team_spec([few, Spec(observation_size=2, action_low=(0, 0), action_high=(2, 4))], 5)
    assert padded_observations(spec, [np.ones((5, 1)), np.ones((5, 2))]).tolist() == [[[1, 0], [1, 1]]] * 5
    assert [each.tolist() for each in own_actions(spec, np.ones((5, 2, 2)))] == [[[1]] * 5, [[2, 4]] * 5]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("space", "values"), [(GRID, [(5, 6), (-1, 0, 1), (7,), (0, 1)]), (MultiBinary([1, 2]), [(0, 1)] * 2)]
)
def test_choices_reach_every_combination(alone, space, values, flat):
    environment, combinations = alone(space, flat), set(product(*values))
    assert environment.spec.choices == tuple((each[0], len(each)) for each in values)
    assert environment.spec.action_count == (len(combinations) if flat else None)
    assert tried(environment) == [combinations]


@pytest.mark.parametrize(("scheme", "flat"), [("DDQN", True), ("TD3", False)])
def test_choices_train(small, alone, scheme, flat):
    environment = alone(GRID, flat)
    loop = TrainingLoop(Actor(small | {"learning_scheme": scheme}, environment.spec), environment)
    loop.run(30)
    assert loop.actor.updates


def test_choices_are_numbered_with_the_last_entry_fastest(alone):
    environment = alone(GRID, True)
    environment.receive()
    environment.send(np.arange(1), np.array([[3]]))
    environment.receive()
    assert environment._worlds[0].unwrapped.sent == [{(5, 0, 7, 1)}]


def test_choices_with_too_many_combinations_are_refused_only_if_flat(alone):
    assert alone(MultiBinary(12), True).spec.action_count == 4096
    assert alone(MultiBinary(70), False).spec.action_size == 70
    for space in (MultiDiscrete([17, 241]), MultiBinary(70)):
        with pytest.raises(ValueError, match=r"the most is 4,096\. Use IPPO"):
            alone(space, True)


@pytest.mark.parametrize("mask", [np.array([0, 1, 1, 0, 1]), (np.int8([0, 1]), np.int8([1, 0, 1]))])
def test_choices_are_masked_entry_by_entry(alone, mask):
    assert tried(alone(MultiDiscrete([2, 3]), True, mask)) == [{(1, 0), (1, 2)}]
    with pytest.raises(ValueError, match="works with flat_actions"):
        alone(MultiDiscrete([2, 3]), False, mask)
    with pytest.raises(ValueError, match="for each of 6 values"):
        alone(MultiDiscrete([3, 3]), True, mask)


def test_state_is_given_only_if_asked_for_and_flat():
    vector = Box(-9, 9, (2,))
    for space, asked in [(vector, False), (None, True), (Box(0, 1, (2, 1)), True), (TWO, True)]:
        environment = crew([TWO], state_space=space, joint_state=asked)
        assert (environment.spec.state_size, environment.receive().state) == (0, None)
    environment, states = crew([TWO], state_space=vector, joint_state=True), []
    for _ in range(5):
        states.append(environment.receive().state)
        environment.send(np.arange(1), np.zeros((1, 1), int))
    assert np.concatenate(states).tolist() == [[0, 0], [1, -1], [2, -2], [3, -3], [0, 0]]
    environment.restore(environment.state() | {"checksums": np.zeros(1)})
    environment.send(np.arange(1), np.zeros((1, 1), int))
    step = environment.receive()
    assert (step.interrupted.all(), step.state.shape) == (True, (1, 2))
    with pytest.raises(StepError, match=r"state\(\) should be 3 numbers"):
        crew([TWO], state_space=Box(0, 1, (3,)), joint_state=True)


FOUR = Spec(observation_size=1, action_count=4)
BOUNDED = Spec(observation_size=2, action_low=(0,), action_high=(3,))
DISCRETE_TEAM, MIXED_TEAM = team_spec([FOUR, replace(FOUR, action_count=2)], 1), team_spec([FOUR, BOUNDED], 1)


@pytest.mark.parametrize(
    ("spec", "changes", "said"),
    [
        (FOUR, {"state_size": -1}, "state_size"),
        (FOUR, {"choices": ((0, -2), (0, -2))}, "at least 1"),
        (FOUR, {"choices": ((0, 3),)}, "product"),
        (BOUNDED, {"choices": ((1, 4),), "integer_actions": True}, "first and last"),
        (FOUR, {"kind_of": (0,)}, "kind_of"),
        (DISCRETE_TEAM, {"kind_of": (0, 0)}, "each kind needs a robot"),
        (DISCRETE_TEAM, {"kinds": (FOUR, DISCRETE_TEAM)}, "of its own"),
        (DISCRETE_TEAM, {"observation_size": 2}, "observation_size"),
        (DISCRETE_TEAM, {"action_start": 1}, "belong to each kind"),
        (DISCRETE_TEAM, {"action_count": 5}, "action_count is the largest"),
        (MIXED_TEAM, {"kinds": (FOUR, BOUNDED)}, "all need bounds"),
        (MIXED_TEAM, {"action_high": (2,)}, "-1 and 1"),
    ],
)
def test_spec_refuses_fields_that_contradict_each_other(spec, changes, said):
    with pytest.raises(ValueError, match=said):
        replace(spec, **changes)
