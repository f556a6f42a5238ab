"""What an app's `train` returns."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runkit.secrets import scrubbed


@dataclass(frozen=True, kw_only=True)
class RunResult:
    folder: Path | None = None
    """The run's or the sweep's folder, if there is one."""
    metrics: list[dict[str, Any]] = field(default_factory=list)
    """The rows of `metrics.jsonl`, the one row of an evaluation alone, or the rows of a sweep's `summary.csv`."""
    plan: dict[str, str] = field(default_factory=dict)
    """The description of the run that --dry-run prints."""
    exit_code: int = 0
    """128 plus the signal's number if one stopped it early, or 1 if a run of a sweep failed."""


def printed(result: RunResult, *, dry_run: bool, eval_only: bool) -> str:
    """What a command writes to stdout. Training writes nothing there."""
    if dry_run:
        return "".join(f"{title}: {text}\n" for title, text in scrubbed(result.plan).items())
    return "".join(json.dumps(row) + "\n" for row in result.metrics) if eval_only else ""
