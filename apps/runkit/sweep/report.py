"""A sweep's `report.html` and `plot.svg`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from runkit.atomic import write_atomically
from runkit.comparison_plot import Estimate, comparison_plot
from runkit.ownership import REPORT, may_replace
from runkit.report import Section, table, write_report
from runkit.saved_run import SavedRun
from runkit.sweep.app import ReportColumns, SweepApp
from runkit.sweep.arms import Arm, arms_of
from runkit.sweep.results import Results, Run

PLOT = "plot.svg"
_TRAINED = "as trained"
_METHOD = Markup(
    "<p>Each value is a mean over seeds, with a 95% percentile bootstrap interval. With few seeds such intervals are "
    "too narrow: at five, about one in six misses. A test has no row for a policy whose inputs it does not fit.</p>"
)


def write_sweep_report(app: SweepApp[Any], folder: Path, runs: Sequence[Run], results: Results) -> None:
    arms, tests = arms_of(runs, results), [None, *runs[0].tests]
    ended = [(run, result) for run in runs if (result := results.of(run))]
    rows = (row for _, result in ended for row in (result.metrics, *result.test_metrics.values()))
    columns = app.columns({key: value for row in rows for key, value in row.items() if value is not None})
    failed = [(run.name, result.error) for run, result in ended if result.error]
    sections = [Section("Failed runs", table(("run", "error"), failed))] if failed else []
    if arms:
        plot = _plot(arms, tests, columns)
        if may_replace(folder / PLOT, PLOT):
            write_atomically(folder / PLOT, plot)
        title = "Held-out scores" if all(map(_is_held_out, columns.scores)) else "Scores"
        sections.append(Section(title, plot + _METHOD))
    for test in tests:
        if scored := [arm for arm in arms if _seed_count(arm, test, columns)]:
            title = _TRAINED.capitalize() if test is None else f"Test: {test}"
            sections.append(Section(title, _means(scored, test, columns) + _differences(scored, test, columns)))
    progress = f"{sum(map(results.is_done, runs))} of {len(runs)} done" + (f", {len(failed)} failed" if failed else "")
    saved = SavedRun.read(folder)
    write_report(
        folder / REPORT,
        title=folder.resolve().name,
        summary={"Runs": progress, **saved.plan},
        sections=sections,
        config=saved.settings,
    )


def _is_held_out(metric: str) -> bool:
    return metric.startswith("eval/")


def _seed_count(arm: Arm, test: str | None, columns: ReportColumns) -> int:
    return max((len(arm.values(test, metric)) for metric in columns.scores), default=0)


def _plot(arms: list[Arm], tests: list[str | None], columns: ReportColumns) -> Markup:
    curves, finals = {}, {}
    for metric, label in columns.scores.items():
        if series := {arm.label: curve for arm in arms if (curve := arm.curve(metric, columns.first_step))}:
            curves[f"{'Held-out' if _is_held_out(metric) else 'Mean'} {label} while training"] = series
        if final := {arm.label: means for arm in arms if (means := _by_test(arm, tests, metric))}:
            finals[f"Final {label}"] = final
    return comparison_plot(curves, finals, names=[arm.label for arm in arms])


def _by_test(arm: Arm, tests: list[str | None], metric: str) -> dict[str, Estimate]:
    return {test or _TRAINED: mean for test in tests if (mean := arm.mean(test, metric))}


def _means(arms: list[Arm], test: str | None, columns: ReportColumns) -> Markup:
    seeds = {"seeds": [_seed_count(arm, test, columns) for arm in arms]}
    shown = {**columns.scores, **columns.others}
    return _table(arms, seeds | {label: [arm.mean(test, metric) for arm in arms] for metric, label in shown.items()})


def _differences(arms: list[Arm], test: str | None, columns: ReportColumns) -> Markup:
    cells = {}
    for metric, label in columns.scores.items():
        cells[f"{label}, less that of {arms[0].label}"] = [arm.gain_over(arms[0], test, metric) for arm in arms]
        for ablation, title in columns.ablations.items():
            cells[f"change in {label}, {title}"] = [arm.change_by(ablation, test, metric) for arm in arms]
    return Markup("<br>") + _table(arms, cells)


def _table(arms: list[Arm], columns: Mapping[str, Sequence[Any]]) -> Markup:
    filled = {title: map(_text, cells) for title, cells in columns.items() if any(cells)}
    rows = zip((arm.label for arm in arms), *filled.values(), strict=True)
    return table(["arm", *filled], rows) if filled else Markup()


def _text(cell: Estimate | int | None) -> str | int | None:
    if not isinstance(cell, Estimate):
        return cell
    decimals = min(max(3 - math.floor(math.log10(max(map(abs, cell)) or 1)), 0), 3)
    mean, low, high = (f"{value:z,.{decimals}f}" for value in cell)
    return mean if low == high else f"{mean} [{low},\N{NO-BREAK SPACE}{high}]"
