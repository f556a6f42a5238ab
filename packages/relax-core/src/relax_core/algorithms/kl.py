"""Estimators of KL(policy || reference) from sampled tokens (Schulman, 2020, "Approximating KL Divergence")."""

from __future__ import annotations

from typing import TYPE_CHECKING

from relax_core.algorithms.config import KlEstimator

if TYPE_CHECKING:
    from torch import Tensor


def estimate_kl(log_probs: Tensor, ref_log_probs: Tensor, estimator: KlEstimator) -> Tensor:
    """Inputs and result are [tokens]."""
    difference = log_probs - ref_log_probs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    if estimator == "k3":
        return (-difference).expm1() + difference
    # Bounded first, where the result is clamped anyway, so that the exponential stays finite.
    bounded = difference.clamp(min=-20)
    return ((-bounded).expm1() + bounded).clamp(-10, 10)
