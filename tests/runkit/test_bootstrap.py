import numpy as np
import pytest

from runkit.sweep.arms import bootstrap


def test_bootstrap_of_many_values_is_the_normal_interval():
    ours, theirs = np.random.default_rng(1).normal([[5], [1]], [[2], [3]], (2, 400))
    for minus in (np.zeros(1), theirs):
        mean, error = ours.mean() - minus.mean(), np.sqrt((ours.var() + minus.var()) / 400)
        assert bootstrap(ours, minus) == pytest.approx(
            (mean, mean - 1.96 * error, mean + 1.96 * error), abs=0.1 * error
        )


def test_bootstrap_of_five_values_misses_about_one_time_in_six():
    intervals = [bootstrap(values) for values in np.random.default_rng(0).normal(size=(600, 5))]
    assert np.mean([not low < 0 < high for _, low, high in intervals]) == pytest.approx(1 / 6, abs=0.04)
