"""Any Gymnasium task, as worlds of one robot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gsp_agents.environment import Array, Spec, Step
from gsp_agents.extras import require
from gsp_agents.replayed_worlds import FALLBACK_TIME_LIMIT, ReplayedWorlds, Spaces, successes

_Row = tuple[Any, float, bool, bool, dict[str, Any]]


class GymnasiumEnvironment(ReplayedWorlds[_Row]):
    """Observations are flattened, less the entries in `hidden_observations`. `arguments` go to `gymnasium.make`."""

    def __init__(
        self,
        name: str,
        worlds: int = 1,
        *,
        hidden_observations: Sequence[int] = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        gymnasium = require("gymnasium", extra="gymnasium")
        tasks = [gymnasium.make(name, **arguments or {}) for _ in range(worlds)]
        if tasks[0].spec.max_episode_steps is None:
            tasks = [gymnasium.wrappers.TimeLimit(task, FALLBACK_TIME_LIMIT) for task in tasks]
        self._spaces = Spaces(name, tasks[0].observation_space, tasks[0].action_space, hidden_observations)
        super().__init__(tasks, Spec(worlds=worlds, **self._spaces.sizes))

    def receive(self) -> Step:
        ids, rows = self._answers()
        observations, rewards, terminated, truncated, infos = zip(*rows, strict=True)
        return Step(
            world_ids=ids,
            observation=self._spaces.flat(observations)[:, None],
            reward=np.array(rewards, np.float32).reshape(-1, 1),
            alive=np.ones((len(ids), 1), bool),
            terminated=np.array(terminated, bool),
            truncated=np.array(truncated, bool) & ~np.array(terminated, bool),
            interrupted=np.zeros(len(ids), bool),
            success=successes(infos),
        )

    def _begin(self, world: int, seed: int) -> _Row:
        observation, info = self._worlds[world].reset(seed=seed)
        return observation, 0.0, False, False, info

    def _step(self, world: int, actions: Array) -> tuple[_Row, bool]:
        row = self._worlds[world].step(self._spaces.action(actions[0]))
        return row, bool(row[2] or row[3])
