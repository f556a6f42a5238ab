"""DAPO (Yu et al., 2025): GRPO with a higher upper clip, dynamic sampling, a per-token loss and a length penalty."""

from dataclasses import replace

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import GRPO


def overlong_penalty(length: int, limit: int, config: AlgorithmConfig) -> float:
    """What a response of `length` tokens loses: 0 until the buffer before `limit`, then rising linearly."""
    buffer = config.overlong_buffer_len or max(1, limit // 5)
    return config.overlong_penalty_factor * min(1.0, max(0.0, (length - (limit - buffer)) / buffer))


DAPO = replace(
    GRPO,
    defaults={
        "eps_clip_high": 0.28,
        "dynamic_sampling": True,
        "calculate_per_token_loss": True,
        "overlong_penalty_factor": 1.0,
    },
)
