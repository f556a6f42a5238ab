"""Estimators of KL(policy || reference) from sampled tokens (Schulman, 2020, "Approximating KL Divergence")."""

from __future__ import annotations

from typing import TYPE_CHECKING

from relax_core.algorithms.config import KlEstimator
from relax_core.algorithms.interface import MAX_LOG_RATIO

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
