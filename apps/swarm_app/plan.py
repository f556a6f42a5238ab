"""A run in words, and what can be found wrong with it before it starts."""

import logging
from importlib.util import find_spec

import psutil

from gsp_agents import Spec
from gsp_agents.footprint import replay_bytes
from gsp_agents.onnx_export import FILES
from runkit import UsageError
from swarm_app.config import BUILTIN, SwarmConfig

logger = logging.getLogger(__name__)

_GIB = 2**30


def check(config: SwarmConfig, spec: Spec) -> None:
    needed, total = replay_bytes(config, spec), psutil.virtual_memory().total
    if needed > total:
        raise UsageError(
            f"Replay would take {needed / _GIB:,.0f} GiB, and there are {total / _GIB:.0f}. "
            "Lower mem_size or num_worlds."
        )
    if folder := config.export_onnx:
        if not find_spec("onnxscript"):
            raise UsageError("export_onnx needs the onnx extra. In the repository, run: uv sync --extra onnx")
        if not next(place for place in (folder, *folder.absolute().parents) if place.exists()).is_dir():
            raise UsageError(f"export_onnx: {folder} cannot be a folder, as a file is in the way.")
        if not config.overwrite and any((folder / name).exists() for name in FILES):
            raise UsageError(f"export_onnx: {folder} already holds a policy. Replace it with --overwrite.")
    if config.trains and config.num_steps and config.num_steps <= max(config.warmup, config.num_worlds):
        logger.warning("Nothing will be learned, as num_steps does not exceed both warmup and num_worlds.")
    idle = [key for key in ("recurrent", "attention", "neighbors", "broadcast") if getattr(config, key)]
    if idle and not config.gsp:
        logger.warning("Without gsp, these have no effect: %s", ", ".join(idle))


def describe(config: SwarmConfig, spec: Spec) -> dict[str, str]:
    actions = f"{spec.action_count} discrete" if spec.action_count else f"{spec.action_size} continuous"
    amount, unit = config.length
    plan = {
        "Task": f"{_task(config)}; {spec.observation_size} observations, {actions} actions",
        "Learner": f"{config.learning_scheme}, layers of {' and '.join(map(str, config.widths))}",
        "Prediction": _prediction(config),
        "Training": f"{amount:,} {unit}s in {config.num_worlds} world(s), an update every {config.learn_every:g}",
        "Evaluation": f"{config.eval_episodes} held-out starts",
    }
    left_out = ["Learner", "Prediction", "Training"] if config.baseline else [] if config.trains else ["Training"]
    return {title: text for title, text in plan.items() if title not in left_out}


def _task(config: SwarmConfig) -> str:
    if config.simulator != BUILTIN:
        return config.simulator
    gate = [f"a gate of {config.gate_min:g} m"] if config.use_gate else []
    failures = [f"up to {config.max_num_robot_failures} failures"] if config.max_num_robot_failures else []
    return ", ".join(
        [f"transport by {config.num_robots} robots", f"{config.num_obstacles} obstacles", *gate, *failures]
    )


def _prediction(config: SwarmConfig) -> str:
    if not config.gsp:
        return "none, with global knowledge" if config.global_knowledge else "none"
    kind = "LSTM" if config.recurrent else "attention" if config.attention else "MLP"
    speakers = "ring neighbours" if config.neighbors else "all robots"
    return f"{kind} by {config.gsp_training}, from the {config.gsp_message} messages of {speakers}"
