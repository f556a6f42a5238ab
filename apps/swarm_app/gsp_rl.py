"""The YAML files of GSP-RL's examples and of its host program, RL-CollectiveTransport, as our settings."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from gsp_agents import GspConfig, Simulator
from runkit import Layer, UsageError, resolve
from swarm_app.config import SwarmConfig
from swarm_app.task import canonical_name, foreign_keys, simulator_type
from swarm_sim import PUBLISHED_DEGREES

logger = logging.getLogger(__name__)

# GSP-RL's files do not name their task. These are the tasks of its examples, by INPUT_SIZE and OUTPUT_SIZE.
_TASKS: dict[tuple[int | None, int | None], str] = {
    (4, 2): "CartPole-v1",
    (8, 4): "LunarLander-v3",
    (3, 1): "Pendulum-v1",
}
_PAYLOAD_SHAPES = ("use_prisms", "test_prism", "random_objects")
_SCENARIO_KEYS = ("gate_min", "gate_curriculum", "max_num_robot_failures", "chance_failure")


class _Settings(BaseModel):
    """GSP-RL's keys that our schema lacks, and those of our keys that affect the translation."""

    n_games: PositiveInt | None = None
    input_size: PositiveInt | None = None
    output_size: PositiveInt | None = None
    gsp_input_size: Any = None
    gsp_output_size: PositiveInt = 1
    gsp_look_back: Any = None
    exp_name: Any = None
    argos_file_name: Any = None
    test: bool = False
    model_num: Any = None
    use_prisms: NonNegativeInt | bool = 0
    test_prism: NonNegativeInt | bool = 0
    random_objects: NonNegativeInt | bool = 0

    simulator: str | None = Field(None, min_length=1)
    gsp: bool = False
    attention: bool = False
    use_gate: bool = False


_GSP_RL_ONLY = [key for key in _Settings.model_fields if key not in SwarmConfig.model_fields]


def is_gsp_rl_file(file: Layer) -> bool:
    """Whether the file has any key that only GSP-RL has."""
    return bool(file.values.keys() & _GSP_RL_ONLY)


def defaults(keys: Iterable[str], above: list[Layer]) -> Layer:
    """GSP-RL's values for these keys. They count as chosen, so that a repeat of the run keeps them."""
    values = {key: SwarmConfig.model_fields[key].default for key in (*keys, "num_episodes")}
    sizes = {key: value for layer in above for key, value in layer.values.items()}.get("num_robots")
    if isinstance(sizes, list | tuple) and sizes:  # GSP-RL has one world, but each team size needs its own.
        values["num_worlds"] = len(sizes)
    return Layer(values | {"prox_filter_angle_deg": PUBLISHED_DEGREES}, "GSP-RL's defaults")


def translate(file: Layer, earlier: list[Layer], given: Layer) -> Layer:
    settings = resolve(_Settings, *earlier, file, given)
    simulator = canonical_name(settings.simulator or _task(settings, file.origin))
    kind = simulator_type(simulator)
    unused = _unused_keys(settings, kind)
    _refuse_unsupported(settings, simulator, unused, file.origin)

    # Unused keys are set to their defaults. If they were left out, a loaded run's values would apply.
    values = {
        key: SwarmConfig.model_fields[key].default if key in unused else value
        for key, value in file.values.items()
        if key not in _GSP_RL_ONLY
    } | {"simulator": simulator}
    used = {"test"} if settings.simulator else {"test", "input_size", "output_size"}
    if "payload_shape" not in unused and (settings.use_prisms or settings.random_objects):
        shape = "random" if settings.random_objects else "wedge" if settings.test_prism else "prism"
        values.setdefault("payload_shape", shape)
        used.update(_PAYLOAD_SHAPES)
    if settings.n_games and not values.keys() & {"num_episodes", "num_steps"}:
        values["num_episodes"] = settings.n_games
        used.add("n_games")
    if settings.test:
        values = _for_evaluation(values, file.values | given.values, file.origin)
    if named := [key.upper() for key in file.values if key in unused and key not in used]:
        logger.warning("%s: these keys have no effect here: %s", file.origin, ", ".join(named))
    return Layer(values, file.origin)


def _task(settings: _Settings, origin: str) -> str:
    sizes = settings.input_size, settings.output_size
    if sizes == (None, None):
        return "builtin"
    if sizes not in _TASKS:
        raise UsageError(
            f"{origin}: INPUT_SIZE and OUTPUT_SIZE fit none of {', '.join(_TASKS.values())}. "
            "Name the task with --simulator."
        )
    return _TASKS[sizes]


def _unused_keys(settings: _Settings, kind: type[Simulator]) -> set[str]:
    """The keys that this run does not use. GSP-RL's files list every key regardless."""
    unused = {*_GSP_RL_ONLY, *foreign_keys(kind)}
    if not kind.is_transport:
        # There is no payload to predict. GSP-RL's CartPole script makes up a label of its own.
        unused |= {"gsp", "global_knowledge"}
    if "gsp" in unused or not settings.gsp:
        unused |= GspConfig.model_fields.keys() - {"gsp"}
    if settings.attention:
        unused.add("recurrent")
    if not settings.use_gate:
        unused.add("gate_curriculum")
    if kind.decides_scenario:
        unused.update(_SCENARIO_KEYS)
    return unused


def _refuse_unsupported(settings: _Settings, simulator: str, unused: set[str], origin: str) -> None:
    shapes = [key.upper() for key in _PAYLOAD_SHAPES if getattr(settings, key)]
    if shapes and "payload_shape" in unused and not simulator_type(simulator).decides_scenario:
        raise UsageError(
            f"{origin}: {', '.join(shapes)}: the simulator {simulator} has no prisms or random payloads. "
            "Set 0, or use the simulator builtin or argos."
        )
    if settings.gsp and "gsp" not in unused and settings.gsp_output_size != 1:
        raise UsageError(f"{origin}: GSP_OUTPUT_SIZE: the predictor gives one number, the payload's turn. Set 1.")


def _for_evaluation(values: dict[str, Any], stated: Mapping[str, Any], origin: str) -> dict[str, Any]:
    if not stated.keys() & {"load", "baseline"}:
        raise UsageError(
            f"{origin}: TEST evaluates a trained policy: name a run folder with --load, or set TEST to False. "
            "GSP-RL's own model files load through gsp_agents.compat."
        )
    others = {key: value for key, value in values.items() if key != "num_episodes"}
    return {"eval_only": True, "eval_episodes": values.get("num_episodes")} | others
