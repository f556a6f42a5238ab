import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv, make

from gsp_agents import Actor, PettingZooEnvironment, TrainingLoop, evaluate

# The step on which each agent joins, that on which it leaves, and whether it is terminated or truncated then.
LIVES = {"quits": (0, 2, True), "tires": (0, 3, False), "joins": (2, 5, True), "stays": (0, 5, False)}


class Comings(ParallelEnv):
    """An observation is the agent's number and the time, which is the reward too."""

    possible_agents = tuple(LIVES)

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Discrete(2, start=7)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["quits", "tires", "stays"]
        return self.seen_by(self.agents), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert set(actions.values()) <= {7, 8}
        self.time += 1
        told = {agent: life for agent, life in LIVES.items() if life[0] <= self.time <= life[1]}
        self.agents = [agent for agent, life in told.items() if self.time < life[1]]
        ends = [{a: a not in self.agents and life[2] == kind for a, life in told.items()} for kind in (True, False)]
        return self.seen_by(told), dict.fromkeys(told, self.time), *ends, {}

    def seen_by(self, agents):
        return {agent: np.float32([self.possible_agents.index(agent), self.time]) for agent in agents}


def test_pettingzoo_agent_bootstraps_unless_it_is_itself_terminated(small):
    environment = PettingZooEnvironment(Comings, 2)
    actor = Actor(small | {"gamma": 0.5, "n_step": 2, "warmup": 1000}, environment.spec)
    TrainingLoop(actor, environment).run(40)
    batch = actor._experience.buffer.sample(2000)
    found = np.column_stack([batch.observation, batch.next_observation, batch.reward, batch.discount])
    expected = set()
    for number, (joins, leaves, terminated) in enumerate(LIVES.values()):
        for time in range(joins, leaves):
            end = min(time + 2, leaves)
            reward = time + 1 + 0.5 * end * (end - time - 1)
            expected.add(
                (number, time, number, end, reward, 0 if terminated and end == leaves else 0.5 ** (end - time))
            )
    assert set(map(tuple, found.tolist())) == expected
    result = evaluate(actor.team(), environment)
    assert (result.steps.tolist(), result.returns.tolist()) == ([5, 5], [(3 + 6 + 12 + 15) / 4] * 2)


def test_pettingzoo_restore_goes_on_exactly():
    def play(environment, steps):
        rng, rows = np.random.default_rng(steps), []
        for _ in range(steps):
            environment.send(np.arange(2), rng.integers(5, size=(2, 8)))
            rows.append(vars(environment.receive()))
        return rows

    original, copy = (
        PettingZooEnvironment(lambda: make("parallel", "sisl/pursuit-v6", max_cycles=6), 2) for _ in "ab"
    )
    original.receive()
    play(original, 10)
    copy.restore(original.state())
    np.testing.assert_equal(play(copy, 8), play(original, 8))


def test_pettingzoo_refuses_turn_based_tasks():
    with pytest.raises(ValueError, match="parallel environment is needed"):
        PettingZooEnvironment(lambda: make("aec", "sisl/pursuit-v6"))


class Shifts(ParallelEnv):
    """The worker is away at time 2, and gets no observation as it leaves. An observation is one more than the time."""

    possible_agents = ("worker", "keeper")

    def __init__(self, actions=None):
        self.action_space = lambda agent: actions or Discrete(2)

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.seen(), {}

    def step(self, actions):
        self.time += 1
        return self.seen(), dict.fromkeys(actions, 1), {}, {"worker": self.time == 2}, {}

    def seen(self):
        self.agents = ["keeper"] if self.time == 2 else list(self.possible_agents)
        return {agent: np.float32([self.time + 1]) for agent in self.agents}


def test_pettingzoo_agent_that_comes_back_learns_only_from_its_own_actions(small):
    environment = PettingZooEnvironment(Shifts)
    actor = Actor(small | {"gamma": 0.5}, environment.spec)
    TrainingLoop(actor, environment).run(5)
    buffer = actor._experience.buffer
    batch = buffer.take(np.arange(len(buffer)))
    found = np.column_stack([batch.observation, batch.next_observation, batch.reward, batch.discount]).tolist()
    keeper, worker = [(1, 2), (2, 3), (3, 4), (4, 5)], [(1, 2), (2, 2), (4, 5)]
    assert sorted(found) == sorted([*seen, 1, 0.5] for seen in keeper + worker)


def test_pettingzoo_agent_joins_with_an_empty_memory(small):
    environment = PettingZooEnvironment(lambda: Shifts(Box(-1, 1, (1,))))
    actor = Actor(small | {"learning_scheme": "RDDPG"}, environment.spec)
    team = actor.team()
    for _ in range(4):
        step = environment.receive()
        environment.send(step.world_ids, actions := team(step))
    afresh = actor.team()(step)
    assert (actions == afresh).ravel().tolist() == [True, False]


def test_pettingzoo_names_an_agent_that_it_cannot_place(monkeypatch):
    monkeypatch.setattr(Comings, "possible_agents", ("quits", "tires"))
    monkeypatch.setattr(Comings, "seen_by", lambda self, agents: {agent: np.zeros(2) for agent in agents})
    with pytest.raises(ValueError, match="stays is in the task's agents, but not in its possible_agents"):
        PettingZooEnvironment(Comings)
