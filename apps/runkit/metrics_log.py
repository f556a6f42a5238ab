"""Writes `metrics.jsonl` and its copy for TensorBoard, and keeps the run's clock."""

import math
import time
from collections.abc import Mapping
from typing import Any

from runkit.atomic import write_atomically
from runkit.json_lines import to_lines
from runkit.manifest import Manifest
from runkit.ownership import METRICS, TENSORBOARD


class MetricsLog:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._file = manifest.folder / METRICS
        self._tensorboard: Any = None
        self._opened_at = time.monotonic()
        self._earlier_seconds = 0.0
        self._has_appended = False

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        seconds = self._earlier_seconds + time.monotonic() - self._opened_at
        self._has_appended = True
        row: dict[str, Any] = {"step": int(step), "seconds": round(seconds, 3)}
        for name, value in metrics.items():
            # float() unwraps the scalars of numpy and torch.
            row.setdefault(name, value if value is None or type(value) is int else float(value))
        self._manifest.claim(METRICS)
        with self._file.open("a", encoding="utf-8") as file:
            file.write(to_lines([row]))
        self._add_to_tensorboard([row])

    def resume(self, rows: list[dict[str, Any]]) -> None:
        """Continue the clock from these rows, and rewrite them: an incomplete last line would corrupt the next."""
        if not self._has_appended:  # A run that goes back to a checkpoint has one clock, which keeps running.
            self._earlier_seconds = rows[-1].get("seconds", 0) if rows else 0.0
        if rows:
            self._manifest.claim(METRICS)
            write_atomically(self._file, to_lines(rows))
        else:
            self._manifest.remove([METRICS])

    def replace(self, rows: list[dict[str, Any]]) -> None:
        """As `resume`, and rebuild TensorBoard's files too."""
        self.resume(rows)
        self.close()
        self._manifest.remove(self._manifest.within(TENSORBOARD))
        if rows:
            self._add_to_tensorboard(rows)

    def close(self) -> None:
        writer, self._tensorboard = self._tensorboard, None
        if writer is not None:
            writer.close()

    def _add_to_tensorboard(self, rows: list[dict[str, Any]]) -> None:
        # SummaryWriter is not used, because its background thread would hide a full disk and lose points to a kill.
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event

        began = time.time() - rows[-1].get("seconds", 0)
        if self._tensorboard is None:
            self._manifest.claim(file_name := f"{TENSORBOARD}/events.out.tfevents.{time.time_ns()}.runkit")
            # An absolute path, as tensorboardX takes a relative one that begins "s3:" for a bucket.
            file = self._manifest.folder.absolute() / file_name
            file.parent.mkdir(exist_ok=True)
            self._tensorboard = RecordWriter(str(file))
            header = Event(wall_time=began + rows[0].get("seconds", 0), file_version="brain.Event:2")
            self._tensorboard.write(header.SerializeToString())
        for row in rows:
            event = Event(wall_time=began + row.get("seconds", 0), step=row["step"])
            for name, value in row.items():
                if name not in ("step", "seconds") and isinstance(value, int | float) and math.isfinite(value):
                    event.summary.value.add(tag=name, simple_value=value)
            self._tensorboard.write(event.SerializeToString())
        self._tensorboard.flush()
