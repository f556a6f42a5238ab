"""Any PettingZoo parallel task whose agents are alike, so that they can share one policy."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from pydantic import JsonValue, NonNegativeInt

from gsp_agents.environment import Array, Spec, StepError
from gsp_agents.extras import requires_extra
from gsp_agents.simulators.registry import OpenOptions, Simulator
from gsp_agents.simulators.seeded_environment import FALLBACK_TIME_LIMIT, Row, SeededEnvironment
from gsp_agents.simulators.spaces import Spaces, align_space, as_flag, as_reward


class PettingZooSimulator(Simulator):
    """After `pettingzoo:` comes an id from PettingZoo's registry, or the `module:name` of an environment factory."""

    simulator_arguments: dict[str, JsonValue] = {}  # noqa: RUF012
    hidden_observations: tuple[NonNegativeInt, ...] = ()

    def open(self, options: OpenOptions) -> "PettingZooEnvironment":
        with requires_extra("pettingzoo"):
            from pettingzoo import make
            from pettingzoo.env_registry.exceptions import PettingZooRegistryError

        name = self.simulator.partition(":")[2]
        factory = options.load_code(name) if ":" in name or name.endswith(".py") else partial(make, "parallel", name)
        try:
            make_world = partial(factory, **self.simulator_arguments)
            return PettingZooEnvironment(make_world, options.worlds, hidden_observations=self.hidden_observations)
        except (PettingZooRegistryError, ImportError, ValueError) as error:
            raise ValueError(f"simulator {name}: {error}") from None
        except (TypeError, AssertionError) as error:
            if not self.simulator_arguments:
                raise
            raise ValueError(f"simulator_arguments: {error}") from None


class PettingZooEnvironment(SeededEnvironment):
    """`make` gives one world. Robots are its `possible_agents`, in order, and may join or leave within an episode."""

    def __init__(self, make: Callable[[], Any], worlds: int = 1, *, hidden_observations: Sequence[int] = ()) -> None:
        tasks = [make() for _ in range(worlds)]
        task = tasks[0]
        if hasattr(task, "agent_iter") or not hasattr(task, "possible_agents"):
            raise ValueError(f"a PettingZoo parallel environment is needed, and {type(task).__name__} is not one")
        self._agents = agents = list(task.possible_agents)
        if not agents:
            raise ValueError("the task has no possible_agents")
        self._spaces = {agent: _agent_spaces(task, agent, agents[0], hidden_observations) for agent in agents}
        super().__init__(tasks, Spec(worlds=worlds, robots=len(agents), **self._spaces[agents[0]].sizes))

    def _begin(self, world: int, seed: int) -> Row:
        task = self._worlds[world]
        observations, infos = task.reset(seed=seed)
        present = set(task.agents)
        flat, masks = self._observe(present, observations, infos or {})
        return Row.without_outcome(flat, [agent in present for agent in self._agents], masks)

    def _step(self, world: int, actions: Array) -> Row:
        task, agents = self._worlds[world], self._agents
        acting = set(task.agents)
        chosen = {
            agent: self._spaces[agent].action(action)
            for agent, action in zip(agents, actions, strict=True)
            if agent in acting
        }
        observations, rewards, terminations, truncations, infos = task.step(chosen)
        retired = {agent for agent, flag in terminations.items() if as_flag(agent, "termination", flag)}
        truncated = {agent for agent, flag in truncations.items() if as_flag(agent, "truncation", flag)}
        continuing = set(task.agents) - retired - truncated
        timed_out = acting - continuing - retired
        flat, masks = self._observe(continuing, observations, infos)
        for row, agent in enumerate(agents):
            # A truncated agent's value is bootstrapped, and its last observation is a better estimate than zeros.
            if agent in timed_out and agent not in observations:
                before = self._latest[world]
                flat[row] = before.observation[row]
                if before.action_mask is not None:
                    masks = np.ones_like(before.action_mask) if masks is None else masks
                    masks[row] = before.action_mask[row]
        ended = not continuing or len(self._actions[world]) >= FALLBACK_TIME_LIMIT
        terminated = not continuing and not timed_out
        reports = [infos[agent]["is_success"] for agent in agents if "is_success" in infos.get(agent, ())]
        return Row(
            observation=flat,
            reward=[as_reward(agent, rewards.get(agent, 0.0)) if agent in acting else 0.0 for agent in agents],
            alive=[agent in acting or agent in continuing for agent in agents],
            retired=[agent in retired for agent in agents],
            timed_out=[agent in timed_out for agent in agents],
            action_mask=masks,
            terminated=terminated,
            truncated=ended and not terminated,
            success=all(as_flag("an agent", "is_success", report) for report in reports) if reports else None,
        )

    def _observe(
        self, to_act: set[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> tuple[Array, Array | None]:
        """Observations and action masks. An agent that is absent has zeros, and every action allowed."""
        if unknown := to_act - self._spaces.keys():
            raise StepError(f"{min(map(str, unknown))} is in the task's agents, but not in its possible_agents")
        if unobserved := to_act - observations.keys():
            raise StepError(f"{min(map(str, unobserved))} is in the task's agents, but was given no observation")
        flat, masks = np.zeros((self.spec.robots, self.spec.observation_size), np.float32), None
        for row, (agent, spaces) in enumerate(self._spaces.items()):
            if agent in observations:
                flat[row] = spaces.flat(observations[agent])
                if (mask := spaces.mask(observations[agent], infos.get(agent) or {})) is not None:
                    masks = np.ones((len(flat), len(mask)), bool) if masks is None else masks
                    masks[row] = mask
        return flat, masks


def _agent_spaces(task: Any, agent: Any, first: Any, hidden: Sequence[int]) -> Spaces:
    observations, actions = task.observation_space(agent), task.action_space(agent)
    if agent != first:
        observations = align_space(observations, task.observation_space(first))
        if observations is None or actions != task.action_space(first):
            space_of = task.observation_space if observations is None else task.action_space
            raise ValueError(
                f"{first} and {agent} observe or act differently, so they cannot share a policy: {space_of(first)} "
                f"and {space_of(agent)}. SuperSuit's pad_observations_v0 and pad_action_space_v0 make agents alike"
            )
    return Spaces(str(agent), observations, actions, hidden)
