"""What Gymnasium and PettingZoo tasks share: one Python object a world, seeded afresh for each episode."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from gsp_agents.environment import Array, Spec
from gsp_agents.extras import require

FALLBACK_TIME_LIMIT = 10_000  # Without a limit, a policy that walks in circles would be evaluated for ever.
_SEED_BITS = 31  # With the bit for held-out episodes, a seed still suits numpy's legacy generator.

Row = TypeVar("Row")


class Spaces:
    """A task's spaces as one robot's flat observation and its actions."""

    def __init__(self, task: str, observations: Any, actions: Any, hidden: Sequence[int]) -> None:
        spaces = require("gymnasium", extra="gymnasium").spaces
        self._flatten, self._observations, self._actions = spaces.flatten, observations, actions
        size = spaces.flatdim(observations)
        self._visible = np.setdiff1d(np.arange(size), hidden)
        if not set(hidden) < set(range(size)):
            raise ValueError(f"hidden_observations: {task} has entries 0 to {size - 1}, and one at least must remain")
        self.sizes: dict[str, Any] = {"observation_size": len(self._visible)}
        """Keywords for a `Spec`."""
        if isinstance(actions, spaces.Discrete):
            self.sizes["action_count"] = int(actions.n)
        elif isinstance(actions, spaces.Box) and actions.is_bounded():
            low, high = (tuple(bound.ravel().tolist()) for bound in (actions.low, actions.high))
            self.sizes |= {"action_low": low, "action_high": high}
        else:
            raise ValueError(f"{task} has the actions {actions}; only Discrete and a bounded Box are supported")

    def flat(self, observations: Sequence[Any]) -> Array:
        return np.array([self._flatten(self._observations, each) for each in observations], np.float32)[
            :, self._visible
        ]

    def action(self, ours: Array) -> Any:
        if "action_count" in self.sizes:
            return int(ours + self._actions.start)
        return ours.astype(self._actions.dtype).reshape(self._actions.shape)


class ReplayedWorlds(ABC, Generic[Row]):
    """Such a task cannot be stored without pickle, so `state` holds each episode's seed and actions to play again."""

    def __init__(self, worlds: Sequence[Any], spec: Spec) -> None:
        self._worlds, self.spec = worlds, spec
        self.reset(0)

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        worlds = self.spec.worlds
        self._key = (seed, int(held_out))
        self._episodes = np.full(worlds, -1)
        self._ended = [True] * worlds
        self._played: list[list[Array]] = [[] for _ in range(worlds)]
        self._sent: dict[int, Any] = dict.fromkeys(range(worlds))

    def send(self, world_ids: Array, actions: Array) -> None:
        self._sent.update(zip(world_ids.tolist(), actions.copy(), strict=True))

    def state(self) -> dict[str, Array]:
        played = {f"played.{world}": np.array(actions) for world, actions in enumerate(self._played)}
        return {"key": np.array(self._key), "episodes": self._episodes.copy(), **played}

    def restore(self, state: Mapping[str, Array]) -> None:
        if len(state["episodes"]) != self.spec.worlds:
            raise ValueError(f"the saved state has {len(state['episodes'])} worlds, not {self.spec.worlds}")
        seed, held_out = state["key"].tolist()
        self.reset(seed, held_out=held_out)
        self._episodes, self._sent = state["episodes"] - 1, {}
        for world in range(self.spec.worlds):
            for actions in (None, *state[f"played.{world}"]):
                self._advance(world, actions)

    def close(self) -> None:
        for world in self._worlds:
            world.close()

    @abstractmethod
    def _begin(self, world: int, seed: int) -> Row: ...

    @abstractmethod
    def _step(self, world: int, actions: Array) -> tuple[Row, bool]:
        """The row, and whether it ends the episode."""

    def _answers(self) -> tuple[Array, list[Row]]:
        """The worlds that were sent actions, and what came of them."""
        sent, self._sent = self._sent, {}
        return np.array(list(sent)), list(map(self._advance, sent, sent.values()))

    def _advance(self, world: int, actions: Any) -> Row:
        if self._ended[world]:
            self._episodes[world] += 1
            self._ended[world], self._played[world] = False, []
            return self._begin(world, self._episode_seed(world))
        self._played[world].append(actions)
        row, self._ended[world] = self._step(world, actions)
        return row

    def _episode_seed(self, world: int) -> int:
        """Odd for held-out episodes and even for the rest."""
        drawn = np.random.default_rng([*self._key, world, int(self._episodes[world])]).integers(2**_SEED_BITS)
        return 2 * int(drawn) + self._key[1]


def successes(infos: Sequence[Mapping[str, Any]]) -> Array | None:
    """`is_success` is how Gymnasium's goal tasks report it."""
    if not any("is_success" in info for info in infos):
        return None
    return np.array([bool(info.get("is_success")) for info in infos])
