"""Any PettingZoo parallel task whose agents are alike, so that they can share one policy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gsp_agents.environment import Array, Spec, StepError
from gsp_agents.replayed_worlds import FALLBACK_TIME_LIMIT, ReplayedWorlds, Row
from gsp_agents.spaces import Spaces, flag_of, laid_out_like, reward_of


class PettingZooEnvironment(ReplayedWorlds):
    """`make` gives one world. Robots are its `possible_agents`, in order, and may join or leave within an episode."""

    def __init__(self, make: Callable[[], Any], worlds: int = 1, *, hidden_observations: Sequence[int] = ()) -> None:
        tasks = [make() for _ in range(worlds)]
        task = tasks[0]
        if hasattr(task, "agent_iter") or not hasattr(task, "possible_agents"):
            raise ValueError(f"a PettingZoo parallel environment is needed, and {type(task).__name__} is not one")
        self._agents = agents = list(task.possible_agents)
        if not agents:
            raise ValueError("the task has no possible_agents")
        self._spaces = {agent: _spaces_of(task, agent, agents[0], hidden_observations) for agent in agents}
        super().__init__(tasks, Spec(worlds=worlds, robots=len(agents), **self._spaces[agents[0]].sizes))

    def _begin(self, world: int, seed: int) -> Row:
        task = self._worlds[world]
        observations, infos = task.reset(seed=seed)
        present, nobody = set(task.agents), [False] * len(self._agents)
        flat, masks = self._seen(present, observations, infos or {})
        return Row(flat, [0.0] * len(nobody), [agent in present for agent in self._agents], nobody, nobody, masks)

    def _step(self, world: int, actions: Array) -> Row:
        task, agents = self._worlds[world], self._agents
        acting = set(task.agents)
        chosen = {
            agent: self._spaces[agent].action(own)
            for agent, own in zip(agents, actions, strict=True)
            if agent in acting
        }
        observations, rewards, terminations, truncations, infos = task.step(chosen)
        retired = {agent for agent, flag in terminations.items() if flag_of(agent, "termination", flag)}
        late = {agent for agent, flag in truncations.items() if flag_of(agent, "truncation", flag)}
        going_on = set(task.agents) - retired - late
        timed_out = acting - going_on - retired
        flat, masks = self._seen(going_on, observations, infos)
        for row, agent in enumerate(agents):
            # Its value is bootstrapped, and what it saw last is a better guess at its state than zeros are.
            if agent in timed_out and agent not in observations:
                before = self._latest[world]
                flat[row] = before.observation[row]
                if before.action_mask is not None:
                    masks = np.ones_like(before.action_mask) if masks is None else masks
                    masks[row] = before.action_mask[row]
        ended = not going_on or len(self._played[world]) >= FALLBACK_TIME_LIMIT
        terminated = not going_on and not timed_out
        reports = [infos[agent]["is_success"] for agent in agents if "is_success" in infos.get(agent, ())]
        return Row(
            observation=flat,
            reward=[reward_of(agent, rewards.get(agent, 0.0)) if agent in acting else 0.0 for agent in agents],
            alive=[agent in acting or agent in going_on for agent in agents],
            retired=[agent in retired for agent in agents],
            timed_out=[agent in timed_out for agent in agents],
            action_mask=masks,
            terminated=terminated,
            truncated=ended and not terminated,
            success=all(flag_of("an agent", "is_success", report) for report in reports) if reports else None,
        )

    def _seen(
        self, to_act: set[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> tuple[Array, Array | None]:
        """Observations and action masks. An agent that is absent has zeros, and every action allowed."""
        if strangers := to_act - self._spaces.keys():
            raise StepError(f"{min(map(str, strangers))} is in the task's agents, but not in its possible_agents")
        if blind := to_act - observations.keys():
            raise StepError(f"{min(map(str, blind))} is in the task's agents, but was given no observation")
        flat, masks = np.zeros((self.spec.robots, self.spec.observation_size), np.float32), None
        for row, (agent, spaces) in enumerate(self._spaces.items()):
            if agent in observations:
                flat[row] = spaces.flat(observations[agent])
                if (mask := spaces.mask(observations[agent], infos.get(agent) or {})) is not None:
                    masks = np.ones((len(flat), len(mask)), bool) if masks is None else masks
                    masks[row] = mask
        return flat, masks


def _spaces_of(task: Any, agent: Any, first: Any, hidden: Sequence[int]) -> Spaces:
    observations, actions = task.observation_space(agent), task.action_space(agent)
    if agent != first:
        observations = laid_out_like(observations, task.observation_space(first))
        if observations is None or actions != task.action_space(first):
            space_of = task.observation_space if observations is None else task.action_space
            raise ValueError(
                f"{first} and {agent} observe or act differently, so they cannot share a policy: {space_of(first)} "
                f"and {space_of(agent)}. SuperSuit's pad_observations_v0 and pad_action_space_v0 make agents alike"
            )
    return Spaces(str(agent), observations, actions, hidden)
