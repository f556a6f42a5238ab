"""The settings that follow a new run's length, and whether those that were set fit it."""

import logging
from typing import Any

from runkit import UsageError, read_config
from runkit.ownership import CONFIG
from swarm_app.config import SwarmConfig

logger = logging.getLogger(__name__)

SCHEDULE_KEYS = frozenset(
    {"warmup", "eps_dec", "eps_decay_episodes", "lr_decay_steps", "lr_decay_episodes", "log_interval", "eval_interval"}
)

_EXPLORING_SHARE = 0.38
_EVALUATIONS, _ROWS_EACH, _SHORTEST_INTERVAL = 10, 2, 1000
_LONGEST_WARMUP = 1000
# About the quickstart's mean. It only spaces the rows of a run that is counted in episodes.
_STEPS_IN_AN_EPISODE = 100
_EPISODES_IN_A_WORLD = 8


def expected_steps(config: SwarmConfig) -> int:
    amount, unit = config.length
    return amount if unit == "step" else amount * _STEPS_IN_AN_EPISODE


def schedules_for(config: SwarmConfig) -> dict[str, Any]:
    """Rates fall over the whole run, and epsilon over a little more than its first third."""
    (amount, unit), steps, chosen = config.length, expected_steps(config), config.model_fields_set
    between_evaluations = max(steps // _EVALUATIONS, _SHORTEST_INTERVAL)
    values: dict[str, Any] = {
        "eval_interval": between_evaluations,
        "log_interval": between_evaluations // _ROWS_EACH,
        "warmup": min(steps // 10, _LONGEST_WARMUP),
    }
    if not chosen & {"lr_decay_steps", "lr_decay_episodes"}:
        values[f"lr_decay_{unit}s"] = amount
    if unit == "episode":
        # More worlds than this would play all the episodes at once, before anything had been learned.
        values["num_worlds"] = min(config.num_worlds, max(amount // _EPISODES_IN_A_WORLD, 1))
        if "eps_dec" not in chosen:
            values["eps_decay_episodes"] = max(round(amount * _EXPLORING_SHARE), 1)
    elif (fall := config.epsilon - config.eps_min) > 0:
        values["eps_dec"] = float(f"{fall * config.learn_every / (steps * _EXPLORING_SHARE):.3g}")
    return values


def check_schedules(config: SwarmConfig, resumed_at: int | None) -> None:
    """Refuse a change to a phase that a resumed run has left behind, and warn of a schedule for another length."""
    by_steps = not (config.continuous or config.eps_decay_episodes) and config.eps_dec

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
