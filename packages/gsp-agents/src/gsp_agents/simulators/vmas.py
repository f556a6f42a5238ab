"""VMAS's scenarios, with all worlds in one batched VMAS environment."""

import difflib
import importlib
import inspect
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import JsonValue, NonNegativeInt

from gsp_agents.environment import Array, Spec, Step
from gsp_agents.extras import requires_extra
from gsp_agents.simulators.kinds import existing_actions, own_actions, padded_observations, team_spec
from gsp_agents.simulators.registry import OpenOptions, Simulator
from gsp_agents.simulators.vmas_tensors import ScenarioTensors, per_world

DEFAULT_MAX_STEPS = 100
_HELD_OUT = 2**31  # Torch's generator reads 32 bits of a seed. The top one marks held-out episodes.
_STARTS_DRAWN = 1024
# A reset of all worlds draws each of them independently in these. Others may give every world the same layout.
_INDEPENDENT_STARTS = frozenset({"balance", "navigation", "reverse_transport", "simple_spread", "transport", "wheel"})
_UNSUPPORTED = {
    "ball_trajectory": "the reset of one world overwrites the reward shaping of all of them",
    "het_mass": "the reset of one world changes the masses in all of them",
    "road_traffic": "its worlds share the position in their history buffers",
}


class VmasSimulator(Simulator):
    """After `vmas:` comes the name of one of VMAS's scenarios."""

    training_defaults: ClassVar[Mapping[str, Any]] = {
        "learning_scheme": "MAPPO",
        "num_steps": 600_000,
        "num_worlds": 256,
        "learn_every": 8.0,
    }

    simulator_arguments: dict[str, JsonValue] = {}  # noqa: RUF012
    hidden_observations: tuple[NonNegativeInt, ...] = ()

    def open(self, options: OpenOptions) -> "VmasEnvironment":
        return VmasEnvironment(
            self.simulator.partition(":")[2],
            options.worlds,
            continuous=options.continuous,
            hidden_observations=self.hidden_observations,
            arguments=self.simulator_arguments,
        )


class VmasEnvironment:
    """`arguments` are `max_steps` and the scenario's keywords. Robots are the agents that no script drives.

    The first episodes are those of VMAS's own `reset(seed=seed)`, or of `reset(seed=2**31 + seed)` if held out.
    """

    def __init__(
        self,
        name: str,
        worlds: int = 1,
        *,
        continuous: bool = False,
        hidden_observations: Sequence[int] = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        keywords = dict(arguments or {})
        self._max_steps = keywords.pop("max_steps", DEFAULT_MAX_STEPS)
        if type(self._max_steps) is not int or self._max_steps < 1:
            raise ValueError(f"simulator_arguments: max_steps must be a positive integer, not {self._max_steps!r}")
        self._name, self._make = name, partial(_make, _scenario_class(name), continuous, keywords)
        try:
            task = self._make(worlds)
        except (AssertionError, LookupError, RuntimeError, TypeError, UserWarning, ValueError) as error:
            if not keywords:
                raise
            reason = str(error).partition(" This will turn")[0] or f"it refuses {keywords}"
            raise ValueError(f"simulator_arguments of vmas:{name}: {reason}") from None
        robots = _agent_specs(name, task)
        size = min(robot.observation_size for robot in robots)
        if not (hidden := set(hidden_observations)) < set(range(size)):
            raise ValueError(f"hidden_observations: {name} has entries 0 to {size - 1}, and one at least must remain")
        self._visible = [
            np.delete(np.arange(each.observation_size), list(hidden)) if hidden else slice(None) for each in robots
        ]
        self.spec = team_spec(
            [replace(each, observation_size=each.observation_size - len(hidden)) for each in robots], worlds
        )
        self._mask = np.tile(existing_actions(self.spec), (worlds, 1, 1)) if self.spec.action_mask else None
        self._controls = _control_decoder(task, self.spec)
        shape = (worlds, self.spec.robots, *([self.spec.action_size] if self.spec.action_size else []))
        self._actions = np.zeros(shape, np.float32 if continuous else np.int64)
        self.reset(0)

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        worlds = self.spec.worlds
        self._seed = seed % _HELD_OUT + held_out * _HELD_OUT
        # A new task, because a scenario's reset may leave traces of earlier episodes.
        self._task = self._make(worlds)
        self._tensors = ScenarioTensors(self._task.scenario)
        self._generator = torch.Generator().manual_seed(self._seed)
        self._before_full_reset = self._generator.get_state()
        self._starts = _Starts(self._make, max(worlds, _STARTS_DRAWN), self._seed)
        self._steps = np.zeros(worlds, np.int64)
        self._ended, self._sent = np.ones(worlds, bool), np.ones(worlds, bool)

    def send(self, world_ids: Array, actions: Array) -> None:
        self._actions[world_ids], self._sent[world_ids] = actions, True

    def receive(self) -> Step:
        spec, task = self.spec, self._task
        sent, self._sent = self._sent, np.zeros_like(self._sent)
        playing, starting = sent & ~self._ended, np.flatnonzero(sent & self._ended)
        # VMAS steps every world, so one that waits within an episode is put back afterwards.
        waiting = np.flatnonzero(~sent & ~self._ended)
        before = per_world(self._tensors.read(), spec.worlds) if len(waiting) else {}
        reward, terminated = np.zeros((spec.worlds, spec.robots), np.float32), np.zeros(spec.worlds, bool)
        with _running(self._generator):
            if stepped := playing.any():
                self._actions[~playing] = 0
                self._step()
                for robot, agent in enumerate(task.agents):
                    reward[:, robot] = task.scenario.reward(agent).numpy().ravel()
            if len(starting):  # Between the rewards and the observations, so that no world is observed twice.
                self._begin(starting)
            seen = (_flat(task.scenario.observation(agent)) for agent in task.agents)
            visible = [own[:, entries] for own, entries in zip(seen, self._visible, strict=True)]
            observation = padded_observations(spec, visible)
            if stepped:
                terminated = task.scenario.done().numpy() & playing
            self._tensors.write_worlds(waiting, before, waiting)
        self._steps += playing
        self._steps[starting] = reward[starting] = 0
        truncated = playing & ~terminated & (self._steps >= self._max_steps)
        self._ended = np.where(sent, terminated | truncated, self._ended)
        step = Step(
            world_ids=np.arange(spec.worlds),
            observation=observation,
            reward=reward,
            alive=np.ones(reward.shape, bool),
            terminated=terminated,
            truncated=truncated,
            interrupted=np.zeros(spec.worlds, bool),
            action_mask=self._mask,
        )
        return step if sent.all() else step.rows(sent)

    def state(self) -> dict[str, Array]:
        return {
            "seed": np.array([self._seed]),
            "steps": self._steps.copy(),
            "ended": self._ended.copy(),
            "starts": np.array([self._starts.draws, self._starts.left]),
            "generator": self._generator.get_state().numpy(),
            "before_full_reset": self._before_full_reset.numpy(),
            **self._tensors.read(),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        if len(state["steps"]) != self.spec.worlds:
            raise ValueError(f"the saved state has {len(state['steps'])} worlds, not {self.spec.worlds}")
        seed = int(state["seed"][0])
        self.reset(seed, held_out=seed >= _HELD_OUT)
        # Repeating the last reset of all worlds brings back what is not a tensor, such as which landmark is the goal.
        self._generator.set_state(torch.tensor(state["before_full_reset"]))
        with _running(self._generator):
            self._begin(np.arange(self.spec.worlds))
            self._tensors.write({name: array for name, array in state.items() if "/" in name})
        self._generator.set_state(torch.tensor(state["generator"]))
        self._starts.draws, self._starts.left = state["starts"].tolist()
        self._steps, self._ended = state["steps"].copy(), state["ended"].copy()
        self._sent[:] = False

    def close(self) -> None:
        pass

    def _step(self) -> None:
        """VMAS's step, less its checks, its copies, its info dicts and its exchange of three random generators."""
        task, scenario = self._task, self._task.scenario
        if self._controls:
            for agent, control in zip(task.agents, self._controls(self._actions.swapaxes(0, 1)), strict=True):
                agent.action.u = torch.from_numpy(control)
        else:
            for agent, action in zip(task.agents, own_actions(self.spec, self._actions), strict=True):
                task._set_action(torch.from_numpy(action).reshape(len(action), -1), agent)
        for agent in task.world.agents:
            scenario.env_process_action(agent)
        scenario.pre_step()
        task.world.step()
        scenario.post_step()

    def _begin(self, worlds: Array) -> None:
        scenario = self._task.scenario
        if len(worlds) == self.spec.worlds:
            self._before_full_reset = torch.get_rng_state()
            scenario.env_reset_world_at(None)
        elif self._name in _INDEPENDENT_STARTS:
            self._tensors.write_worlds(worlds, *self._starts.take(len(worlds)))
        else:
            # VMAS's reset of one world also moves the joints of the others, so those are put back.
            before = per_world(self._tensors.read(), self.spec.worlds)
            for world in worlds.tolist():
                scenario.env_reset_world_at(world)
            others = np.delete(np.arange(self.spec.worlds), worlds)
            self._tensors.write_worlds(others, before, others)


class _Starts:
    """Start states, drawn many at a time in a spare task: VMAS resets them all in the time that it resets a few."""

    def __init__(self, make: Callable[[int], Any], size: int, seed: int) -> None:
        self._make, self._size, self._seed = make, size, seed
        self.draws = self.left = 0
        self._task: Any = None
        self._arrays: dict[str, Array] = {}

    def take(self, count: int) -> tuple[dict[str, Array], slice]:
        """Arrays, and `count` of their rows that have not been used."""
        if count > self.left:
            self.draws, self.left, self._arrays = self.draws + 1, self._size, {}
        if not self._arrays:
            self._task = self._task or self._make(self._size)
            seed = int(np.random.default_rng([self._seed, self.draws]).integers(_HELD_OUT)) | self._seed & _HELD_OUT
            with _running(torch.Generator().manual_seed(seed)):
                self._task.scenario.env_reset_world_at(None)
            self._arrays = per_world(ScenarioTensors(self._task.scenario).read(), self._size)
        self.left -= count
        return self._arrays, slice(self.left, self.left + count)


@contextmanager
def _running(generator: torch.Generator) -> Iterator[None]:
    """Inference mode, with `generator` standing in for torch's global one, from which scenarios draw."""
    outer = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        with torch.inference_mode():
            yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)


def _scenario_class(name: str) -> Any:
    with requires_extra("vmas"):
        scenarios: Any = importlib.import_module("vmas.scenarios")  # The attribute of that name is a list.

    if name in _UNSUPPORTED:
        raise ValueError(f"simulator: vmas:{name} is not supported, because {_UNSUPPORTED[name]}")
    names = sorted({file.stem for file in Path(scenarios.__file__).parent.rglob("[!_]*.py")} - _UNSUPPORTED.keys())
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"It has {', '.join(names)}"
        raise ValueError(f"simulator: VMAS has no scenario {name!r}. {advice}")
    return scenarios.load(f"{name}.py").Scenario


def _make(scenario: Any, continuous: bool, keywords: Mapping[str, Any], worlds: int) -> Any:
    """A VMAS environment that is the same each time, and whose making changes no random generator."""
    from vmas.simulator.environment import Environment

    if reserved := sorted(keywords.keys() & inspect.signature(Environment).parameters.keys()):
        raise ValueError(f"{reserved[0]} is not a keyword of the scenario, and cannot be set here")
    # VMAS swaps in a state that all its environments share, and does not swap it out again after an error.
    shared = Environment.vmas_random_state
    before, numpy_state, python_state = list(shared), np.random.get_state(), random.getstate()
    shared[0] = torch.Generator().manual_seed(0).get_state()
    try:
        with _running(torch.Generator()), warnings.catch_warnings():
            warnings.filterwarnings("error", "Scenario kwargs")  # VMAS only warns of a keyword that it does not know.
            return Environment(scenario(), worlds, continuous_actions=continuous, clamp_actions=True, **keywords)
    finally:
        shared[:] = before
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _agent_specs(name: str, task: Any) -> list[Spec]:
    if not task.agents:
        raise ValueError(f"simulator: vmas:{name} has no agent that a policy controls")
    with _running(torch.Generator()):
        sizes = [_flat(task.scenario.observation(agent)).shape[1] for agent in task.agents]
    actions: list[dict[str, Any]] = [
        {"action_low": tuple(space.low.tolist()), "action_high": tuple(space.high.tolist())}
        if task.continuous_actions
        else {"action_count": int(space.n)}
        for space in task.action_space
    ]
    return [Spec(observation_size=size, **own) for size, own in zip(sizes, actions, strict=True)]


def _control_decoder(task: Any, spec: Spec) -> Callable[[Array], Array] | None:
    """Maps actions [robots, worlds, ...] to VMAS's controls for all agents at once. None if any has its own rules."""
    agents = task.agents
    if spec.kinds or any(agent.action.u_noise or (task.world.dim_c and not agent.silent) for agent in agents):
        return None
    if not spec.action_count:
        low, high = np.array([spec.action_low, spec.action_high], np.float32)
        multipliers = np.array([agent.action.u_multiplier_tensor.numpy() for agent in agents])[:, None]
        return lambda actions: np.multiply(actions.clip(low, high), multipliers, order="C")

    def control(agent: Any, action: int) -> Any:
        task._set_action(torch.full((spec.worlds, 1), action), agent)
        return agent.action.u[0].numpy()

    table = np.array([[control(agent, action) for action in range(spec.action_count)] for agent in agents])
    robots = np.arange(spec.robots)[:, None]
    return lambda actions: np.ascontiguousarray(table[robots, actions])


def _flat(observation: Any) -> Array:
    """[worlds, size]"""
    if isinstance(observation, dict):
        return np.hstack([_flat(part) for part in observation.values()])
    flat: Array = observation.numpy().reshape(len(observation), -1)
    return flat
