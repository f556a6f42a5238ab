"""How far the run has come, on stderr."""

import signal
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from runkit.chart import format_number
from runkit.entry import pipe_closed
from runkit.stop_signal import StopSignal

if TYPE_CHECKING:
    import rich.progress


class Progress:
    """A bar on a terminal, and one plain line for each update anywhere else."""

    def __init__(self, total: int, *, start: int = 0, unit: str = "step") -> None:
        self._total = total
        self._start = start
        self._unit = unit
        self._began = time.monotonic()
        self._bar = _terminal_bar()

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.add_task(self._count(self._start), total=self._total, completed=self._start, details="")
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()

    def update(self, done: int, shown: Mapping[str, float]) -> None:
        """`done` counts from the beginning of the run, so it includes `start`."""
        values = [f"{name} {'-' if value is None else format_number(value)}" for name, value in shown.items()]
        details = "  ".join([f"ETA {self._eta(done)}", *values])
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, description=self._count(done), details=details)
        else:
            sys.stderr.write(f"{self._count(done)}  {details}\n")
            sys.stderr.flush()
        # A closed pipe (as with `| head`) stops the run, but only once there is progress to save.
        if pipe_closed.is_set() and self._start < done < self._total:
            StopSignal.request(signal.SIGPIPE)

    def _count(self, done: int) -> str:
        return f"{self._unit} {done}/{self._total}"

    def _eta(self, done: int) -> str:
        # rich's own estimate looks back 30 seconds, which may not hold a single step.
        if done <= self._start:
            return "unknown"
        seconds_each = (time.monotonic() - self._began) / (done - self._start)
        return str(timedelta(seconds=round(seconds_each * max(self._total - done, 0))))


def _terminal_bar() -> "rich.progress.Progress | None":
    if not sys.stderr.isatty():
        return None
    import rich.console
    import rich.progress
    import rich.table

    console = rich.console.Console(stderr=True)
    if not console.is_interactive:
        return None
    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TimeElapsedColumn(table_column=rich.table.Column(no_wrap=True)),
        rich.progress.TextColumn("{task.fields[details]}", markup=False, table_column=rich.table.Column()),
        console=console,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # Output that is piped elsewhere must still get there.
    )
