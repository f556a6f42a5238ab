"""GSPO (Zheng et al., 2025, "Group Sequence Policy Optimization")."""

from dataclasses import replace

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import GRPO, clipped_surrogate
from relax_core.algorithms.interface import LossInputs, TokenLoss


def sequence_ratio_loss(inputs: LossInputs, config: AlgorithmConfig) -> TokenLoss:
    """Every token of a sample is clipped on one ratio, the geometric mean of its tokens'. The result is [tokens]."""
    return clipped_surrogate(inputs.sample_mean(inputs.log_ratio), inputs.advantages, config)


# A mean over a sequence moves far less than one token does, hence the narrow range.
GSPO = replace(GRPO, loss=sequence_ratio_loss, defaults={"eps_clip": 3e-4, "eps_clip_high": 4e-4})
