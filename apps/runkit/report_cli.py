"""`report RUN...`: redraws each run's report, and writes a page that compares several runs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from markupsafe import Markup
from pydantic_core import to_jsonable_python

from runkit.chart import downsampled
from runkit.comparison_plot import Estimate, comparison_plot
from runkit.destination import home_expanded
from runkit.errors import UsageError
from runkit.flags import Parser
from runkit.ownership import REPORT
from runkit.report import Section, check_replaceable, series_of, table, write_report
from runkit.saved_run import SavedRun
from runkit.schema import spell

logger = logging.getLogger(__name__)

_DESCRIPTION = "Draw each run's report.html again from its folder, also while it runs. Several are compared as well."


def report_command(
    argv: Sequence[str],
    *,
    prog: str,
    own_setting: str,
    redraw: Callable[[SavedRun], Sequence[str]],
    headline: Callable[[SavedRun], Sequence[str]],
) -> None:
    """`own_setting` is one that all runs of this app have. `redraw` returns the run's warnings."""
    parser = Parser(prog=f"{prog} report", description=_DESCRIPTION)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=home_expanded, help="A run folder.")
    parser.add_argument("--output", metavar="FILE", type=home_expanded, help="(default: comparison.html)")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.output and arguments.output.suffix != ".html":  # So that a typo cannot replace a run's data.
        raise UsageError(f"--output: {arguments.output} should end in .html")
    runs = {name: SavedRun.read(path) for name, path in _named(arguments.runs).items()}
    for run in runs.values():
        if own_setting not in run.settings:
            raise UsageError(f"{run.path} is not a run of {prog}")
    if arguments.output and len(runs) == 1:
        raise UsageError(f"--output is for a comparison of several runs; one run's report is its {REPORT}")
    output = arguments.output or Path("comparison.html")
    for page in [run.path / REPORT for run in runs.values()] + ([output] if len(runs) > 1 else []):
        check_replaceable(page)
    warnings = []
    for name, run in runs.items():
        warnings += [f"{name}: {warning}" for warning in redraw(run)]
        logger.info("Report: %s", run.path / REPORT)
    if len(runs) > 1:
        _write_comparison(output, runs, [name for run in runs.values() for name in headline(run)], warnings)
        logger.info("Comparison: %s", output)


def _named(paths: Sequence[Path]) -> dict[str, Path]:
    """Label the runs by their folders' names, or by their whole paths if two names are the same."""
    distinct = {path.resolve(): path for path in paths}
    by_name = {resolved.name: path for resolved, path in distinct.items()}
    return by_name if len(by_name) == len(distinct) else {str(path): path for path in distinct.values()}


def _write_comparison(path: Path, runs: Mapping[str, SavedRun], headline: list[str], warnings: list[str]) -> None:
    series = {name: series_of(run.metrics) for name, run in runs.items()}
    logged = sorted({metric for each in series.values() for metric in each})
    first = [metric for metric in dict.fromkeys(headline) if metric in logged]
    curves = {
        metric: {
            name: {step: Estimate(*values) for step, *values in downsampled(each[metric])}
            for name, each in series.items()
            if metric in each
        }
        for metric in logged
    }
    sections = [Section("Latest metrics", _latest(runs, first)), Section("Settings that differ", _differences(runs))]
    for title, metrics in (("Scores", first), ("Other metrics", [name for name in logged if name not in first])):
        if panels := {metric: curves[metric] for metric in metrics}:
            sections.append(Section(title, comparison_plot(panels, {}, names=list(runs))))
    write_report(path, title=f"{len(runs)} runs compared", summary={}, warnings=warnings, sections=sections)


def _latest(runs: Mapping[str, SavedRun], metrics: list[str]) -> Markup:
    columns = ["step", "seconds", *metrics]
    rows = ([name, *(next(reversed(run.column(column)), None) for column in columns)] for name, run in runs.items())
    return table(["run", *columns], rows)


def _differences(runs: Mapping[str, SavedRun]) -> Markup:
    keys = dict.fromkeys(key for run in runs.values() for key in run.settings)
    rows = [[key, *(spell(to_jsonable_python(run.settings.get(key))) for run in runs.values())] for key in keys]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return table(["setting", *runs], differing) if differing else Markup("<p>None.</p>")
