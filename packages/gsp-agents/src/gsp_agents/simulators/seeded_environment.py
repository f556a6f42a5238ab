"""The base of the Gymnasium and PettingZoo adapters: one task object for each world, reseeded for each episode."""

import logging
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from gsp_agents.environment import Array, Spec, Step, StepError
from gsp_agents.simulators.kinds import existing_actions

logger = logging.getLogger(__name__)

FALLBACK_TIME_LIMIT = 10_000  # Without a limit, a policy that walks in circles would be evaluated for ever.
_SEED_BITS = 31  # With the bit for held-out episodes, a seed still suits numpy's legacy generator.
_NO_CHECKSUM = -1


class Row(NamedTuple):
    """One world's part of a `Step`. Arrays and sequences have an entry for each robot."""

    observation: Array
    reward: Sequence[float]
    alive: Sequence[bool]
    retired: Sequence[bool]
    timed_out: Sequence[bool]
    action_mask: Array | None
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None
    interrupted: bool = False
    state: Array | None = None

    @classmethod
    def without_outcome(cls, observation: Array, alive: Sequence[bool], action_mask: Array | None = None) -> Self:
        """A row that follows no action, so that no robot has a reward or an end."""
        nobody = [False] * len(alive)
        return cls(observation, [0.0] * len(alive), alive, nobody, nobody, action_mask)


class SeededEnvironment(ABC):
    """Storing such a task would need pickle, so `state` holds each episode's seed and actions, for a replay."""

    def __init__(self, worlds: Sequence[Any], spec: Spec) -> None:
        self._worlds, self.spec = worlds, spec
        # The spaces do not declare an action mask that comes in the info dict, so reset once to find out.
        self._gives_masks = self._begin(0, 0).action_mask is not None
        if self._gives_masks:
            kinds = tuple(replace(kind, action_mask=True) for kind in spec.kinds)
            self.spec = replace(spec, action_mask=True, kinds=kinds)
        self.reset(0)

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        worlds = self.spec.worlds
        self._key = (seed, int(held_out))
        self._episodes = np.full(worlds, -1)
        self._ended = [True] * worlds
        self._actions: list[list[Array]] = [[] for _ in range(worlds)]
        self._latest: dict[int, Row] = {}
        self._interrupted: set[int] = set()
        self._sent: dict[int, Any] = dict.fromkeys(range(worlds))

    def send(self, world_ids: Array, actions: Array) -> None:
        self._sent.update(zip(world_ids.tolist(), actions.copy(), strict=True))

    def receive(self) -> Step:
        sent, self._sent = self._sent, {}
        rows = map(self._advance, sent, sent.values())
        observation, reward, alive, retired, timed_out, masks, terminated, truncated, success, interrupted, state = (
            zip(*rows, strict=True)
        )
        several = self.spec.robots > 1  # With one robot, the world's done flags say it all.
        return Step(
            world_ids=np.array(list(sent)),
            observation=np.array(observation, np.float32),
            reward=np.array(reward, np.float32),
            alive=np.array(alive),
            retired=np.array(retired) if several else None,
            timed_out=np.array(timed_out) if several else None,
            action_mask=self._stacked(masks),
            terminated=np.array(terminated),
            truncated=np.array(truncated),
            interrupted=np.array(interrupted),
            success=None if success.count(None) == len(success) else np.array(success, bool),
            state=np.array(state, np.float32) if self.spec.state_size else None,
        )

    def state(self) -> dict[str, Array]:
        played = {f"played.{world}": np.array(actions) for world, actions in enumerate(self._actions)}
        checksums = np.array([self._checksum(world) for world in range(self.spec.worlds)])
        return {"key": np.array(self._key), "episodes": self._episodes.copy(), "checksums": checksums, **played}

    def restore(self, state: Mapping[str, Array]) -> None:
        """Replays each episode. One that turns out differently is interrupted, as the pending actions may not fit."""
        if len(state["episodes"]) != self.spec.worlds:
            raise ValueError(f"the saved state has {len(state['episodes'])} worlds, not {self.spec.worlds}")
        seed, held_out = state["key"].tolist()
        self.reset(seed, held_out=held_out)
        self._episodes, self._sent = state["episodes"] - 1, {}
        for world in range(self.spec.worlds):
            complete = self._replay(world, state[f"played.{world}"])
            if not complete or ("checksums" in state and state["checksums"][world] != self._checksum(world)):
                self._interrupted.add(world)
        if self._interrupted:
            logger.info(
                "The task does not repeat itself from a seed, so %d episode(s) begin anew.", len(self._interrupted)
            )

    def close(self) -> None:
        for world in self._worlds:
            world.close()

    @abstractmethod
    def _begin(self, world: int, seed: int) -> Row: ...

    @abstractmethod
    def _step(self, world: int, actions: Array) -> Row: ...

    def _advance(self, world: int, actions: Any) -> Row:
        if world in self._interrupted:
            self._interrupted.remove(world)
            absent, latest = [False] * self.spec.robots, self._latest[world]
            row = Row.without_outcome(latest.observation, absent)._replace(interrupted=True, state=latest.state)
        elif self._ended[world]:
            self._episodes[world] += 1
            self._actions[world] = []
            row = self._begin(world, self._episode_seed(world))
        else:
            self._actions[world].append(actions)
            row = self._step(world, actions)
        self._latest[world], self._ended[world] = row, row.terminated or row.truncated or row.interrupted
        return row

    def _replay(self, world: int, played: Array) -> bool:
        """Whether the episode lasted for all these actions, and allowed them."""
        row = self._advance(world, None)
        for actions in played:
            if self._ended[world] or not _allows(row, actions):
                return False
            row = self._advance(world, actions)
        return True

    def _checksum(self, world: int) -> int:
        """A checksum of the last row that the actor saw."""
        if world in self._interrupted or (row := self._latest.get(world)) is None or row.interrupted:
            return _NO_CHECKSUM
        seen = [row.observation, row.alive, [self._ended[world]], [] if row.action_mask is None else row.action_mask]
        return zlib.crc32(b"".join(np.asarray(part, np.float32).tobytes() for part in seen))

    def _stacked(self, masks: Sequence[Array | None]) -> Array | None:
        """A row without a mask allows every action that a robot has."""
        if not self._gives_masks and any(mask is not None for mask in masks):
            raise StepError("the task gave an action_mask, but none at its first reset. Give one at every reset")
        if not self.spec.action_mask:
            return None
        everything = existing_actions(self.spec)
        return np.array([everything if mask is None else mask for mask in masks])

    def _episode_seed(self, world: int) -> int:
        """Odd for held-out episodes and even for the rest."""
        drawn = np.random.default_rng([*self._key, world, int(self._episodes[world])]).integers(2**_SEED_BITS)
        return 2 * int(drawn) + self._key[1]


def _allows(row: Row, actions: Array) -> bool:
    if row.action_mask is None:
        return True
    allowed = row.action_mask[np.arange(len(actions)), actions]
    return bool((allowed | ~np.array(row.alive) | row.retired | row.timed_out).all())
