"""Metrics of scored samples."""

from collections import defaultdict
from collections.abc import Sequence
from math import comb
from statistics import fmean
from typing import TypeVar

from relax_core.episode import COUNTS_KEY
from relax_core.sample import Group, Sample, Status

Metrics = dict[str, float]
Item = TypeVar("Item")

WEIGHT = "_weight"
"""Among the metrics of one of a role's processes, how much they count."""
MOSTLY_NO_ANSWER = 0.8
"""A run warns when at least this share of the responses has no answer."""
_SHOWN_CHARACTERS = 300
_MOST_SOURCES = 128
_TRAJECTORIES_PREVIEWED = 16


def last_branches(groups: Sequence[Group]) -> list[Sample]:
    """One sample a trajectory: the one that was scored."""
    return [last for group in groups for last in {sample.trajectory_id: sample for sample in group.samples}.values()]


def previewed(trajectories: Sequence[Item]) -> Sequence[Item]:
    """The few of a step's trajectories, evenly spread, whose media a report shows."""
    return trajectories[:: max(1, len(trajectories) // _TRAJECTORIES_PREVIEWED)][:_TRAJECTORIES_PREVIEWED]


def weighted_mean(reports: Sequence[Metrics | None]) -> Metrics:
    """Of the metrics of a role's processes."""
    totals: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for report in filter(None, reports):
        for name, value in report.items():
            totals[name].append((value, report.get(WEIGHT, 1)))
    totals.pop(WEIGHT, None)
    return {name: own[0][0] if len(own) == 1 else fmean(*zip(*own, strict=True)) for name, own in totals.items()}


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
    if faults := sum(sample.fault is not None for sample in trajectories):
        metrics["sample_faults"] = faults
    parts = [_reward_breakdown(sample) for sample in trajectories]
    for name in sorted({name for own in parts for name in own}):
        metrics[f"reward/{name}"] = fmean(own[name] for own in parts if name in own)
    if graded := [sample for sample in trajectories if sample.answer_format]:
        metrics["no_answer"] = fmean(sample.answer is None for sample in graded)
    if counts := [sample.metadata[COUNTS_KEY] for sample in trajectories if COUNTS_KEY in sample.metadata]:
        metrics |= {name: fmean(own[name] for own in counts) for name in ("turns", "tool_calls")}
        metrics["tool_errors"] = sum(own["tool_errors"] for own in counts)
        metrics["branches"] = len(samples) / len(trajectories)
    return metrics


def reward_by_source(groups: Sequence[Group], *, is_mixture: bool = False) -> Metrics:
    """The mean reward of each `data_source`. Empty if there is just the one source, unless it `is_mixture`."""
    samples, rewards = last_branches(groups), defaultdict(list)
    for sample in samples:
        if sample.reward is not None:
            rewards[sample.data_source].append(sample.reward)
    names = {name for sample in samples for name in (sample.source, sample.data_source)}
    logged = sorted(rewards)[:_MOST_SOURCES] if is_mixture or len(names) > 1 else []
    return {f"reward_by_source/{name}": fmean(rewards[name]) for name in logged}


def _reward_breakdown(sample: Sample) -> Metrics:
    """A sample's reward parts, and those of its extra keys that are numbers."""
    parts = sample.reward_extras | sample.rewards
    return {name: float(value) for name, value in parts.items() if isinstance(value, int | float)}


def no_answer_warning(share: float, answer_format: str, response: str) -> str:
    """What to tell a user whose grader found no answer in `share` of the responses, such as `response`."""
    shown = response if len(response) <= _SHOWN_CHARACTERS else "..." + response[-_SHOWN_CHARACTERS:]
    return (
        f"The grader found no answer in {share:.0%} of the responses that it read, and scored them as wrong. It looks "
        f"for {answer_format}. One such response: {shown!r}. Ask for that form in the prompt, choose another "
        "--rm-type, or raise --rollout-max-response-len if responses are cut short."
    )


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
    by_trajectory = {sample.trajectory_id: sample.reward for sample in group.samples if sample.reward is not None}
    return list(by_trajectory.values())
