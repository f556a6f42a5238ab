"""Default schedules for a run's length, and checks on the schedules that the user set."""

import logging
from typing import Any

from runkit import CONFIG, UsageError, read_config
from swarm_app.config import SwarmConfig

logger = logging.getLogger(__name__)

SCHEDULE_KEYS = frozenset(
    {"warmup", "eps_dec", "eps_decay_episodes", "lr_decay_steps", "lr_decay_episodes", "log_interval", "eval_interval"}
)

_EXPLORATION_FRACTION = 0.38
_EVALUATIONS, _ROWS_PER_EVALUATION, _SHORTEST_INTERVAL = 10, 2, 1000
_LONGEST_WARMUP = 1000
# Roughly the quickstart's mean episode length. It only sets the intervals of a run that is counted in episodes.
_STEPS_PER_EPISODE = 100
_MIN_EPISODES_PER_WORLD = 8


def expected_steps(config: SwarmConfig) -> int:
    amount, unit = config.length
    return amount if unit == "step" else amount * _STEPS_PER_EPISODE


def schedules_for(config: SwarmConfig) -> dict[str, Any]:
    """Learning rates decay over the whole run, and epsilon over a little more than its first third."""
    (amount, unit), steps, chosen = config.length, expected_steps(config), config.model_fields_set
    between_evaluations = max(steps // _EVALUATIONS, _SHORTEST_INTERVAL)
    values: dict[str, Any] = {
        "eval_interval": between_evaluations,
        "log_interval": between_evaluations // _ROWS_PER_EVALUATION,
        "warmup": min(steps // 10, _LONGEST_WARMUP),
    }
    if not chosen & {"lr_decay_steps", "lr_decay_episodes"}:
        values[f"lr_decay_{unit}s"] = amount
    if unit == "episode":
        # More worlds than this would play all the episodes at once, before anything had been learned.
        values["num_worlds"] = min(config.num_worlds, max(amount // _MIN_EPISODES_PER_WORLD, 1))
        if "eps_dec" not in chosen:
            values["eps_decay_episodes"] = max(round(amount * _EXPLORATION_FRACTION), 1)
    elif (decay := config.epsilon - config.eps_min) > 0:
        values["eps_dec"] = float(f"{decay * config.learn_every / (steps * _EXPLORATION_FRACTION):.3g}")
    return values


def check_schedules(config: SwarmConfig, resumed_at: int | None) -> None:
    """Refuses a change to a phase that is over, and warns of a schedule that does not fit the run."""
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
