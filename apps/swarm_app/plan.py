"""The checks before a run starts, and the plan that describes it."""

import logging
import math
from collections import defaultdict

import psutil

from gsp_agents import Actor, ExternalSimulator, Parts, Spec, replay_bytes
from runkit import CONFIG, UsageError, checkpoints_at_once, read_config, spell
from swarm_app import exports
from swarm_app.checkpoint import Checkpoint
from swarm_app.config import SwarmConfig
from swarm_app.defaults import expected_steps, task_defaults, world_count
from swarm_app.learner_choice import why_this_learner
from swarm_app.task import foreign_keys
from swarm_app.unused import unused_settings
from swarm_sim import ConditionsConfig

logger = logging.getLogger(__name__)

_GIB = 2**30
# A checkpoint's headers, and the state of the loop and the simulator.
_BYTES_PER_CHECKPOINT, _BYTES_PER_ROBOT = 40_000, 1000


def check_memory(config: SwarmConfig, spec: Spec, parts: Parts) -> None:
    if config.is_external:  # One port may supply a whole rollout, and the others are padded to its length.
        config = config.model_copy(update={"rollout_length": (config.rollout_length + 2) * spec.worlds})
    needed, total = replay_bytes(config, spec, parts), psutil.virtual_memory().total
    if needed > total:
        held, keys = ("Replay", "mem_size")
        if config.scheme.is_on_policy:
            held, keys = "Rollouts", "rollout_length" + ", mem_size" * config.gsp
        amounts = f"{needed / _GIB:,.0f} GiB, and there are {total / _GIB:.0f}"
        raise UsageError(f"{held} would take {amounts}. Lower {keys} or num_worlds.")


def check(config: SwarmConfig, start: Checkpoint | None) -> None:
    """The checks that need no open simulator."""
    simulator, worlds = config.make_simulator(), world_count(config)
    if config.is_external and config.trains and start and (saved := start.spec().worlds) != worlds:
        raise UsageError(
            f"port: {start.run} was trained on {saved} port(s), and a resumed run needs as many. "
            f"For a new run from its networks, use --fine-tune {start.run} in place of --load."
        )
    if config.is_external and config.trains and config.checkpoint == "best" and not config.episodes_evaluated:
        raise UsageError("checkpoint: none is the best without evaluations. Set --eval-episodes.")
    if config.is_external:  # Its robots have no kinds, so this need not wait for it to connect.
        exports.check_folders(config, kinds=0)
    if config.trains:
        _check_labels(config)
    before_learning, limits = (
        max(config.warmup, worlds, config.learn_every),
        "all of warmup, num_worlds and learn_every",
    )
    if config.scheme.is_on_policy:
        before_learning, limits = worlds * (config.rollout_length + 1), "one rollout_length in each world"
    if config.trains and not start and config.num_steps and config.num_steps <= before_learning:
        logger.warning("Nothing will be learned, as num_steps does not exceed %s.", limits)
    for warning in [] if config.export_only else simulator.warnings():
        logger.warning("%s", warning)
    if config.custom_predictor and (config.recurrent or config.attention):
        raise UsageError("custom_predictor replaces the predictor that recurrent or attention chooses. Set one.")
    if config.trains:
        _check_schedules(config, start.step if start and config.destination.loads_a_run else None)
    _warn_of_unused(config)


def _check_labels(config: SwarmConfig) -> None:
    if config.gsp and not config.custom_target and config.gsp_target in config.simulator_type.unlabelled_targets:
        raise UsageError(
            f"gsp_target: {config.simulator} does not report the {config.gsp_target}, so the predictor cannot learn "
            "there. Train in the built-in simulator, and run that policy here with --load RUN --eval-only."
        )


def warn_of_lost_conditions(config: SwarmConfig, earlier: Checkpoint) -> None:
    """A run's course and conditions stay behind when it moves to a simulator that does not take them."""
    stored = read_config(earlier.run / CONFIG).values
    defaults = ConditionsConfig().model_dump(mode="json")
    foreign = foreign_keys(config.simulator_type)
    if lost := [key for key, default in defaults.items() if key in foreign and stored.get(key, default) != default]:
        logger.warning(
            "%s was trained with settings that do not reach %s, so the task there may differ: %s",
            earlier.run,
            config.simulator,
            ", ".join(lost),
        )


def _check_schedules(config: SwarmConfig, resumed_at: int | None) -> None:
    """Refuses a change to a phase that is over, and warns of a schedule that does not fit the run."""
    by_steps = config.scheme.exploration == "epsilon" and not config.eps_decay_episodes and config.eps_dec

    def explores_until(epsilon: float) -> float:
        return config.warmup + max(epsilon - config.eps_min, 0) / config.eps_dec * config.learn_every

    if resumed_at and config.load:
        before = read_config(config.load / CONFIG).values
        changed = {key for key in config.asked & {"warmup", "epsilon"} if before[key] != getattr(config, key)}
        if "warmup" in changed and config.warmup <= resumed_at >= before["warmup"]:
            raise UsageError(f"warmup has no effect, as the run is at step {resumed_at:,}. Leave it out.")
        lowest, highest = sorted([before["epsilon"], config.epsilon])
        if "epsilon" in changed and by_steps and lowest >= config.eps_min and explores_until(highest) <= resumed_at:
            raise UsageError("epsilon has no effect, as it has already fallen to eps_min. Set --eps-min instead.")
    if not config.num_steps:
        return
    if by_steps and not resumed_at and (end := explores_until(config.epsilon)) > config.num_steps:
        logger.warning("Epsilon falls until step %d, past the run's end. Raise --eps-dec.", end)
    if config.lr_decay_steps and config.num_steps > 2 * config.lr_decay_steps:
        logger.warning("Most of the run comes after its rates have fallen. Raise --lr-decay-steps.")


def _warn_of_unused(config: SwarmConfig) -> None:
    """Warns of unused settings from an earlier run, a sweep or a recipe. This invocation's own were refused."""
    usual = task_defaults(config)
    values, by_reason = config.model_dump(mode="json"), defaultdict(list)
    for key, unused in sorted(unused_settings(config).items()):
        is_chosen = key in config.model_fields_set and config.changed([key]) and values[key] != usual.get(key)
        if is_chosen and not unused.is_expected:
            by_reason[unused.reason].append(key)
    for reason, keys in by_reason.items():
        logger.warning("These have no effect %s: %s", reason, ", ".join(keys))


def checkpoint_size_and_count(config: SwarmConfig, actor: Actor, parts: Parts) -> tuple[int, int]:
    """Upper bounds. Most of the size is the replay buffer, which is taken to be full unless num_steps is too small."""
    spec, rows = actor.spec, config.mem_size
    if config.num_steps:
        rows = min(rows, (config.num_steps + spec.worlds) * spec.robots)
    buffers = replay_bytes(config.model_copy(update={"mem_size": rows}), spec, parts)
    size = buffers + actor.bytes_without_replay + _BYTES_PER_CHECKPOINT + _BYTES_PER_ROBOT * spec.streams
    saves = math.ceil(expected_steps(config) / config.eval_interval)
    return size, checkpoints_at_once(saves, config.keep_checkpoints, keeps_best=bool(config.episodes_evaluated))


def describe(config: SwarmConfig, spec: Spec, lr_warmup_steps: int) -> dict[str, str]:
    memory = ", with an LSTM" if config.use_lstm and config.scheme.is_on_policy else ""
    amount, unit = config.length
    between_updates = spec.worlds * config.rollout_length if config.scheme.is_on_policy else config.learn_every
    plan = {
        "Task": f"{_task(config, spec)}; {_spaces(spec)}",
        "Learner": config.custom_learner
        or f"{config.learning_scheme}, layers of {' and '.join(map(str, config.widths))}{memory}",
        "Prediction": _prediction(config),
        "Training": f"{amount:,} {unit}s in {spec.worlds} world(s), an update every {between_updates:,.10g}",
        "Schedule": _schedule(config, lr_warmup_steps),
        "Evaluation": _evaluation(config),
    }
    if own := config.changed(["custom_reward", "custom_observation"]):
        plan["Task"] += "".join(f"; {key.removeprefix('custom_')} from {getattr(config, key)}" for key in own)
    if config.custom_learner:
        plan["Learner"] += f", with the actions and batches of {config.learning_scheme}"
    elif config.trains:
        plan["Learner"] += why_this_learner(config)
    if config.fine_tune:
        plan["Learner"] += f", starting from {config.fine_tune}"
    if not config.trains:
        del plan["Training"], plan["Schedule"]
    if config.baseline:
        del plan["Learner"], plan["Prediction"]
    return plan


def _spaces(spec: Spec) -> str:
    if spec.kinds:
        return f"{len(spec.kinds)} kinds of agent: " + "; ".join(f"{k.robots} with {_spaces(k)}" for k in spec.kinds)
    actions = f"{spec.action_count} discrete" if spec.action_count else f"{spec.action_size} continuous"
    if spec.choices:
        actions = f"{' by '.join(str(count) for _, count in spec.choices)} discrete"
    return f"{spec.observation_size} observations, {actions} actions"


def _schedule(config: SwarmConfig, lr_warmup_steps: int) -> str:
    steps, episodes = config.lr_decay_steps, config.lr_decay_episodes
    over = f"{steps:,} steps" if steps else f"{episodes:,} episodes" if episodes else None
    rates = f"rates fall over {over}" if over else "constant rates"
    parts = [rates, f"a warm-up from 0 over {lr_warmup_steps:,} steps"] if lr_warmup_steps else [rates]
    if config.scheme.exploration == "epsilon" and (fall := config.epsilon - config.eps_min) > 0:
        if config.eps_decay_episodes:
            parts.append(f"epsilon falls over {config.eps_decay_episodes:,} episodes")
        elif config.eps_dec:
            parts.append(f"epsilon falls over {fall / config.eps_dec * config.learn_every:,.0f} steps")
    return ", ".join([*parts, f"a checkpoint every {config.eval_interval:,} steps"])


def _evaluation(config: SwarmConfig) -> str:
    if not (episodes := config.episodes_evaluated):
        return "none, without --eval-episodes"
    return f"the simulator's next {episodes} episodes" if config.is_external else f"{episodes} held-out starts"


def _task(config: SwarmConfig, spec: Spec) -> str:
    simulator = config.make_simulator()
    if isinstance(simulator, ExternalSimulator):
        expecting = "expecting " if config.dry_run else ""
        return f"{simulator.describe()} on {simulator.address}, {expecting}{spec.robots} robots"
    keys = config.changed(key for key in ConditionsConfig.model_fields if key != "walls")  # It counts those itself.
    conditions = [f"{key} {spell(getattr(config, key))}" for key in keys]
    return ", ".join([simulator.describe(), *conditions])


def _prediction(config: SwarmConfig) -> str:
    knowledge = (", with " + "pooled " * config.pooling + "global knowledge") if config.global_knowledge else ""
    senders = "ring neighbours" if config.neighbors else "all robots" + ", pooled" * config.pooling
    messages = f"the {config.custom_message or config.gsp_message} messages of {senders}"
    if not config.gsp:
        return "none" + f", with {messages}" * config.raw_messages + knowledge
    kind = config.custom_predictor or ("LSTM" if config.recurrent else "attention" if config.attention else "MLP")
    target = config.custom_target or f"the {config.gsp_target}"
    horizon = f" over {config.gsp_horizon} steps" if config.gsp_horizon > 1 else ""
    if config.gsp_message == "none" and not config.custom_message:
        messages = f"the predictions of {senders}" * config.shares_predictions
    sources = " and ".join(filter(None, ["its own observation" * config.gsp_observation, messages]))
    training = config.gsp_training + " and end to end" * config.gsp_end_to_end
    placebo = ", replaced by noise" * config.gsp_placebo
    return f"{kind} for {target}{horizon}, by {training}, from {sources}{placebo}{knowledge}"
