"""Any PettingZoo parallel task whose agents are alike, so that they can share one policy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gsp_agents.environment import Array, Spec, Step
from gsp_agents.replayed_worlds import FALLBACK_TIME_LIMIT, ReplayedWorlds, Spaces, successes


class _Row(NamedTuple):
    observation: Array
    reward: list[float]
    alive: list[bool]
    retired: list[bool]
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class PettingZooEnvironment(ReplayedWorlds[_Row]):
    """`make` gives one world. Robots are its `possible_agents`, in order, and may join or leave within an episode."""

    def __init__(self, make: Callable[[], Any], worlds: int = 1, *, hidden_observations: Sequence[int] = ()) -> None:
        tasks = [make() for _ in range(worlds)]
        task = tasks[0]
        if hasattr(task, "agent_iter") or not hasattr(task, "possible_agents"):
            raise ValueError(f"a PettingZoo parallel environment is needed, and {type(task).__name__} is not one")
        self._agents = first, *others = list(task.possible_agents)
        for agent in others:
            observed_alike = task.observation_space(agent).shape == task.observation_space(first).shape
            if not observed_alike or task.action_space(agent) != task.action_space(first):
                raise ValueError(
                    f"{first} and {agent} observe or act differently, so they cannot share a policy. "
                    "SuperSuit's pad_observations_v0 and pad_action_space_v0 make agents alike"
                )
        self._spaces = Spaces("the task", task.observation_space(first), task.action_space(first), hidden_observations)
        super().__init__(tasks, Spec(worlds=worlds, robots=len(self._agents), **self._spaces.sizes))

    def receive(self) -> Step:
        ids, rows = self._answers()
        observation, reward, alive, retired, terminated, truncated, infos = zip(*rows, strict=True)
        return Step(
            world_ids=ids,
            observation=np.array(observation),
            reward=np.array(reward, np.float32),
            alive=np.array(alive),
            retired=np.array(retired),
            terminated=np.array(terminated),
            truncated=np.array(truncated),
            interrupted=np.zeros(len(ids), bool),
            success=successes(infos),
        )

    def _begin(self, world: int, seed: int) -> _Row:
        observations, _ = self._worlds[world].reset(seed=seed)
        present, nobody = set(self._worlds[world].agents), [False] * len(self._agents)
        alive = [agent in present for agent in self._agents]
        return _Row(self._flat(observations), [0.0] * len(alive), alive, nobody, False, False, {})

    def _step(self, world: int, actions: Array) -> tuple[_Row, bool]:
        task, agents = self._worlds[world], self._agents
        acting = set(task.agents)
        chosen = {
            agent: self._spaces.action(own) for agent, own in zip(agents, actions, strict=True) if agent in acting
        }
        observations, rewards, terminations, truncations, infos = task.step(chosen)
        going_on = {agent for agent in task.agents if not (terminations.get(agent) or truncations.get(agent))}
        ended = not going_on or len(self._played[world]) >= FALLBACK_TIME_LIMIT
        terminated = not going_on and all(terminations.get(agent) for agent in acting)
        reports = [infos[agent]["is_success"] for agent in agents if "is_success" in infos.get(agent, ())]
        row = _Row(
            observation=self._flat(observations),
            reward=[rewards.get(agent, 0.0) if agent in acting else 0.0 for agent in agents],
            alive=[agent in acting or agent in going_on for agent in agents],
            retired=[bool(terminations.get(agent)) for agent in agents],
            terminated=terminated,
            truncated=ended and not terminated,
            info={"is_success": all(reports)} if reports else {},
        )
        return row, ended

    def _flat(self, observations: Mapping[Any, Any]) -> Array:
        """Zeros for an agent that is absent."""
        flat = np.zeros((self.spec.robots, self.spec.observation_size), np.float32)
        if rows := [row for row, agent in enumerate(self._agents) if agent in observations]:
            flat[rows] = self._spaces.flat([observations[self._agents[row]] for row in rows])
        return flat
