"""How a learner's actions differ in training from those that are evaluated."""

import numpy as np
from numpy.random import Generator

from gsp_agents.actions import random_indices
from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array, Spec


def epsilon_at(config: ActorConfig, updates: int, episodes: int) -> float:
    if config.eps_decay_episodes:
        decay = max(config.epsilon - config.eps_min, 0) * episodes / config.eps_decay_episodes
    else:
        decay = config.eps_dec * updates
    return max(config.epsilon - decay, min(config.eps_min, config.epsilon))


def explored(
    action: Array,
    allowed: Array | None,
    config: ActorConfig,
    spec: Spec,
    rng: Generator,
    *,
    steps: int,
    epsilon: float,
) -> Array:
    """A head that samples has explored already, so only the warm-up replaces its actions."""
    scheme = config.scheme
    warming_up = steps < config.warmup and not scheme.is_on_policy
    if scheme.exploration == "sampling" and not warming_up:
        return action
    if count := spec.action_count:
        at_random = rng.random(action.shape) < (1.0 if warming_up else epsilon)
        return np.where(at_random, random_indices(rng, action.shape, count, allowed), action)
    if warming_up:
        return rng.uniform(-1, 1, action.shape).astype(np.float32)
    noisy: Array = action + config.noise * rng.standard_normal(action.shape, np.float32)
    return noisy.clip(-1, 1)
