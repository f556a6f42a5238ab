"""Any Gymnasium task, as worlds of one robot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
from pydantic import JsonValue, NonNegativeInt

from gsp_agents.environment import Array
from gsp_agents.simulators.registry import OpenOptions, Simulator, simulator_names
from gsp_agents.simulators.seeded_environment import FALLBACK_TIME_LIMIT, Row, SeededEnvironment
from gsp_agents.simulators.spaces import MASK, Spaces, as_flag, as_reward

_MASK_METHOD = "action_masks"  # How tasks written for Stable-Baselines3's MaskablePPO give their mask.


class GymnasiumSimulator(Simulator):
    simulator_arguments: dict[str, JsonValue] = {}  # noqa: RUF012
    hidden_observations: tuple[NonNegativeInt, ...] = ()

    def open(self, options: OpenOptions) -> "GymnasiumEnvironment":
        name, arguments = self.simulator.rpartition(":")[2], self.simulator_arguments
        try:
            return GymnasiumEnvironment(
                name,
                options.worlds,
                hidden_observations=self.hidden_observations,
                arguments=arguments,
                flat_actions=options.flat_actions,
            )
        except gymnasium.error.DependencyNotInstalled as error:
            advice = 'Run: pip install "gymnasium[box2d]"' if "box2d" in str(error).lower() else error
            raise ValueError(f"simulator: {name} needs a library that is not installed. {advice}") from None
        except (gymnasium.error.Error, ModuleNotFoundError) as error:
            registered = ", ".join(simulator_names())
            raise ValueError(f"simulator: {name} is not {registered} or a Gymnasium task. {error}") from None
        except (TypeError, AssertionError) as error:
            if not arguments:
                raise
            raise ValueError(f"simulator_arguments: {error}") from None
        except ValueError as error:
            raise ValueError(f"simulator {name}: {error}") from None


class GymnasiumEnvironment(SeededEnvironment):
    """Observations are flattened, without the entries in `hidden_observations`. `arguments` go to `gymnasium.make`.

    MultiDiscrete and MultiBinary actions are integers between bounds, or with `flat_actions` one discrete action.
    """

    def __init__(
        self,
        name: str,
        worlds: int = 1,
        *,
        hidden_observations: Sequence[int] = (),
        arguments: Mapping[str, Any] | None = None,
        flat_actions: bool = False,
    ) -> None:
        tasks = [gymnasium.make(name, **arguments or {}) for _ in range(worlds)]
        if tasks[0].spec and tasks[0].spec.max_episode_steps is None:
            tasks = [gymnasium.wrappers.TimeLimit(task, FALLBACK_TIME_LIMIT) for task in tasks]
        self._name = name
        self._has_mask_method = tasks[0].has_wrapper_attr(_MASK_METHOD) and callable(
            tasks[0].get_wrapper_attr(_MASK_METHOD)
        )
        observations, actions = tasks[0].observation_space, tasks[0].action_space
        self._spaces = Spaces(name, observations, actions, hidden_observations, flat_actions=flat_actions)
        super().__init__(tasks, replace(self._spaces.spec, worlds=worlds))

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
        terminated = as_flag(name, "terminated flag", terminated)
        truncated = as_flag(name, "truncated flag", truncated) and not terminated
        success = as_flag(name, "is_success", info["is_success"]) if "is_success" in info else None
        masks = None if mask is None else mask[None]
        return Row(
            flat[None], (as_reward(name, reward),), (True,), (False,), (False,), masks, terminated, truncated, success
        )
