"""What each service is doing now, and a Chrome trace of what it has done."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

_CLOSING = b"\n]\n"
_MICROSECONDS = 1e6


class Activity:
    """The trace is whole JSON after every flush, and a resumed run adds to it."""

    def __init__(self, trace: Path) -> None:
        self.reports: dict[str, dict[str, Any]] = {}
        """Each service's last heartbeat."""
        self.progress = 0
        """Grows whenever a call returns or a report changes."""
        self._trace = trace
        self._open: dict[str, dict[int, tuple[str, float]]] = {}
        self._events: list[dict[str, Any]] = []
        self._tracks: dict[str, int] = {}

    @contextmanager
    def watch(self, service: str, method: str, args: tuple[Any, ...]) -> Iterator[None]:
        if method == "heartbeat":
            yield
            return
        calls = self._open.setdefault(service, {})
        lane = next(lane for lane in count() if lane not in calls)
        calls[lane] = " ".join([method, *(str(arg) for arg in args if isinstance(arg, int))]), time.time()
        try:
            yield
            self.progress += 1
        finally:
            self._span(service, lane, *calls.pop(lane), time.time())

    def report(self, service: str, report: dict[str, Any]) -> None:
        """Requests reach an engine from the router, so it reports its own spans."""
        for start, end in report.pop("spans", ()):
            self._span(service, 1, "generate", start, end)
        self.progress += report != self.reports.get(service)
        self.reports[service] = report

    def doing(self, service: str) -> list[str]:
        return [f"{call} ({time.time() - began:.0f} s)" for call, began in self._open.get(service, {}).values()]

    def flush(self) -> None:
        if not self._events:
            return
        lines, self._events = ",\n".join(map(json.dumps, self._events)).encode(), []
        self._trace.touch()
        with self._trace.open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - len(_CLOSING), 0))
            file.write((b",\n" if size else b"[\n") + lines + _CLOSING)

    def _span(self, service: str, lane: int, name: str, start: float, end: float) -> None:
        if service not in self._tracks:
            track = self._tracks[service] = os.getpid() * 100 + len(self._tracks)
            self._events.append({"ph": "M", "name": "process_name", "pid": track, "args": {"name": service}})
        times = {"ts": round(start * _MICROSECONDS), "dur": round((end - start) * _MICROSECONDS)}
        self._events.append(
            {"ph": "X", "name": name, "cat": service, "pid": self._tracks[service], "tid": lane, **times}
        )
