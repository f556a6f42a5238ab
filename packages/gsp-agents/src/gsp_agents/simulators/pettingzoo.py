"""Any PettingZoo parallel task. Agents that observe and act alike are of one kind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import JsonValue, NonNegativeInt

from gsp_agents.environment import Array, StepError
from gsp_agents.extras import requires_extra
from gsp_agents.simulators.kinds import existing_actions, own_actions, team_spec
from gsp_agents.simulators.registry import OpenOptions, Simulator
from gsp_agents.simulators.seeded_environment import FALLBACK_TIME_LIMIT, Row, SeededEnvironment
from gsp_agents.simulators.spaces import Spaces, align_space, as_flag, as_reward, as_state, is_discrete, state_size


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
            return PettingZooEnvironment(
                make_world,
                options.worlds,
                hidden_observations=self.hidden_observations,
                flat_actions=options.flat_actions,
                joint_state=options.joint_state,
            )
        except (PettingZooRegistryError, ImportError, ValueError) as error:
            raise ValueError(f"simulator {name}: {error}") from None
        except (TypeError, AssertionError) as error:
            if not self.simulator_arguments:
                raise
            raise ValueError(f"simulator_arguments: {error}") from None


class PettingZooEnvironment(SeededEnvironment):
    """`make` gives one world. Robots are its `possible_agents`, in order, and may join or leave within an episode.

    MultiDiscrete and MultiBinary actions are integers between bounds, or with `flat_actions` one discrete action.
    With `joint_state`, steps hold the task's `state()` if its `state_space` is a one-dimensional Box.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        worlds: int = 1,
        *,
        hidden_observations: Sequence[int] = (),
        flat_actions: bool = False,
        joint_state: bool = False,
    ) -> None:
        tasks = [make() for _ in range(worlds)]
        task = tasks[0]
        if hasattr(task, "agent_iter") or not hasattr(task, "possible_agents"):
            raise ValueError(f"a PettingZoo parallel environment is needed, and {type(task).__name__} is not one")
        self._agents = agents = list(task.possible_agents)
        if not agents:
            raise ValueError("the task has no possible_agents")
        self._spaces, firsts = _group(task, agents, hidden_observations, flat_actions=flat_actions)
        spec = team_spec([self._spaces[first].spec for first in firsts], worlds, labels=firsts)
        for robot, kind in enumerate(spec.kind_of):
            self._spaces[agents[robot]].use_kind(spec.kinds[kind])
        if joint_state:
            spec = replace(spec, state_size=state_size(getattr(task, "state_space", None)))
        super().__init__(tasks, spec)

    def _begin(self, world: int, seed: int) -> Row:
        task = self._worlds[world]
        observations, infos = task.reset(seed=seed)
        present = set(task.agents)
        flat, masks = self._observe(present, observations, infos or {})
        row = Row.without_outcome(flat, [agent in present for agent in self._agents], masks)
        return row._replace(state=self._state(task))

    def _step(self, world: int, actions: Array) -> Row:
        task, agents = self._worlds[world], self._agents
        acting = set(task.agents)
        chosen = {
            agent: self._spaces[agent].action(action)
            for agent, action in zip(agents, own_actions(self.spec, actions), strict=True)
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
                    masks = existing_actions(self.spec) if masks is None else masks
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
            state=self._state(task),
        )

    def _state(self, task: Any) -> Array | None:
        if not self.spec.state_size:
            return None
        try:
            return as_state(task.state(), self.spec.state_size)
        except NotImplementedError:
            raise StepError("the task has a state_space, but does not implement state()") from None

    def _observe(
        self, to_act: set[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> tuple[Array, Array | None]:
        """Observations and action masks. An agent that is absent has zeros, and all of its actions allowed."""
        if unknown := to_act - self._spaces.keys():
            raise StepError(f"{min(map(str, unknown))} is in the task's agents, but not in its possible_agents")
        if unobserved := to_act - observations.keys():
            raise StepError(f"{min(map(str, unobserved))} is in the task's agents, but was given no observation")
        flat, masks = np.zeros((self.spec.robots, self.spec.observation_size), np.float32), None
        for row, (agent, spaces) in enumerate(self._spaces.items()):
            if agent in observations:
                flat[row, : spaces.spec.observation_size] = spaces.flat(observations[agent])
                if (mask := spaces.mask(observations[agent], infos.get(agent) or {})) is not None:
                    masks = existing_actions(self.spec) if masks is None else masks
                    masks[row, : len(mask)] = mask
        return flat, masks


def _group(
    task: Any, agents: Sequence[Any], hidden: Sequence[int], *, flat_actions: bool
) -> tuple[dict[Any, Spaces], list[Any]]:
    """Each agent's spaces, and the first agent that observes and acts as it does."""
    # One continuous agent makes the whole team's actions continuous, so combinations would serve no learner.
    flat_actions = all(is_discrete(task.action_space(agent), flat_actions=flat_actions) for agent in agents)
    spaces: dict[Any, Spaces] = {}
    firsts: list[Any] = []
    for agent in agents:
        first, observations, actions = agent, task.observation_space(agent), task.action_space(agent)
        for other in dict.fromkeys(firsts):
            aligned = align_space(observations, task.observation_space(other))
            if aligned is not None and actions == task.action_space(other):
                first, observations = other, aligned
                break
        firsts.append(first)
        spaces[agent] = Spaces(str(agent), observations, actions, hidden, flat_actions=flat_actions)
    return spaces, firsts
