import pytest

from runkit.sweep import Arm, Result


def arm(*seeds):
    results = [Result(run="", settings={}, tests={}, test_metrics={"gate": metrics}) for metrics in seeds]
    return Arm("", results)


def test_sweep_arms_ablation_is_paired_so_that_the_seeds_spread_cancels():
    ours = arm(*({"score": score, "score_zeroed": score - 1} for score in (0, 10, 50)))
    assert ours.change_by("zeroed", "gate", "score") == pytest.approx((-1, -1, -1))
    assert ours.change_by("truth", "gate", "score") is None


def test_sweep_arms_gain_carries_the_spread_of_both_arms():
    ours, theirs = arm({"score": 10}, {"score": 14}), arm({"score": 0}, {"score": 2})
    # Each extreme is drawn one time in sixteen, so the 95% interval reaches both.
    assert ours.gain_over(theirs, "gate", "score") == pytest.approx((11, 8, 14))
    assert ours.gain_over(arm({}), "gate", "score") is None
