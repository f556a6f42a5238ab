"""A run in words, and what can be found wrong with it before it starts."""

import logging
import math
from collections import defaultdict
from importlib.util import find_spec

import psutil

from gsp_agents import Actor, Parts, Spec
from gsp_agents.footprint import replay_bytes
from gsp_agents.onnx_export import check_folder, exported_files
from runkit import UsageError, check_disk, check_writable, checkpoints_at_once, spell
from swarm_app.config import BUILTIN, COPPELIASIM, SwarmConfig
from swarm_app.coppelia import check_coppelia_settings
from swarm_app.defaults import task_defaults
from swarm_app.feasibility import FEWEST_TICKS
from swarm_app.saved_run import Checkpoint
from swarm_app.schedules import check_schedules, expected_steps
from swarm_app.unused import unused_settings
from swarm_sim.config import ConditionsConfig

logger = logging.getLogger(__name__)

_GIB = 2**30
# Of the acting network in a checkpoint: the policy, then each trained network with its target and two moments.
_COPIES_DISCRETE, _COPIES_CONTINUOUS = 1 + 4, 1 + 3 * 4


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
        try:
            check_folder(folder, with_message=config.gsp)
        except FileExistsError as error:
            raise UsageError(f"export_onnx: {error}") from None
        if not config.overwrite and exported_files(folder):
            raise UsageError(f"export_onnx: {folder} already holds a policy. Replace it with --overwrite.")
    steps_before_learning = max(config.warmup, _worlds(config), config.learn_every)
    if config.trains and not start and config.num_steps and config.num_steps <= steps_before_learning:
        logger.warning(
            "Nothing will be learned, as num_steps does not exceed all of warmup, num_worlds and learn_every."
        )
    if config.simulator in (BUILTIN, COPPELIASIM) and config.max_ticks < FEWEST_TICKS and not config.export_only:
        logger.warning("No episode can reach the goal, as max_ticks is under %d.", FEWEST_TICKS)
    if config.simulator == COPPELIASIM and not config.export_only:
        check_coppelia_settings(config)
    if config.custom_predictor and (config.recurrent or config.attention):
        raise UsageError("custom_predictor replaces the predictor that recurrent or attention chooses. Set one.")
    if config.trains:
        check_schedules(config, start.step if start and config.destination.loads_a_run else None)
    _warn_of_unused(config)


def _warn_of_unused(config: SwarmConfig) -> None:
    """Those chosen for this invocation have been refused. These came from an earlier run, a sweep or a recipe."""
    usual = task_defaults(config, transport=config.has_transport_settings)
    values, by_reason = config.model_dump(mode="json"), defaultdict(list)
    for key, unused in sorted(unused_settings(config).items()):
        is_chosen = key in config.model_fields_set and config.changed([key]) and values[key] != usual.get(key)
        if is_chosen and not unused.is_expected:
            by_reason[unused.reason].append(key)
    for reason, keys in by_reason.items():
        logger.warning("These have no effect %s: %s", reason, ", ".join(keys))


def checkpoint_bytes(config: SwarmConfig, actor: Actor, parts: Parts) -> int:
    """At most. Nearly all of it is replay, which only a run of known length can be sure not to fill."""
    spec = actor.spec
    rows = (
        min(config.mem_size, (config.num_steps + spec.worlds) * spec.robots) if config.num_steps else config.mem_size
    )
    weights = sum(tensor.nbytes for tensor in actor.policy.parameters())
    copies = _COPIES_CONTINUOUS if config.continuous or config.gsp_training == "ddpg" else _COPIES_DISCRETE
    return replay_bytes(config.model_copy(update={"mem_size": rows}), spec, parts) + copies * weights


def checkpoint_count(config: SwarmConfig) -> int:
    saves = math.ceil(expected_steps(config) / config.eval_interval)
    return checkpoints_at_once(saves, config.keep_checkpoints, keeps_best=bool(config.episodes_evaluated))


def disk(config: SwarmConfig, actor: Actor, parts: Parts) -> dict[str, str]:
    """The plan's line for it. Refuses a run whose checkpoints will not fit."""
    if not config.trains:
        return {}
    return {"Disk": check_disk(config.destination, checkpoint_bytes(config, actor, parts), checkpoint_count(config))}


def describe(config: SwarmConfig, spec: Spec) -> dict[str, str]:
    actions = f"{spec.action_count} discrete" if spec.action_count else f"{spec.action_size} continuous"
    amount, unit = config.length
    plan = {
        "Task": f"{_task(config, spec)}; {spec.observation_size} observations, {actions} actions",
        "Learner": config.custom_learner
        or f"{config.learning_scheme}, layers of {' and '.join(map(str, config.widths))}",
        "Prediction": _prediction(config),
        "Training": f"{amount:,} {unit}s in {spec.worlds} world(s), an update every {config.learn_every:g}",
        "Schedule": _schedule(config),
        "Evaluation": _evaluation(config),
    }
    if own := config.changed(["custom_reward", "custom_observation"]):
        plan["Task"] += "".join(f"; {key.removeprefix('custom_')} from {getattr(config, key)}" for key in own)
    if config.fine_tune:
        plan["Learner"] += f", starting from {config.fine_tune}"
    left_out = ([] if config.trains else ["Training", "Schedule"]) + (
        ["Learner", "Prediction"] if config.baseline else []
    )
    return {title: text for title, text in plan.items() if title not in left_out}


def _worlds(config: SwarmConfig) -> int:
    return len(config.ports) if config.is_outside else config.num_worlds


def _schedule(config: SwarmConfig) -> str:
    steps, episodes = config.lr_decay_steps, config.lr_decay_episodes
    over = f"{steps:,} steps" if steps else f"{episodes:,} episodes" if episodes else None
    parts = [f"rates fall over {over}" if over else "constant rates"]
    if not config.continuous and (fall := config.epsilon - config.eps_min) > 0:
        if config.eps_decay_episodes:
            parts.append(f"epsilon falls over {config.eps_decay_episodes:,} episodes")
        elif config.eps_dec:
            parts.append(f"epsilon falls over {fall / config.eps_dec * config.learn_every:,.0f} steps")
    return ", ".join([*parts, f"a checkpoint every {config.eval_interval:,} steps"])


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
