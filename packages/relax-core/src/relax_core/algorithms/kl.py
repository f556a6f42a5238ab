"""Estimators of KL(policy || reference) from sampled tokens (Schulman, 2020, "Approximating KL Divergence")."""

from __future__ import annotations

from typing import TYPE_CHECKING

from relax_core.algorithms.config import AlgorithmConfig, KlEstimator
from relax_core.algorithms.interface import MAX_LOG_RATIO, LossInputs

if TYPE_CHECKING:
    from torch import Tensor


def estimate_kl(log_probs: Tensor, ref_log_probs: Tensor, estimator: KlEstimator) -> Tensor:
    """Inputs and result are [tokens]."""
    difference = log_probs - ref_log_probs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    bounded = difference.clamp(min=-MAX_LOG_RATIO)
    k3 = (-bounded).expm1() + bounded
    return k3 if estimator == "k3" else k3.clamp(-10, 10)


def kl_loss(inputs: LossInputs, config: AlgorithmConfig) -> Tensor:
    """A term whose value estimates the KL and whose mean gradient lowers it. The result is [tokens]."""
    assert inputs.ref_log_probs is not None
    kl = estimate_kl(inputs.log_probs, inputs.ref_log_probs, config.kl_loss_type)
    ratio = inputs.log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    if config.use_unbiased_kl:
        return kl * ratio
    # k1's own gradient is that of a log-prob, whose mean is zero. The KL's gradient is that one weighted by k1.
    return kl.detach() * ratio if config.kl_loss_type == "k1" else kl
