"""The learner of a run that names none: the one that suits its task and takes its settings."""

import math
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from gsp_agents import SCHEMES, ExplorationConfig, ExternalSimulator
from runkit import require_variables, setting_name
from swarm_app.config import SwarmConfig

_REPLAY_KEYS = frozenset(
    {*ExplorationConfig.model_fields, "learn_every", "mem_size", "n_step", "replace_target_counter", "tau"}
    | {"priority_exponent", "importance_exponent", "custom_learner"}
)
_MANY_COMBINATIONS = 256


def grid_keys(grid: object) -> set[str]:
    """The settings that any arm gives. The grid need not be valid."""
    keys: set[str] = set()
    for axis, values in grid.items() if isinstance(grid, dict) else ():
        arms = values.values() if isinstance(values, dict) else [{axis: values}]
        keys.update(setting_name(key) for arm in arms if isinstance(arm, dict) for key in arm)
    return keys


def replay_settings(stated: Mapping[str, Any]) -> list[str]:
    """The keys, here or in the grid, that only replay learners take."""
    keys = _REPLAY_KEYS & (stated.keys() | grid_keys(stated.get("grid")))
    has_predictor = stated.get("gsp", True) and stated.get("simulator", "builtin") == "builtin"
    return sorted(keys - {"mem_size"} if has_predictor else keys)  # A predictor has replay under any learner.


def why_this_learner(config: SwarmConfig) -> str:
    """A clause for a learner that the run did not name, if a setting ruled out the simulator's usual one."""
    chosen = {key: getattr(config, key) for key in config.model_fields_set}
    if "learning_scheme" in chosen or not _usual_learner_is_on_policy(config):
        return ""
    keys = replay_settings(chosen)
    return f" ({keys[0]} calls for a learner with replay)" if keys else ""


def _usual_learner_is_on_policy(config: SwarmConfig) -> bool:
    scheme = SCHEMES.get(config.simulator_type.training_defaults.get("learning_scheme", "").upper())
    return bool(scheme and scheme.is_on_policy)


def default_learner(config: SwarmConfig, *, with_replay: bool) -> str:
    """The simulator's own choice, or else the one that suits the task's actions. Transport takes either kind."""
    preferred: str = config.simulator_type.training_defaults.get("learning_scheme", "").upper()
    if preferred and not (with_replay and _usual_learner_is_on_policy(config)):
        return preferred
    if config.simulator_type.is_transport:
        return "DDQN"
    from swarm_app.environments import open_environment  # It imports torch.

    require_variables(config.model_dump(mode="json"))
    if isinstance(simulator := config.make_simulator(), ExternalSimulator):
        spec = simulator.expected_spec(continuous=False)
    else:
        # IPPO takes any task's actions as they are.
        with closing(open_environment(config.model_copy(update={"learning_scheme": "IPPO"}), 1)) as environment:
            spec = environment.spec
    if spec.kinds and all(kind.choices for kind in spec.kinds):  # Discrete and MultiDiscrete agents, side by side.
        combinations = max(math.prod(count for _, count in kind.choices) for kind in spec.kinds)
        return "DDQN" if combinations <= _MANY_COMBINATIONS else "TD3" if with_replay else "IPPO"
    return "DDQN" if spec.action_count else "IPPO" if spec.choices and not with_replay else "TD3"
