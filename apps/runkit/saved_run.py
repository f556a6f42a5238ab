"""A run folder's settings, plan and metrics, read without its lock."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from runkit.config_file import read_config
from runkit.errors import UsageError
from runkit.metrics_log import read_metrics
from runkit.ownership import CONFIG, PLAN, check_is_run
from runkit.secrets import redacted, scrubbed

_PLAN_FILE = TypeAdapter(dict[str, str])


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


def _plan(file: Path) -> dict[str, str]:
    try:
        return _PLAN_FILE.validate_python(json.loads(file.read_bytes())["plan"])
    except FileNotFoundError:
        return {}
    except (ValueError, ValidationError, KeyError, TypeError):
        raise UsageError(f"{file} is damaged; delete it, as only the report reads it") from None
