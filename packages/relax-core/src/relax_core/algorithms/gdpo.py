"""GDPO (arXiv 2601.05242, "Group reward-Decoupled Normalization Policy Optimization")."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import GRPO, centred_rewards, group_advantage
from relax_core.algorithms.interface import GroupInputs

if TYPE_CHECKING:
    from torch import Tensor


def decoupled_advantage(rewards: Tensor, config: AlgorithmConfig, group: GroupInputs) -> Tensor:
    """The weighted sum of each reward part's own advantage. `rewards` and the result are [trajectories]."""
    if not group.reward_parts:
        return group_advantage(rewards, config)
    advantages, explained = rewards.new_zeros(len(rewards)), rewards.new_zeros(len(rewards))
    for name, part in group.reward_parts.items():
        weight, scored = group.reward_weights[name], ~part.isnan()
        advantages[scored] += weight * group_advantage(part[scored], config)
        explained[scored] += weight * part[scored]
    # What remains are penalties. Dividing them by their deviation would cancel their coefficients.
    return advantages + centred_rewards(rewards - explained, config)


GDPO = replace(GRPO, advantage=decoupled_advantage, defaults={"batch_std_normalization": True})
