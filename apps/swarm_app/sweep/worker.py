"""One run of a sweep and its tests, as a process: a `Job` comes on stdin, and its `Outcome` leaves on stdout."""

import os
import signal
import sys
import threading
from pathlib import Path

from filelock import FileLock

from runkit import Layer, RunResult, run_main
from runkit.secrets import masked, print_scrubbed_traceback, scrubbed
from swarm_app.layering import compose
from swarm_app.saved_run import OtherSizes
from swarm_app.single_run import run_one
from swarm_app.sweep.process import Job
from swarm_app.sweep.results import Figures, Outcome
from swarm_app.sweep.runs import Settings

_CURVES = ("eval/success_rate", "eval/return", "gsp/r2")


def main() -> int:
    # Whatever the user's code prints goes to the log.
    reply = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    job = Job.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    # The worker of a sweep that was just killed may still be saving this run.
    with reply, FileLock(job.log.with_name(f".{job.log.stem}.lock")):
        try:
            outcome = _train_and_test(job)
        except Exception as error:
            print_scrubbed_traceback(type(error), error, error.__traceback__)
            outcome = Outcome(error=scrubbed(f"{type(error).__name__}: {error}"))
        reply.write(outcome.model_dump_json())
    return 0


def _stop_with_the_sweep() -> None:
    """The sweep holds the other end of stdin, which closes however it ends."""
    os.read(sys.stdin.fileno(), 1)
    # A scheduler may have sent SIGTERM already, and a second one would quit without saving.
    os.kill(os.getpid(), signal.SIGTERM if signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN else signal.SIGUSR1)


def _train_and_test(job: Job) -> Outcome:
    place = Layer({"load": job.folder, "save": job.folder}, "the sweep")
    settings = Layer(job.settings, "the sweep", defaults=frozenset(job.settings) - set(job.chosen))
    trained: RunResult = run_one(compose(settings, place, strict=False), owns_process=True)
    if trained.exit_code:
        sys.exit(trained.exit_code)
    curves = {
        name: {row["step"]: row[name] for row in trained.metrics if row.get(name) is not None} for name in _CURVES
    }
    # The run's config.yaml does not hold them.
    secret = {key: value for key, value in job.settings.items() if masked({key: value})[key] != value}
    return Outcome(
        figures=trained.metrics[-1],
        curves={name: curve for name, curve in curves.items() if curve},
        test_figures={name: _tested(job.folder, name, secret | test) for name, test in job.tests.items()},
    )


def _tested(folder: Path, name: str, settings: Settings) -> Figures:
    try:
        (row,) = run_one(
            compose(None, Layer(settings | {"load": folder, "eval_only": True}, f"tests: {name}"), strict=False)
        ).metrics
    except OtherSizes:
        return {}
    return {key: value for key, value in row.items() if key != "step"}


if __name__ == "__main__":
    sys.exit(run_main(main))
