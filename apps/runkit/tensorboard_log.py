"""TensorBoard scalars: a view of `metrics.jsonl` that can always be rebuilt from it."""

import math
import time
from collections.abc import Mapping
from typing import Any

from runkit.manifest import Manifest

TENSORBOARD = "tensorboard"


class TensorBoardLog:
    """Writes records directly. SummaryWriter's background thread would hide a full disk and lose points to a kill."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._writer: Any = None

    def add(self, row: Mapping[str, Any], wall_time: float) -> None:
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event

        if self._writer is None:
            self._manifest.claim(name := f"{TENSORBOARD}/events.out.tfevents.{time.time_ns()}.runkit")
            # An absolute path, as tensorboardX takes a relative one that begins "s3:" for a bucket.
            file = self._manifest.folder.absolute() / name
            file.parent.mkdir(exist_ok=True)
            self._writer = RecordWriter(str(file))
            self._writer.write(Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString())
        event = Event(wall_time=wall_time, step=row["step"])
        for name, value in row.items():
            if name not in ("step", "seconds") and isinstance(value, int | float) and math.isfinite(value):
                event.summary.value.add(tag=name, simple_value=value)
        self._writer.write(event.SerializeToString())

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def clear(self) -> None:
        self.close()
        self._manifest.remove(self._manifest.within(TENSORBOARD))

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
