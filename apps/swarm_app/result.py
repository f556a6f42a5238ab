"""What `train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class RunResult:
    folder: Path | None = None
    """The run's or the sweep's folder, if there is one."""
    metrics: list[dict[str, Any]] = field(default_factory=list)
    """The rows of `metrics.jsonl`, the one row of an evaluation alone, or the rows of a sweep's `summary.csv`."""
    plan: dict[str, str] = field(default_factory=dict)
    """The task, learner and schedule in words."""
    exit_code: int = 0
    """128 plus the signal's number if one stopped it early, or 1 if a run of a sweep failed."""
