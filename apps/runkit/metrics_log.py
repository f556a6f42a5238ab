"""`metrics.jsonl` and the run's clock."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runkit.atomic import write_atomically
from runkit.errors import UsageError
from runkit.json_lines import read_lines, to_lines
from runkit.manifest import Manifest
from runkit.tensorboard_log import TensorBoardLog

METRICS = "metrics.jsonl"


def read_metrics(path: str | Path) -> list[dict[str, Any]]:
    """The rows logged so far in the run folder at `path`. Needs no lock."""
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


class MetricsLog:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._folder = manifest, manifest.folder
        self._file = manifest.folder / METRICS
        self._tensorboard = TensorBoardLog(manifest)
        self._opened_at = time.monotonic()
        self._earlier_seconds = 0.0

    def resume(self) -> None:
        """Continue the clock, and drop an incomplete last line, which would corrupt the next one too."""
        self._keep(read_metrics(self._folder))

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        seconds = self._earlier_seconds + time.monotonic() - self._opened_at
        row: dict[str, Any] = {"step": int(step), "seconds": round(seconds, 3)}
        for name, value in metrics.items():
            # float() unwraps the scalars of numpy and torch.
            row.setdefault(name, value if value is None or type(value) is int else float(value))
        self._manifest.claim(METRICS)
        with self._file.open("a", encoding="utf-8") as file:
            file.write(to_lines([row]))
        self._tensorboard.add(row, time.time())
        self._tensorboard.flush()

    def rewind(self, step: int | None) -> None:
        self.replace([] if step is None else [row for row in read_metrics(self._folder) if row["step"] <= step])

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        self.replace([{**row, **metrics} if row["step"] == step else row for row in read_metrics(self._folder)])

    def close(self) -> None:
        self._tensorboard.close()

    def replace(self, rows: list[dict[str, Any]]) -> None:
        self._keep(rows)
        self._tensorboard.clear()
        began = time.time() - self._earlier_seconds
        for row in rows:
            self._tensorboard.add(row, began + row.get("seconds", 0))
        self._tensorboard.flush()

    def _keep(self, rows: list[dict[str, Any]]) -> None:
        self._earlier_seconds = rows[-1].get("seconds", 0) if rows else 0.0
        if rows:
            self._manifest.claim(METRICS)
            write_atomically(self._file, to_lines(rows))
        else:
            self._manifest.remove([METRICS])
