"""The YAML files of GSP-RL's examples and of its host program, RL-CollectiveTransport, as our settings."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from gsp_agents.config import GspConfig
from runkit import Layer, UsageError, resolve
from swarm_app.config import ARGOS, BUILTIN, DEFAULT_PORTS, SwarmConfig, foreign_keys, simulator_named
from swarm_sim.mask import PUBLISHED_DEGREES

logger = logging.getLogger(__name__)

# Its files name no task: their scripts do. These are the tasks of its examples, by INPUT_SIZE and OUTPUT_SIZE.
_TASKS: dict[tuple[int | None, int | None], str] = {
    (4, 2): "CartPole-v1",
    (8, 4): "LunarLander-v3",
    (3, 1): "Pendulum-v1",
}
_PAYLOAD_SHAPES = ("use_prisms", "test_prism", "random_objects")
_ARGOS_DECIDES = ("gate_min", "gate_curriculum", "max_num_robot_failures", "chance_failure")


class _Settings(BaseModel):
    """GSP-RL's keys that our schema lacks, and those of ours that decide what the rest mean."""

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


_ITS_OWN = [key for key in _Settings.model_fields if key not in SwarmConfig.model_fields]


def is_its_file(file: Layer) -> bool:
    """One with none of GSP-RL's own keys is ours."""
    return bool(file.values.keys() & _ITS_OWN)


def defaults(keys: Iterable[str]) -> Layer:
    """GSP-RL's values for these keys. They count as chosen, so that a repeat of the run keeps them."""
    values = {key: SwarmConfig.model_fields[key].default for key in (*keys, "num_episodes")}
    return Layer(values | {"prox_filter_angle_deg": PUBLISHED_DEGREES}, "GSP-RL's defaults")


def translated(file: Layer, beneath: list[Layer], given: Layer) -> Layer:
    settings = resolve(_Settings, *beneath, file, given)
    simulator = simulator_named(settings.simulator or _task(settings, file.origin))
    idle = _idle_keys(settings, simulator)
    _refuse_what_we_lack(settings, simulator, "gsp" not in idle and settings.gsp, file.origin)

    # Set to their defaults, not left out, so that a loaded run's values do not show through.
    values = {
        key: SwarmConfig.model_fields[key].default if key in idle else value
        for key, value in file.values.items()
        if key not in _ITS_OWN
    } | {"simulator": simulator}
    used = {"test"} if settings.simulator else {"test", "input_size", "output_size"}
    if simulator == BUILTIN and (settings.use_prisms or settings.random_objects):
        shape = "random" if settings.random_objects else "wedge" if settings.test_prism else "prism"
        values.setdefault("payload_shape", shape)
        used.update(_PAYLOAD_SHAPES)
    if settings.n_games and not values.keys() & {"num_episodes", "num_steps"}:
        values["num_episodes"] = settings.n_games
        used.add("n_games")
    if settings.test:
        values = _for_evaluation(values, file.values | given.values, file.origin)
    if unused := [key.upper() for key in file.values if key in idle and key not in used]:
        logger.warning("%s: these keys have no effect here: %s", file.origin, ", ".join(unused))
    return Layer(values, file.origin)


def _task(settings: _Settings, origin: str) -> str:
    sizes = settings.input_size, settings.output_size
    if sizes == (None, None):
        return BUILTIN
    if sizes not in _TASKS:
        raise UsageError(
            f"{origin}: INPUT_SIZE and OUTPUT_SIZE fit none of {', '.join(_TASKS.values())}. "
            "Name the task with --simulator."
        )
    return _TASKS[sizes]


def _idle_keys(settings: _Settings, simulator: str) -> set[str]:
    """GSP-RL's files list every key, whether or not the run uses it."""
    idle = {*_ITS_OWN, *foreign_keys(simulator)}
    if simulator not in (BUILTIN, *DEFAULT_PORTS):
        # There is no payload to predict. GSP-RL's CartPole script makes up a label of its own.
        idle |= {"gsp", "global_knowledge"}
    if "gsp" in idle or not settings.gsp:
        idle |= GspConfig.model_fields.keys() - {"gsp"}
    if settings.attention:
        idle.add("recurrent")
    if not settings.use_gate:
        idle.add("gate_curriculum")
    if simulator == ARGOS:
        idle.update(_ARGOS_DECIDES)
    return idle


def _refuse_what_we_lack(settings: _Settings, simulator: str, predicts: bool, origin: str) -> None:
    if simulator not in (BUILTIN, ARGOS) and (
        shapes := [key.upper() for key in _PAYLOAD_SHAPES if getattr(settings, key)]
    ):
        raise UsageError(
            f"{origin}: {', '.join(shapes)}: the simulator {simulator} has no prisms or random payloads. "
            "Set 0, or use the simulator builtin or argos."
        )
    if predicts and settings.gsp_output_size != 1:
        raise UsageError(f"{origin}: GSP_OUTPUT_SIZE: the predictor gives one number, the payload's turn. Set 1.")


def _for_evaluation(values: dict[str, Any], stated: Mapping[str, Any], origin: str) -> dict[str, Any]:
    if not stated.keys() & {"load", "baseline"}:
        raise UsageError(
            f"{origin}: TEST evaluates a trained policy: name a run folder with --load, or set TEST to False. "
            "GSP-RL's own model files load through gsp_agents.compat."
        )
    others = {key: value for key, value in values.items() if key != "num_episodes"}
    return {"eval_only": True, "eval_episodes": values.get("num_episodes")} | others
