"""A run in words, and what can be found wrong with it before it starts."""

import logging
from importlib.util import find_spec

import psutil

from gsp_agents import Parts, Spec
from gsp_agents.footprint import replay_bytes
from gsp_agents.onnx_export import FILES
from runkit import UsageError, check_writable, spell
from swarm_app.argos import warn_of_far_end_settings
from swarm_app.config import ARGOS, BUILTIN, COPPELIASIM, SwarmConfig
from swarm_app.coppelia import check_coppelia_settings
from swarm_app.saved_run import Checkpoint
from swarm_sim.config import ConditionsConfig

logger = logging.getLogger(__name__)

_GIB = 2**30
_FOR_GSP = ["recurrent", "attention", "neighbors", "broadcast", "custom_message", "custom_target", "custom_predictor"]


def check_memory(config: SwarmConfig, spec: Spec, parts: Parts) -> None:
    needed, total = replay_bytes(config, spec, parts), psutil.virtual_memory().total
    if needed > total:
        raise UsageError(
            f"Replay would take {needed / _GIB:,.0f} GiB, and there are {total / _GIB:.0f}. "
            "Lower mem_size or num_worlds."
        )


def check(config: SwarmConfig, start: Checkpoint | None) -> None:
    """All that needs no simulator."""
    if config.is_outside and config.trains and start and (worlds := start.spec().worlds) != len(config.ports):
        raise UsageError(
            f"port: {start.run} was trained on {worlds} port(s), and a resumed run needs as many. "
            f"For a new run from its networks, use --fine-tune {start.run} in place of --load."
        )
    if config.is_outside and config.trains and config.checkpoint == "best" and not config.episodes_evaluated:
        raise UsageError("checkpoint: none is the best without evaluations. Set --eval-episodes.")
    if folder := config.export_onnx:
        if not find_spec("onnxscript"):
            raise UsageError("export_onnx needs the onnx extra. In the repository, run: uv sync --extra onnx")
        check_writable(folder, "export_onnx")
        if not config.overwrite and any((folder / name).exists() for name in FILES):
            raise UsageError(f"export_onnx: {folder} already holds a policy. Replace it with --overwrite.")
    if config.trains and config.num_steps and config.num_steps <= max(config.warmup, _worlds(config)):
        logger.warning("Nothing will be learned, as num_steps does not exceed both warmup and num_worlds.")
    if config.simulator == ARGOS:
        warn_of_far_end_settings(config)
    if config.simulator == COPPELIASIM and not config.export_only:
        check_coppelia_settings(config)
    if config.custom_predictor and (config.recurrent or config.attention):
        raise UsageError("custom_predictor replaces the predictor that recurrent or attention chooses. Set one.")
    idle = config.changed(_FOR_GSP + ([] if config.global_knowledge else ["message_loss", "message_delay"]))
    if idle and not config.gsp:
        logger.warning("Without gsp, these have no effect: %s", ", ".join(idle))


def describe(config: SwarmConfig, spec: Spec) -> dict[str, str]:
    actions = f"{spec.action_count} discrete" if spec.action_count else f"{spec.action_size} continuous"
    amount, unit = config.length
    plan = {
        "Task": f"{_task(config, spec)}; {spec.observation_size} observations, {actions} actions",
        "Learner": config.custom_learner
        or f"{config.learning_scheme}, layers of {' and '.join(map(str, config.widths))}",
        "Prediction": _prediction(config),
        "Training": f"{amount:,} {unit}s in {spec.worlds} world(s), an update every {config.learn_every:g}",
        "Evaluation": _evaluation(config),
    }
    if own := config.changed(["custom_reward", "custom_observation"]):
        plan["Task"] += "".join(f"; {key.removeprefix('custom_')} from {getattr(config, key)}" for key in own)
    if config.fine_tune:
        plan["Learner"] += f", starting from {config.fine_tune}"
    left_out = ["Learner", "Prediction", "Training"] if config.baseline else [] if config.trains else ["Training"]
    return {title: text for title, text in plan.items() if title not in left_out}


def _worlds(config: SwarmConfig) -> int:
    return len(config.ports) if config.is_outside else config.num_worlds


def _evaluation(config: SwarmConfig) -> str:
    if not (episodes := config.episodes_evaluated):
        return "none, without --eval-episodes"
    return f"the simulator's next {episodes} episodes" if config.is_outside else f"{episodes} held-out starts"


def _task(config: SwarmConfig, spec: Spec) -> str:
    if config.is_outside:
        sizes = "expecting " if config.dry_run else ""
        return f"{config.simulator} on {config.address}, {sizes}{spec.robots} robots"
    if config.simulator != BUILTIN:
        return config.simulator
    gate = [f"a gate of {config.gate_min:g} m"] if config.use_gate else []
    failures = [f"up to {config.max_num_robot_failures} failures"] if config.max_num_robot_failures else []
    conditions = [f"{key} {spell(getattr(config, key))}" for key in config.changed(ConditionsConfig.model_fields)]
    return ", ".join(
        [
            f"transport by {config.num_robots} robots",
            f"{config.num_obstacles} obstacles",
            *gate,
            *failures,
            *conditions,
        ]
    )


def _prediction(config: SwarmConfig) -> str:
    if not config.gsp:
        return "none, with global knowledge" if config.global_knowledge else "none"
    kind = config.custom_predictor or ("LSTM" if config.recurrent else "attention" if config.attention else "MLP")
    target, message = config.custom_target or f"the {config.gsp_target}", config.custom_message or config.gsp_message
    horizon = f" over {config.gsp_horizon} steps" if config.gsp_horizon > 1 else ""
    speakers = "ring neighbours" if config.neighbors else "all robots"
    return f"{kind} for {target}{horizon}, by {config.gsp_training}, from the {message} messages of {speakers}"
