"""`summary.csv`: one row for each run."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runkit.atomic import write_atomically
from runkit.sweep.results import Results, Run

SUMMARY = "summary.csv"
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+(e[+-]?\d+)?")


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
