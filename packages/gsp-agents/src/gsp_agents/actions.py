"""Converts a learner's actions to the task's: scaled to its bounds, rounded if integer, and allowed by its mask."""

from collections.abc import Callable

import numpy as np

from gsp_agents.environment import Array, Spec, Step, StepError


def in_task_units(action: Array, spec: Spec) -> Array:
    """Scales continuous actions from [-1, 1] to the task's bounds. Discrete ones are unchanged."""
    if spec.action_count:
        return action
    if spec.integer_actions:
        # Each integer gets an equal share of the range. Rounding would give the two bounds half a share.
        first, last = np.array(spec.action_low, np.float64), np.array(spec.action_high, np.float64)
        integers: Array = first + np.floor((action.astype(np.float64) + 1) / 2 * (last - first + 1))
        return integers.clip(first, last).astype(np.int64)
    low, high = np.array(spec.action_low, np.float32), np.array(spec.action_high, np.float32)
    scaled: Array = (high + low) / 2 + action * ((high - low) / 2)
    return scaled.clip(low, high)


def allowed_actions(step: Step, spec: Spec) -> Array | None:
    """The step's mask as booleans. Raises StepError if a robot that must act has no allowed action."""
    if step.action_mask is None:
        return np.ones((*step.alive.shape, spec.action_count or 0), bool) if spec.action_mask else None
    if step.action_mask.shape != (shape := (*step.alive.shape, spec.action_count)):
        raise StepError(f"the step's action_mask has the shape {step.action_mask.shape}, not {shape}")
    allowed: Array = step.action_mask != 0
    if len(stuck := np.argwhere(step.acting & ~allowed.any(axis=2))):
        row, robot = stuck[0]
        raise StepError(
            f"the action_mask of robot {robot} in world {step.world_ids[row]} allows no action, though its episode "
            "goes on. End the episode there, or allow an action that does nothing"
        )
    return allowed


def random_indices(rng: np.random.Generator, shape: tuple[int, ...], count: int, allowed: Array | None) -> Array:
    """Uniform over the allowed actions."""
    if allowed is None:
        return rng.integers(count, size=shape)
    indices: Array = (rng.random(allowed.shape) + allowed).argmax(axis=-1)
    return indices


def random_policy(spec: Spec, seed: int) -> Callable[[Step], Array]:
    """The baseline that draws uniformly from the actions that the task allows."""
    rng = np.random.default_rng(seed)

    def act(step: Step) -> Array:
        if spec.action_count:
            return random_indices(rng, step.alive.shape, spec.action_count, allowed_actions(step, spec))
        shape = (*step.alive.shape, len(spec.action_low))
        if spec.integer_actions:
            return in_task_units(rng.uniform(-1, 1, shape), spec)
        return rng.uniform(spec.action_low, spec.action_high, shape)

    return act
