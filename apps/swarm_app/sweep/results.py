"""`results.jsonl`: what came of each run. It alone decides which runs of a sweep are finished."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from runkit import UsageError, read_lines, to_lines, write_atomically
from runkit.secrets import masked
from swarm_app.code_paths import absolute_paths
from swarm_app.config import SwarmConfig
from swarm_app.schedules import SCHEDULE_KEYS
from swarm_app.sweep.runs import Run, Settings

FORMAT_VERSION = 2
RESULTS = "results.jsonl"
# Format 1 left out the settings that were at their defaults. These defaults have changed since.
_DEFAULTS_OF_FORMAT_1 = {"prox_filter_angle_deg": 60.0}

Figures = dict[str, int | float | None]


class Outcome(BaseModel):
    error: str | None = None
    figures: Figures = {}
    """The last row of its metrics."""
    curves: dict[str, dict[int, float]] = {}
    """Held-out scores by step."""
    test_figures: dict[str, Figures] = {}
    """A test that the policy's inputs do not fit has none."""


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

    def check_unchanged(self, run: Run) -> None:
        if (result := self._by_run.get(run.name)) is None or result.error:
            return
        defaults = SwarmConfig.model_construct().model_dump(mode="json")
        if result.format_version == 1:
            defaults |= _DEFAULTS_OF_FORMAT_1
        then = defaults | absolute_paths(result.settings)
        # The schedules come last, so that the message names the length which changed them.
        for key, now in sorted(run.settings.items(), key=lambda item: item[0] in SCHEDULE_KEYS):
            if then[key] != now:
                raise UsageError(
                    f"{key}: {run.name} was trained with {then[key]}, and a finished run cannot "
                    "change. Add seeds, values of the grid or tests, or start another sweep with --save."
                )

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
