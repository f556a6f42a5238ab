"""The objectives as their papers state them: one token at a time, sharing no code with the package.

Numbers that carry a gradient are float64 scalar tensors, so autograd differentiates these loops too.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Token:
    now: Tensor
    entropy: Tensor
    old: float
    rollout: float
    reference: float
    advantage: float


@dataclass
class Recipe:
    objective: str = "clip"
    low: float = 0.2
    high: float = 0.2
    dual: float | None = None
    tau_pos: float = 1.0
    tau_neg: float = 1.05
    per_token: bool = False
    kl: str = "k1"
    kl_coef: float = 0.0
    unbiased: bool = False
    entropy_coef: float = 0.0
    tis: tuple[float, float] | None = None


def group_advantages(rewards, normalise=True):
    """GRPO (Shao et al., 2024), outcome supervision."""
    mean = sum(rewards) / len(rewards)
    if not normalise or len(rewards) == 1:
        return [reward - mean for reward in rewards]
    std = math.sqrt(sum((reward - mean) ** 2 for reward in rewards) / (len(rewards) - 1))
    return [(reward - mean) / (std + 1e-6) for reward in rewards]


def overlong_penalty(length, limit, buffer, factor=1.0):
    """DAPO (Yu et al., 2025), soft overlong punishment."""
    if length <= limit - buffer:
        return 0.0
    return factor * ((limit - buffer) - length) / buffer if length <= limit else -factor


def clip(value, low, high):
    if value < low:
        return low
    return high if value > high else value


def clipped_gain(ratio, advantage, recipe):
    gain = min(ratio * advantage, clip(ratio, 1 - recipe.low, 1 + recipe.high) * advantage)
    if recipe.dual is not None and advantage < 0:
        return max(gain, recipe.dual * advantage)
    return gain


def gated_gain(ratio, advantage, recipe):
    tau = recipe.tau_pos if advantage > 0 else recipe.tau_neg
    return advantage * 4 / tau / (1 + torch.exp(-tau * (ratio - 1)))


def kl_estimate(d, kind):
    if kind == "k1":
        return d
    if kind == "k2":
        return d * d / 2
    k3 = torch.exp(-d) - 1 + d
    return k3 if kind == "k3" else clip(k3, -10, 10)


def token_losses(trajectory, recipe):
    sequence_ratio = torch.exp(sum(token.now - token.old for token in trajectory) / len(trajectory))
    for token in trajectory:
        ratio = torch.exp(token.now - token.old)
        if recipe.objective == "gate":
            loss = -gated_gain(ratio, token.advantage, recipe)
        else:
            loss = -clipped_gain(sequence_ratio if recipe.objective == "sequence" else ratio, token.advantage, recipe)
        if recipe.tis:
            loss = loss * clip(math.exp(token.old - token.rollout), *recipe.tis)
        kl = kl_estimate(token.now - token.reference, recipe.kl) * (ratio if recipe.unbiased else 1)
        if recipe.kl == "k1" and not recipe.unbiased:  # The score-function form.
            kl = ratio * (token.now.item() - token.reference)
        yield loss + recipe.kl_coef * kl - recipe.entropy_coef * token.entropy


def step_loss(trajectories, recipe):
    """The loss of one optimizer step; a trajectory is the list of its trained tokens."""
    sums = [sum(token_losses(trajectory, recipe)) for trajectory in trajectories]
    if recipe.per_token:
        return sum(sums) / sum(len(trajectory) for trajectory in trajectories)
    return sum(total / len(tokens) for total, tokens in zip(sums, trajectories, strict=True)) / len(trajectories)
