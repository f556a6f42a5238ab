"""Weights on any algorithm's loss, for samples that came from another policy than the one being trained."""

from __future__ import annotations

from typing import TYPE_CHECKING

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.interface import MAX_LOG_RATIO, LossInputs

if TYPE_CHECKING:
    from torch import Tensor


def importance_weights(inputs: LossInputs, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The old policy's probability over the engine's, and whether that was out of bounds. Both are [tokens]."""
    log_ratio = inputs.old_log_probs - inputs.rollout_log_probs
    if config.tis_level != "token":
        log_ratio = inputs.sample_mean(log_ratio) * (inputs.lengths if config.tis_level == "sequence" else 1)
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(config.tis_clip_low, config.tis_clip)
    outside = clipped != ratio
    return clipped.masked_fill(outside, 0) if config.tis_mode == "mask" else clipped, outside


def off_policy_mask(inputs: LossInputs, config: AlgorithmConfig) -> Tensor:
    """Off-policy sequence masking (DeepSeek-AI, 2025, "DeepSeek-V3.2"). The result is [tokens], true where dropped."""
    return (inputs.advantages < 0) & (inputs.sample_mean(-inputs.log_ratio.detach()) > config.opsm_delta)
