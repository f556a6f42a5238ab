from itertools import combinations
from statistics import fmean

import pytest

from relax_core import Group, Prompt, Sample
from relax_core.metrics import describe, pass_rates, share_without_variance


def group(rewards, trajectories=None):
    samples = [Sample.from_prompt(Prompt(tokens=[1]), trajectory_id=i) for i in trajectories or range(len(rewards))]
    for sample, reward in zip(samples, rewards, strict=True):
        sample.reward = reward
    return Group(0, samples)


def test_metrics_pass_at_k_matches_brute_force():
    table = [[1, 0, 0, 0.5, 0, 0], [0] * 6, [1, 1, 0.2, 1, 0, 1], [0, None, 1, None, 0, None]]
    scored = [[reward for reward in row if reward is not None] for row in table]
    expected = {
        f"pass@{k}": fmean(fmean(max(some) >= 0.5 for some in combinations(row, k)) for row in scored if len(row) >= k)
        for k in (1, 2, 4, 6)
    }
    assert pass_rates([group(row) for row in table], 0.5) == pytest.approx(expected)


def test_metrics_count_a_branched_trajectory_once():
    groups = [group([1, 1, 0, 0, 1], trajectories=[0, 0, 1, 2, 0])]
    assert describe(groups)["reward"] == pytest.approx(1 / 3)
    assert pass_rates(groups, 1) == pytest.approx({"pass@1": 1 / 3, "pass@2": 2 / 3, "pass@3": 1})


def test_metrics_find_groups_without_variance():
    assert share_without_variance([group([1, 1]), group([1, None]), group([0, 0]), group([0, 1])]) == 0.75
