"""Each run's outcome: `results.jsonl`, which alone decides which runs are finished, and `summary.csv`."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from runkit.atomic import write_atomically
from runkit.errors import UsageError
from runkit.json_lines import read_lines, to_lines
from runkit.secrets import masked
from runkit.sweep.config import Settings

FORMAT_VERSION = 2
RESULTS = "results.jsonl"
SUMMARY = "summary.csv"
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+(e[+-]?\d+)?")
_STORED_AS = {"metrics": "figures", "test_metrics": "test_figures"}

Metrics = dict[str, int | float | None]


@dataclass(frozen=True)
class Run:
    name: str
    arm: dict[str, str]
    """Its value on each axis of the grid."""
    label: str
    """The arm in words. Runs that differ only in their seed share it."""
    config: Any
    """An instance of the app's own config class."""
    settings: Settings
    """The part of `config` that decides its results, with secrets masked."""
    tests: dict[str, Settings]


class Outcome(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: _STORED_AS.get(name, name), validate_by_name=True, serialize_by_alias=True
    )

    error: str | None = None
    metrics: Metrics = {}
    """The last row of the run's metrics."""
    curves: dict[str, dict[int, float]] = {}
    """Scores by step."""
    test_metrics: dict[str, Metrics] = {}
    """Empty for a test that does not apply to the policy."""


class Result(Outcome):
    format_version: int = FORMAT_VERSION
    run: str
    settings: Settings
    tests: dict[str, Settings]


class Results:
    def __init__(self, folder: Path) -> None:
        self._file = folder / RESULTS
        rows = read_lines(self._file) if self._file.is_file() else []
        self._by_run = {result.run: result for result in map(self._parsed, rows)}

    def of(self, run: Run) -> Result | None:
        """None until the run has ended, and again once its tests have changed."""
        result = self._by_run.get(run.name)
        return result if result and result.tests == masked(run.tests) else None

    def is_done(self, run: Run) -> bool:
        return (result := self.of(run)) is not None and not result.error

    def of_training(self, run: Run) -> Result | None:
        """The result of a run that has finished training, whatever its tests were."""
        result = self._by_run.get(run.name)
        return result if result and not result.error else None

    def add(self, run: Run, outcome: Outcome) -> None:
        self._by_run[run.name] = Result(run=run.name, settings=run.settings, tests=masked(run.tests), **dict(outcome))
        write_atomically(self._file, to_lines(result.model_dump() for result in self._by_run.values()))

    def _parsed(self, row: dict[str, Any]) -> Result:
        if isinstance(version := row.get("format_version"), int) and version > FORMAT_VERSION:
            raise UsageError(f"{self._file} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade")
        try:
            return Result.model_validate(masked(row))
        except ValidationError:
            raise UsageError(f"{self._file}: the line of {row.get('run', 'a run')} is damaged; delete it") from None


def summary_rows(runs: Sequence[Run], results: Results) -> list[dict[str, Any]]:
    rows = []
    for run in runs:
        result = results.of(run)
        status = "waiting" if result is None else "failed" if result.error else "done"
        row: dict[str, Any] = {"run": run.name, **{f"grid/{axis}": value for axis, value in run.arm.items()}}
        row |= {"seed": run.config.seed, "status": status, "error": result and result.error}
        if result:
            tested = result.test_metrics.items()
            row |= result.metrics | {f"{test}:{key}": value for test, each in tested for key, value in each.items()}
        rows.append(row)
    return rows


def write_summary(folder: Path, rows: Sequence[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text).writerows(map(_escape_formula, line) for line in lines)
    write_atomically(folder / SUMMARY, text.getvalue())


def _escape_formula(cell: object) -> object:
    """Quote text that begins like a formula, because a spreadsheet would evaluate it."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
