"""A sweep's finished runs, grouped by arm: one point of the grid, over all its seeds."""

from collections.abc import Sequence

from runkit.comparison_plot import Estimate
from runkit.sweep.results import Result, Results, Run

_RESAMPLES = 10_000


def bootstrap(values: Sequence[float], minus: Sequence[float] = (0.0,)) -> Estimate:
    """The mean of `values` minus that of another sample, with a seeded 95% percentile interval (Efron, 1979)."""
    import numpy as np

    rng = np.random.default_rng(0)
    ours, theirs = (rng.choice(each, (_RESAMPLES, len(each))).mean(axis=1) for each in (values, minus))
    low, high = np.quantile(ours - theirs, [0.025, 0.975]).tolist()
    return Estimate(float(np.mean(values) - np.mean(minus)), low, high)


class Arm:
    """A `test` of None selects the last metrics of training. The estimate of a metric that no run has is None."""

    def __init__(self, label: str, results: Sequence[Result]) -> None:
        self.label, self._results = label, results

    def values(self, test: str | None, metric: str) -> list[float]:
        found = [(run.metrics if test is None else run.test_metrics[test]).get(metric) for run in self._results]
        return [value for value in found if value is not None]

    def mean(self, test: str | None, metric: str) -> Estimate | None:
        return bootstrap(values) if (values := self.values(test, metric)) else None

    def gain_over(self, other: "Arm", test: str | None, metric: str) -> Estimate | None:
        ours, theirs = self.values(test, metric), other.values(test, metric)
        return bootstrap(ours, theirs) if ours and theirs and other is not self else None

    def change_by(self, ablation: str, test: str | None, metric: str) -> Estimate | None:
        """A paired difference: each ablated policy is compared with itself, so the spread over seeds cancels."""
        ablated, plain = self.values(test, f"{metric}_{ablation}"), self.values(test, metric)
        return bootstrap([a - b for a, b in zip(ablated, plain, strict=True)]) if ablated else None

    def curve(self, metric: str, first_step: int) -> dict[int, Estimate]:
        """The mean at each step that every run has."""
        curves = [run.curves.get(metric, {}) for run in self._results]
        steps = sorted(set.intersection(*map(set, curves)))
        return {step: bootstrap([curve[step] for curve in curves]) for step in steps if step >= first_step}


def arms_of(runs: Sequence[Run], results: Results) -> list[Arm]:
    """The arms that have a finished run, in the grid's order."""
    finished: dict[str, list[Result]] = {run.label: [] for run in runs}
    for run in runs:
        if (result := results.of(run)) and not result.error:
            finished[run.label].append(result)
    return [Arm(label, each) for label, each in finished.items() if each]
