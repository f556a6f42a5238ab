"""The interface between the trainer and a simulator. Arrays are [worlds, robots, ...]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class StepError(ValueError):
    """A simulator gave a step that no actor can use."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Sizes, and either `action_count` for discrete actions or the bounds of continuous ones."""

    worlds: int = 1
    robots: int = 1
    observation_size: int
    action_count: int | None = None
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    action_mask: bool = False
    """Whether steps say which of the discrete actions are allowed."""
    action_start: int = 0
    """The task's number for the first discrete action. An export adds it; `send` takes indices from 0."""
    integer_actions: bool = False
    """Whether actions between the bounds are whole numbers."""
    choices: tuple[tuple[int, int], ...] = ()
    """For `MultiDiscrete` actions, each entry's first number and count. They come either as integers between bounds,
    or as one discrete action that numbers their combinations, with the last entry changing fastest."""
    state_size: int = 0
    """The width of a step's `state`."""
    kinds: tuple["Spec", ...] = ()
    """If robots observe or act differently, each kind's own sizes. This spec then has the largest observation, which
    the others pad with zeros. Its actions are the most discrete ones of any kind, under an action mask. If a kind's
    are not discrete, they are values within -1 and 1, of which each kind scales the first few to its own bounds."""
    kind_of: tuple[int, ...] = ()
    """Each robot's index in `kinds`."""
    transport: bool = False
    """Whether observations have the transport task's layout, and steps carry labels and robot states."""
    masked_degrees: float = 60.0
    """In that task, the proximity sensors this close to the payload's bearing read 0."""
    proximity_end: int | None = None
    """In that task, the index at which the force sensor's readings follow the proximity readings. None without one."""
    sensor_mask: tuple[float, float, float] | None = field(default=None, compare=False)
    """In that task, the fields of the simulator's `swarm_sim.SensorMask`. An export applies it to raw readings."""

    def __post_init__(self) -> None:
        if bool(self.action_count) == bool(self.action_low) or len(self.action_low) != len(self.action_high):
            raise ValueError("a Spec needs action_count, or else action_low and action_high of one length")
        if self.integer_actions if self.action_count else self.action_mask or self.action_start:
            raise ValueError("action_mask and action_start go with action_count, and integer_actions with bounds")
        if self.state_size < 0:
            raise ValueError("state_size cannot be negative")
        if self.choices:
            self._check_choices()
        if self.kinds or self.kind_of:
            self._check_kinds()

    def _check_choices(self) -> None:
        counts = [count for _, count in self.choices]
        bounds = tuple(self.action_low), tuple(self.action_high)
        if min(counts) < 1:
            raise ValueError("each entry of choices needs a count of at least 1")
        if self.action_count:
            if self.action_count != math.prod(counts) or self.action_start:
                raise ValueError("with choices, action_count is the product of their counts, and action_start is 0")
        elif choice_bounds(self.choices) != bounds:
            raise ValueError("choices need action_count, or bounds that are their first and last numbers")

    def _check_kinds(self) -> None:
        kinds, width = self.kinds, max((len(kind.action_low) for kind in self.kinds), default=0)
        if len(self.kind_of) != self.robots or set(self.kind_of) != set(range(len(kinds))):
            raise ValueError("kind_of needs an index in kinds for each robot, and each kind needs a robot")
        if any(kind.kinds for kind in kinds):
            raise ValueError("a kind cannot have kinds of its own")
        if self.observation_size != max(kind.observation_size for kind in kinds):
            raise ValueError("with kinds, observation_size is the largest of theirs")
        if self.choices or self.action_start or self.integer_actions:
            raise ValueError("with kinds, choices, action_start and integer_actions belong to each kind")
        if any(bool(kind.action_count) != bool(self.action_count) for kind in kinds):
            raise ValueError("a Spec and its kinds all need action_count, or all need bounds")
        if self.action_count:
            if self.action_count != max(kind.action_count or 0 for kind in kinds):
                raise ValueError("with kinds, action_count is the largest of theirs")
        elif list(zip(self.action_low, self.action_high, strict=True)) != [(-1, 1)] * width:
            raise ValueError("with kinds, the bounds are -1 and 1, and as many as the longest of theirs")

    @property
    def action_size(self) -> int | None:
        """None for discrete actions."""
        return len(self.action_low) or None

    @property
    def mask_size(self) -> int:
        """The width of a step's action mask, or 0 without one."""
        return self.action_mask * (self.action_count or 0)

    @property
    def action_rules(self) -> list[str]:
        """The constraints on actions. A replay buffer that was filled under different ones cannot be reused."""
        return [rule for rule in ("action_mask", "integer_actions") if getattr(self, rule)]

    @property
    def streams(self) -> int:
        """A stream is the experience of one robot in one world."""
        return self.worlds * self.robots


def choice_bounds(choices: Sequence[tuple[int, int]]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The `action_low` and `action_high` of these `Spec.choices`."""
    return tuple(float(first) for first, _ in choices), tuple(float(first + count - 1) for first, count in choices)


@dataclass(frozen=True, kw_only=True)
class Step:
    """One row for each world that is ready.

    A row that ends an episode holds its final observation. The action sent in reply is ignored, and that world's
    next row is the first of a new episode, with no reward.
    """

    world_ids: Array
    observation: Array
    """[worlds, robots, observation_size]"""
    reward: Array
    """[worlds, robots]"""
    alive: Array
    """[worlds, robots]: false once a robot has failed."""
    terminated: Array
    """[worlds]: the episode reached a terminal state, so its value is not bootstrapped."""
    truncated: Array
    """[worlds]: the episode ran out of time."""
    interrupted: Array
    """[worlds]: the simulator lost the episode. The rest of the row means nothing."""
    retired: Array | None = None
    """[worlds, robots]: this row terminates the robot's own episode, though the others' may go on."""
    timed_out: Array | None = None
    """[worlds, robots]: this row truncates the robot's own episode."""
    action_mask: Array | None = None
    """[worlds, robots, action_count]: true for the actions that are allowed next."""
    success: Array | None = None
    """[worlds]: read where the episode ended, in tasks that have a goal."""
    label: Array | None = None
    """[worlds]: the payload's turn in radians over the first tick after the last actions. No robot sees it."""
    latest_label: Array | None = None
    """[worlds]: the same over the tick just past, which is a later one if actions are repeated."""
    robot_states: Array | None = None
    """[worlds, robots, 4]: x, y, vx, vy, for the global-knowledge baseline."""
    payload: Array | None = None
    """[worlds, 3]: x, y, yaw. This and `payload_velocity` are only for labels and rewards."""
    payload_velocity: Array | None = None
    """[worlds, 2]"""
    headings: Array | None = None
    """[worlds, robots], in radians. This, `goal` and `net_force` are also only for labels and rewards."""
    goal: Array | None = None
    """[worlds, 2]: x, y."""
    net_force: Array | None = None
    """[worlds, 2]: the sum of the grips' forces on the payload over the tick just past, in newtons along x and y."""
    state: Array | None = None
    """[worlds, state_size]: what no robot senses. Only critics and mixers see it."""
    team_sizes: Array | None = None
    """[worlds]: if they differ, each world has only its first robots. The rest are never alive and earn 0."""

    @classmethod
    def interruption(cls, spec: Spec, world_ids: Array) -> Self:
        """The rows that interrupt these worlds' episodes."""
        worlds, robots = len(world_ids), spec.robots
        return cls(
            world_ids=world_ids,
            observation=np.zeros((worlds, robots, spec.observation_size), np.float32),
            reward=np.zeros((worlds, robots), np.float32),
            alive=np.zeros((worlds, robots), bool),
            terminated=np.zeros(worlds, bool),
            truncated=np.zeros(worlds, bool),
            interrupted=np.ones(worlds, bool),
            label=np.zeros(worlds, np.float32),
            latest_label=np.zeros(worlds, np.float32),
            robot_states=np.zeros((worlds, robots, 4), np.float32),
            payload=np.zeros((worlds, 3), np.float32),
            payload_velocity=np.zeros((worlds, 2), np.float32),
            headings=np.zeros((worlds, robots), np.float32),
            goal=np.zeros((worlds, 2), np.float32),
            net_force=np.zeros((worlds, 2), np.float32),
            state=np.zeros((worlds, spec.state_size), np.float32),
        )

    def rows(self, which: Array) -> Self:
        """The rows that a mask or indices pick."""
        return type(self)(**{name: array[which] for name, array in vars(self).items() if array is not None})

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated | self.interrupted

    @property
    def team_reward(self) -> Array:
        """[worlds]: the mean over the robots that work, so that a failure does not improve a negative return.

        In a task whose agents retire, it is over all of them.
        """
        team = self.alive.sum(axis=1).clip(min=1) if self.retired is None else self.alive.shape[1]
        mean: Array = np.where(self.alive, self.reward, 0).sum(axis=1) / team
        return mean

    @property
    def working(self) -> Array:
        """[worlds, robots]: the robots whose observation and reward are valid."""
        return self.alive & ~self.interrupted[:, None]

    @property
    def acting(self) -> Array:
        """[worlds, robots]: the robots whose next action will be carried out."""
        acting: Array = self.alive & ~self.ended[:, None]
        for leaving in (self.retired, self.timed_out):
            if leaving is not None:
                acting &= ~leaving
        return acting


class Environment(Protocol):
    @property
    def spec(self) -> Spec: ...

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        """Make every world ready with a new episode. Held-out episodes are ones that no training seed gives.

        A simulator that cannot be seeded ignores both arguments.
        """

    def send(self, world_ids: Array, actions: Array) -> None:
        """Send actions to worlds that `receive` returned. A world that gets none waits."""

    def receive(self) -> Step:
        """Wait until at least one world is ready."""

    def state(self) -> dict[str, Array]:
        """What `restore` needs to resume exactly. It is called after a `receive` and before the next `send`."""

    def restore(self, state: Mapping[str, Array]) -> None: ...

    def close(self) -> None: ...


def check_step(step: Step, spec: Spec, worlds: int) -> None:
    ids = step.world_ids
    if ids.max(initial=0) >= worlds:
        raise StepError(f"the step has world {ids.max()}, but this actor or team was made for {worlds} world(s)")
    rows = (len(ids), spec.robots)
    for name, shape in {"observation": (*rows, spec.observation_size), "reward": rows}.items():
        values = getattr(step, name)
        if values.shape != shape:
            raise StepError(f"the step's {name} has the shape {values.shape}, not {shape}: worlds, then robots")
        if not (np.isfinite(values).all() or np.isfinite(values[step.working]).all()):
            raise StepError(f"the simulator's {name} is NaN or infinite")
