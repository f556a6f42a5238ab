"""Any Gymnasium task, as worlds of one robot."""

from collections.abc import Mapping, Sequence
from typing import Any

from gsp_agents.environment import Array, Spec
from gsp_agents.extras import require
from gsp_agents.replayed_worlds import FALLBACK_TIME_LIMIT, ReplayedWorlds, Row
from gsp_agents.spaces import MASK, Spaces, flag_of, reward_of

_MASK_METHOD = "action_masks"  # How tasks written for Stable-Baselines3's MaskablePPO give their mask.


class GymnasiumEnvironment(ReplayedWorlds):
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
        self._name = name
        self._has_mask_method = tasks[0].has_wrapper_attr(_MASK_METHOD) and callable(
            tasks[0].get_wrapper_attr(_MASK_METHOD)
        )
        self._spaces = Spaces(name, tasks[0].observation_space, tasks[0].action_space, hidden_observations)
        super().__init__(tasks, Spec(worlds=worlds, **self._spaces.sizes))

    def _begin(self, world: int, seed: int) -> Row:
        observation, info = self._worlds[world].reset(seed=seed)
        return self._row(world, observation, 0.0, False, False, info)

    def _step(self, world: int, actions: Array) -> Row:
        return self._row(world, *self._worlds[world].step(self._spaces.action(actions[0])))

    def _row(
        self, world: int, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any]
    ) -> Row:
        name, flat = self._name, self._spaces.flat(observation)
        if self._has_mask_method and MASK not in info:
            info = {**info, MASK: self._worlds[world].get_wrapper_attr(_MASK_METHOD)()}
        mask = self._spaces.mask(observation, info)
        terminated = flag_of(name, "terminated flag", terminated)
        truncated = flag_of(name, "truncated flag", truncated) and not terminated
        success = flag_of(name, "is_success", info["is_success"]) if "is_success" in info else None
        masks = None if mask is None else mask[None]
        return Row(
            flat[None], (reward_of(name, reward),), (True,), (False,), (False,), masks, terminated, truncated, success
        )
