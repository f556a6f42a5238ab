"""Any Gymnasium task, as worlds of one robot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gsp_agents.environment import Array, Spec, Step
from gsp_agents.extras import require

_FALLBACK_TIME_LIMIT = 10_000  # Without a limit, a policy that walks in circles would be evaluated for ever.
_SEED_BITS = 31  # With the bit for held-out episodes, a seed still suits numpy's legacy generator.


class GymnasiumEnvironment:
    """Observations are flattened, less the entries in `hidden_observations`. `arguments` go to `gymnasium.make`.

    A Gymnasium task cannot be stored without pickle, so `state` holds each episode's seed and actions, and `restore`
    plays them again.
    """

    def __init__(
        self,
        name: str,
        worlds: int = 1,
        *,
        hidden_observations: Sequence[int] = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        gymnasium = require("gymnasium", extra="gymnasium")
        self._flatten = gymnasium.spaces.flatten
        self._worlds = [gymnasium.make(name, **arguments or {}) for _ in range(worlds)]
        if self._worlds[0].spec.max_episode_steps is None:
            self._worlds = [gymnasium.wrappers.TimeLimit(world, _FALLBACK_TIME_LIMIT) for world in self._worlds]
        self._observation_space, self._space = self._worlds[0].observation_space, self._worlds[0].action_space
        size = gymnasium.spaces.flatdim(self._observation_space)
        self._visible = np.setdiff1d(np.arange(size), hidden_observations)
        if not set(hidden_observations) < set(range(size)):
            raise ValueError(f"hidden_observations: {name} has entries 0 to {size - 1}, and one at least must remain")
        actions: dict[str, Any]
        if isinstance(self._space, gymnasium.spaces.Discrete):
            actions = {"action_count": int(self._space.n)}
        elif isinstance(self._space, gymnasium.spaces.Box) and self._space.is_bounded():
            low, high = (tuple(bound.ravel().tolist()) for bound in (self._space.low, self._space.high))
            actions = {"action_low": low, "action_high": high}
        else:
            raise ValueError(f"{name} has the actions {self._space}; only Discrete and a bounded Box are supported")
        self.spec = Spec(worlds=worlds, observation_size=len(self._visible), **actions)
        self.reset(0)

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        worlds = self.spec.worlds
        self._key = (seed, int(held_out))
        self._episodes = np.full(worlds, -1)
        self._ended = np.ones(worlds, bool)
        self._played: list[list[Array]] = [[] for _ in range(worlds)]
        self._sent: dict[int, Any] = dict.fromkeys(range(worlds))

    def send(self, world_ids: Array, actions: Array) -> None:
        self._sent.update(zip(world_ids.tolist(), actions[:, 0].copy(), strict=True))

    def receive(self) -> Step:
        sent, self._sent = self._sent, {}
        observations, rewards, terminated, truncated, infos = zip(
            *map(self._advance, sent, sent.values()), strict=True
        )
        flat = np.array([self._flatten(self._observation_space, each) for each in observations], np.float32)
        return Step(
            world_ids=np.array(list(sent)),
            observation=flat[:, None, self._visible],
            reward=np.array(rewards, np.float32).reshape(-1, 1),
            alive=np.ones((len(sent), 1), bool),
            terminated=np.array(terminated, bool),
            truncated=np.array(truncated, bool) & ~np.array(terminated, bool),
            interrupted=np.zeros(len(sent), bool),
            success=_successes(infos),
        )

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
            for action in (None, *state[f"played.{world}"]):
                self._advance(world, action)

    def close(self) -> None:
        for world in self._worlds:
            world.close()

    def _advance(self, world: int, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._ended[world]:
            self._episodes[world] += 1
            self._ended[world], self._played[world] = False, []
            observation, info = self._worlds[world].reset(seed=self._episode_seed(world))
            return observation, 0.0, False, False, info
        self._played[world].append(action)
        if self.spec.action_count:
            action = int(action + self._space.start)
        else:
            action = action.astype(self._space.dtype).reshape(self._space.shape)
        observation, reward, terminated, truncated, info = self._worlds[world].step(action)
        self._ended[world] = terminated or truncated
        return observation, reward, terminated, truncated, info

    def _episode_seed(self, world: int) -> int:
        """Odd for held-out episodes and even for the rest."""
        drawn = np.random.default_rng([*self._key, world, int(self._episodes[world])]).integers(2**_SEED_BITS)
        return 2 * int(drawn) + self._key[1]


def _successes(infos: Sequence[Mapping[str, Any]]) -> Array | None:
    """`is_success` is how Gymnasium's goal tasks report it."""
    if not any("is_success" in info for info in infos):
        return None
    return np.array([bool(info.get("is_success")) for info in infos])
