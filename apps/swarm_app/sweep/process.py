"""Each run gets a process of its own, so that no crash reaches the others."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from swarm_app.sweep.results import Outcome
from swarm_app.sweep.runs import Settings

POLL_SECONDS = 0.2


class Job(BaseModel):
    settings: Settings
    chosen: list[str]
    """Those of the settings that are not defaults."""
    tests: dict[str, Settings]
    folder: Path
    log: Path
    working_directory: Path
    """The sweep's, from which the settings' paths lead."""


def run_in_process(job: Job, should_stop: Callable[[], bool] = lambda: False) -> Outcome | None:
    """None if it was told to stop first. It then saves before it ends, as it does if this process dies."""
    job.log.parent.mkdir(parents=True, exist_ok=True)
    theirs, ours = os.pipe()
    with (
        job.log.open("ab") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "swarm_app.sweep.worker"],
            stdin=theirs,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=job.working_directory,
            env=os.environ | {"OMP_NUM_THREADS": str(job.settings["threads"])},
            start_new_session=True,  # A terminal's Ctrl-C would reach it beside ours, and the second quits unsaved.
        ) as process,
        os.fdopen(ours, "wb") as lifeline,
    ):
        os.close(theirs)
        lifeline.write(job.model_dump_json().encode() + b"\n")
        lifeline.flush()
        reply = None
        try:
            while reply is None:
                if should_stop():
                    lifeline.close()
                with suppress(subprocess.TimeoutExpired):
                    reply, _ = process.communicate(timeout=POLL_SECONDS)
        except KeyboardInterrupt:  # How Ray cancels a task. Popen would wait only a moment for the save.
            lifeline.close()
            process.communicate()
            raise
    try:
        return Outcome.model_validate_json(reply)
    except ValidationError:
        code = process.returncode
        ending = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        return None if should_stop() else Outcome(error=f"Its process ended with {ending}.")
