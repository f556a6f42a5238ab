"""A sweep's `report.html` and `plot.svg`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from runkit import Estimate, SavedRun, Section, comparison_plot, table, write_atomically, write_report
from runkit.ownership import may_replace
from swarm_app.sweep.arms import Arm, arms_of
from swarm_app.sweep.results import Results
from swarm_app.sweep.runs import Run

PLOT = "plot.svg"
_TRAINED = "as trained"
_SCORES = {"eval/success_rate": "success", "eval/return": "return"}
_SHOWN = _SCORES | {
    "eval/success_rate_blocked": "success where blocked",
    "eval/success_rate_zeroed": "success, prediction zeroed",
    "eval/success_rate_truth": "success, true value",
    "gsp/r2": "R²",
    "eval/bytes_heard": "bytes a robot a tick",
}
_ABLATIONS = {"zeroed": "prediction zeroed", "truth": "true value"}
_METHOD = Markup(
    "<p>Each figure is a mean over seeds, with a 95% percentile bootstrap interval. With few seeds such intervals are "
    "too narrow: at five, about one in six misses. A test has no row for a policy whose inputs it does not fit.</p>"
)


def write_sweep_report(folder: Path, runs: Sequence[Run], results: Results) -> None:
    arms, scenarios = arms_of(runs, results), [None, *runs[0].tests]
    failed = [(run.name, result.error) for run in runs if (result := results.of(run)) and result.error]
    sections = [Section("Failed runs", table(("run", "error"), failed))] if failed else []
    if arms:
        plot = _plot(arms, scenarios)
        if may_replace(folder / PLOT, PLOT):
            write_atomically(folder / PLOT, plot)
        sections.append(Section("Held-out scores", plot + _METHOD))
    for test in scenarios:
        if scored := [arm for arm in arms if arm.values(test, "eval/return")]:
            title = _TRAINED.capitalize() if test is None else f"Test: {test}"
            sections.append(Section(title, _means(scored, test) + _differences(scored, test)))
    progress = f"{sum(map(results.is_done, runs))} of {len(runs)} done" + (f", {len(failed)} failed" if failed else "")
    saved = SavedRun.read(folder)
    write_report(
        folder / "report.html",
        title=folder.resolve().name,
        summary={"Runs": progress, **saved.plan},
        sections=sections,
        config=saved.settings,
    )


def _plot(arms: list[Arm], scenarios: list[str | None]) -> Markup:
    curves, by_scenario = {}, {}
    for metric, words in _SCORES.items():
        if series := {arm.label: curve for arm in arms if (curve := arm.curve(metric))}:
            curves[f"Held-out {words} while training"] = series
        if final := {arm.label: means for arm in arms if (means := _by_scenario(arm, scenarios, metric))}:
            by_scenario[f"Final {words}"] = final
    return comparison_plot(curves, by_scenario, names=[arm.label for arm in arms])


def _by_scenario(arm: Arm, scenarios: list[str | None], metric: str) -> dict[str, Estimate]:
    return {test or _TRAINED: mean for test in scenarios if (mean := arm.mean(test, metric))}


def _means(arms: list[Arm], test: str | None) -> Markup:
    seeds = {"seeds": [len(arm.values(test, "eval/return")) for arm in arms]}
    return _table(arms, seeds | {words: [arm.mean(test, metric) for arm in arms] for metric, words in _SHOWN.items()})


def _differences(arms: list[Arm], test: str | None) -> Markup:
    columns = {}
    for metric, words in _SCORES.items():
        columns[f"{words}, less that of {arms[0].label}"] = [arm.gain_over(arms[0], test, metric) for arm in arms]
        for ablation, title in _ABLATIONS.items():
            columns[f"change in {words}, {title}"] = [arm.change_by(ablation, test, metric) for arm in arms]
    return Markup("<br>") + _table(arms, columns)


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
