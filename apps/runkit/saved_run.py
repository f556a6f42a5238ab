"""Reads a run folder: its settings, plan, metrics and samples. None of it needs the lock."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from runkit.config_file import read_config
from runkit.errors import UsageError
from runkit.json_lines import read_lines
from runkit.ownership import CONFIG, METRICS, PLAN, PREVIEW_NAME, PREVIEWS, SAMPLES, check_is_run, sample_name
from runkit.secrets import redacted, scrubbed


@dataclass(frozen=True)
class SavedRun:
    path: Path
    settings: dict[str, Any]
    plan: dict[str, str]
    metrics: list[dict[str, Any]]

    @classmethod
    def read(cls, path: Path) -> Self:
        check_is_run(path)
        # A folder of format 1 may hold secrets.
        return cls(path, redacted(read_config(path / CONFIG).values), scrubbed(_plan(path / PLAN)), read_metrics(path))

    def column(self, name: str) -> list[float]:
        """A metric's values, in the order of their steps."""
        return [row[name] for row in self.metrics if isinstance(row.get(name), int | float)]


def read_metrics(path: str | Path) -> list[dict[str, Any]]:
    """The rows logged so far in the run folder at `path`."""
    if not Path(path).is_dir():
        raise UsageError(f"{path} is not a run folder")
    try:
        rows = read_lines(file := Path(path) / METRICS)
    except FileNotFoundError:
        return []
    for number, row in enumerate(rows, start=1):
        if not (isinstance(row.get("step"), int) and isinstance(row.get("seconds", 0), int | float)):
            raise UsageError(f"{file}, row {number}: its step or seconds is damaged; repair or delete the line")
    return rows


def read_preview(path: str | Path, name: str) -> bytes | None:
    """What `RunFolder.write_preview` stored in the run folder at `path`, if it is still there."""
    file = Path(path) / PREVIEWS / name
    return file.read_bytes() if PREVIEW_NAME.fullmatch(name) and file.is_file() else None


def read_samples(path: str | Path, step: int, directory: str = SAMPLES) -> list[dict[str, Any]]:
    """A step's samples from the run folder at `path`."""
    try:
        return read_lines(Path(path) / sample_name(step, directory))
    except FileNotFoundError:
        raise UsageError(f"{path} has no {directory} for step {step}") from None


def _plan(file: Path) -> dict[str, str]:
    try:
        return TypeAdapter(dict[str, str]).validate_python(json.loads(file.read_bytes())["plan"])
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{file} is damaged; delete it, as only the report reads it") from None
