"""The objectives as their papers state them: one token at a time, sharing no code with the package.

Numbers that carry a gradient are float64 scalar tensors, so autograd differentiates these loops too.
"""

import math
from dataclasses import dataclass, replace
from statistics import fmean, stdev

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
    tis_level: str = "token"
    tis_masks: bool = False
    opsm: float | None = None
    by_prompt: bool = False
    constant: int | None = None
    drift_coef: float = 0.001


def group_advantages(rewards, normalise=True):
    """GRPO (Shao et al., 2024), outcome supervision."""
    mean = sum(rewards) / len(rewards)
    if not normalise or len(rewards) == 1:
        return [reward - mean for reward in rewards]
    std = math.sqrt(sum((reward - mean) ** 2 for reward in rewards) / (len(rewards) - 1))
    return [(reward - mean) / (std + 1e-6) for reward in rewards]


def leave_one_out(rewards):
    """RLOO (Ahmadian et al., 2024)."""
    return [reward - fmean(rewards[:index] + rewards[index + 1 :]) for index, reward in enumerate(rewards)]


def reinforce_plus_plus_returns(reward, token_kls, kl_coef, gamma):
    """REINFORCE++ (Hu et al., 2025): the reward and the KL still to come."""
    count = len(token_kls)
    return [
        gamma ** (count - 1 - t) * reward - kl_coef * sum(gamma ** (u - t) * token_kls[u] for u in range(t, count))
        for t in range(count)
    ]


def standardised(groups, deviation=stdev):
    """Over all the groups of a batch."""
    batch = [value for group in groups for value in group]
    return [[(value - fmean(batch)) / deviation(batch) for value in group] for group in groups]


def gdpo_advantages(groups, weights):
    """GDPO (arXiv 2601.05242). A group holds a list of rewards for each part."""
    summed = []
    for parts in groups:
        each = [group_advantages(rewards) for rewards in parts]
        summed.append([sum(w * a for w, a in zip(weights, own, strict=True)) for own in zip(*each, strict=True)])
    return standardised(summed)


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


def dppo_gain(token, recipe):
    """DPPO (arXiv 2602.04879) with the binary total variation, and prime-rl's penalty."""
    trainer, sampler = torch.exp(token.now), math.exp(token.rollout)
    ratio, distance = trainer / sampler, abs(trainer - sampler)
    too_high = token.advantage > 0 and ratio > 1 and distance > recipe.high
    too_low = token.advantage < 0 and ratio < 1 and distance > recipe.low
    return (0 if too_high or too_low else ratio * token.advantage) - recipe.drift_coef * torch.log(ratio) ** 2


def importance_weight(token, trajectory, recipe):
    product = math.prod(math.exp(each.old) / math.exp(each.rollout) for each in trajectory)
    own = math.exp(token.old - token.rollout)
    weight = {"token": own, "sequence": product, "geometric": product ** (1 / len(trajectory))}[recipe.tis_level]
    if recipe.tis_masks:
        return weight if recipe.tis[0] <= weight <= recipe.tis[1] else 0
    return clip(weight, *recipe.tis)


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
        elif recipe.objective == "cispo":  # MiniMax-M1 (2025).
            loss = -clip(ratio.item(), 1 - recipe.low, 1 + recipe.high) * token.advantage * token.now
        elif recipe.objective == "reinforce":
            loss = -token.advantage * token.now
        elif recipe.objective == "dppo":
            loss = -dppo_gain(token, recipe)
        else:
            loss = -clipped_gain(sequence_ratio if recipe.objective == "sequence" else ratio, token.advantage, recipe)
        if recipe.tis:
            loss = loss * importance_weight(token, trajectory, recipe)
        if recipe.opsm is not None and token.advantage < 0 and -torch.log(sequence_ratio) > recipe.opsm:
            loss = loss * 0  # DeepSeek-V3.2 (2025).
        kl = kl_estimate(token.now - token.reference, recipe.kl) * (ratio if recipe.unbiased else 1)
        if recipe.kl == "k1" and not recipe.unbiased:  # The score-function form.
            kl = ratio * (token.now.item() - token.reference)
        yield loss + recipe.kl_coef * kl - recipe.entropy_coef * token.entropy


def step_loss(trajectories, recipe):
    """The loss of one optimizer step; a trajectory is the list of its trained tokens."""
    sums = [sum(token_losses(trajectory, recipe)) for trajectory in trajectories]
    if recipe.constant:  # Dr. GRPO (Liu et al., 2025).
        return sum(total / recipe.constant for total in sums) / len(trajectories)
    if recipe.per_token:
        return sum(sums) / sum(len(trajectory) for trajectory in trajectories)
    return sum(total / len(tokens) for total, tokens in zip(sums, trajectories, strict=True)) / len(trajectories)


def prompt_average(groups, recipe):
    """ScaleRL (Khatri et al., 2025): each prompt counts once, and within it each token."""
    return sum(step_loss(group, replace(recipe, per_token=True)) for group in groups) / len(groups)
