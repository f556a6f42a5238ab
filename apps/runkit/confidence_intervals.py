"""Means over runs, with percentile bootstrap intervals (Efron, 1979)."""

from collections.abc import Sequence
from typing import NamedTuple

_RESAMPLES = 10_000


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def bootstrap(values: Sequence[float], minus: Sequence[float] = (0.0,)) -> Estimate:
    """The mean of `values` minus that of an independent sample, with a 95% interval. The result is deterministic."""
    import numpy as np

    rng = np.random.default_rng(0)
    ours, theirs = (rng.choice(each, (_RESAMPLES, len(each))).mean(axis=1) for each in (values, minus))
    low, high = np.quantile(ours - theirs, [0.025, 0.975]).tolist()
    return Estimate(float(np.mean(values) - np.mean(minus)), low, high)
