"""Figures about scored samples."""

from collections.abc import Sequence
from math import comb
from statistics import fmean

from relax_core.episode import COUNTS_KEY
from relax_core.sample import Group, Sample, Status

Metrics = dict[str, float]


def last_branches(groups: Sequence[Group]) -> list[Sample]:
    """One sample a trajectory: the one that was scored."""
    return [last for group in groups for last in {sample.trajectory_id: sample for sample in group.samples}.values()]


def describe(groups: Sequence[Group]) -> Metrics:
    """Counts and means are of trajectories, and leave out missing rewards. `reward` is missing when none has one."""
    trajectories = last_branches(groups)
    samples = [sample for group in groups for sample in group.samples]
    metrics = {
        "reward_errors": sum(sample.error is not None for sample in trajectories),
        "response_length": sum(sample.response_length for sample in samples) / len(trajectories),
        "truncated": fmean(sample.status is Status.TRUNCATED for sample in trajectories),
    }
    if rewards := [reward for group in groups for reward in _rewards(group)]:
        metrics["reward"] = fmean(rewards)
    for name in sorted({name for sample in trajectories for name in sample.rewards}):
        metrics[f"reward/{name}"] = fmean(sample.rewards[name] for sample in trajectories if name in sample.rewards)
    if counts := [sample.metadata[COUNTS_KEY] for sample in trajectories if COUNTS_KEY in sample.metadata]:
        metrics |= {name: fmean(own[name] for own in counts) for name in ("turns", "tool_calls")}
        metrics["tool_errors"] = sum(own["tool_errors"] for own in counts)
        metrics["branches"] = len(samples) / len(trajectories)
    return metrics


def share_without_variance(groups: Sequence[Group]) -> float:
    """The share of groups that teach nothing, as all their rewards are equal."""
    return fmean(len(set(_rewards(group))) < 2 for group in groups)


def pass_rates(groups: Sequence[Group], pass_reward: float) -> Metrics:
    """Unbiased pass@k (Chen et al., 2021) for k = 1, 2, 4, ... and the group size, over groups with k rewards."""
    size = len({sample.trajectory_id for sample in groups[0].samples})
    tallies = [(len(rewards), sum(reward < pass_reward for reward in rewards)) for rewards in map(_rewards, groups)]
    rates = {}
    for k in sorted({2**power for power in range(size.bit_length())} | {size}):
        if chances := [1 - comb(misses, k) / comb(tries, k) for tries, misses in tallies if tries >= k]:
            rates[f"pass@{k}"] = fmean(chances)
    return rates


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _rewards(group: Group) -> list[float]:
    return list(
        {sample.trajectory_id: sample.reward for sample in group.samples if sample.reward is not None}.values()
    )
