"""A sweep's finished runs, gathered over their seeds."""

from collections.abc import Sequence

from runkit import Estimate, bootstrap
from swarm_app.sweep.results import Result, Results
from swarm_app.sweep.runs import Run


class Arm:
    """A `test` of None is the scenario that was trained in. A figure that no run has is None."""

    def __init__(self, label: str, results: Sequence[Result]) -> None:
        self.label, self._results = label, results

    def values(self, test: str | None, metric: str) -> list[float]:
        found = [(run.figures if test is None else run.test_figures[test]).get(metric) for run in self._results]
        return [value for value in found if value is not None]

    def mean(self, test: str | None, metric: str) -> Estimate | None:
        return bootstrap(values) if (values := self.values(test, metric)) else None

    def gain_over(self, other: "Arm", test: str | None, metric: str) -> Estimate | None:
        ours, theirs = self.values(test, metric), other.values(test, metric)
        return bootstrap(ours, theirs) if ours and theirs and other is not self else None

    def change_by(self, ablation: str, test: str | None, metric: str) -> Estimate | None:
        """Each policy is compared with itself."""
        ablated, plain = self.values(test, f"{metric}_{ablation}"), self.values(test, metric)
        return bootstrap([a - b for a, b in zip(ablated, plain, strict=True)]) if ablated else None

    def curve(self, metric: str) -> dict[int, Estimate]:
        """At the steps that every run has, less step 0, whose untrained score would dwarf the differences."""
        curves = [run.curves.get(metric, {}) for run in self._results]
        steps = sorted(set.intersection(*map(set, curves)) - {0})
        return {step: bootstrap([curve[step] for curve in curves]) for step in steps}


def arms_of(runs: Sequence[Run], results: Results) -> list[Arm]:
    """In the grid's order, less those with no finished run."""
    finished: dict[str, list[Result]] = {run.label: [] for run in runs}
    for run in runs:
        if (result := results.of(run)) and not result.error:
            finished[run.label].append(result)
    return [Arm(label, each) for label, each in finished.items() if each]
