"""Each run gets a process of its own, so that one's crash does not reach the others."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from runkit.sweep.config import Settings
from runkit.sweep.results import Outcome

POLL_SECONDS = 0.2


class Job(BaseModel):
    """Everything that a run's process needs. It travels by pipe, because the settings may hold secrets."""

    app: str
    """The `SweepApp` subclass, as `module:name`."""
    settings: Settings
    chosen: list[str]
    """The settings that are not defaults."""
    tests: dict[str, Settings]
    folder: Path
    log: Path
    working_directory: Path
    """The sweep's, to which the settings' paths are relative."""


Launch = Callable[[Job, Callable[[], bool]], Outcome | None]
"""Runs a job until it ends or the second argument returns true. Returns None if it was stopped."""


def cpu_count() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_process(job: Job, should_stop: Callable[[], bool], environment: Mapping[str, str]) -> Outcome | None:
    """The worker saves and exits when its stdin closes: on a request to stop, or if this process dies."""
    job.log.parent.mkdir(parents=True, exist_ok=True)
    read_end, write_end = os.pipe()
    with (
        job.log.open("ab") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "runkit.sweep.worker"],
            stdin=read_end,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=job.working_directory,
            env={**os.environ, **environment},
            # Otherwise it would get a terminal's Ctrl-C as well as our stop, and a second signal quits without saving.
            start_new_session=True,
        ) as process,
        os.fdopen(write_end, "wb") as stdin,
    ):
        os.close(read_end)
        stdin.write(job.model_dump_json().encode() + b"\n")
        stdin.flush()
        reply = None
        try:
            while reply is None:
                if should_stop():
                    stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    reply, _ = process.communicate(timeout=POLL_SECONDS)
        except KeyboardInterrupt:  # Ray cancels a task this way. Popen would not wait long enough for the save.
            stdin.close()
            process.communicate()
            raise
    try:
        return Outcome.model_validate_json(reply)
    except ValidationError:
        code = process.returncode
        ending = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        return None if should_stop() else Outcome(error=f"Its process ended with {ending}.")
