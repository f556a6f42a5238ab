"""The process of one run and its tests. It reads a `Job` from stdin, and writes the `Outcome` to stdout."""

import os
import pkgutil
import signal
import sys
import threading
from typing import Any

from filelock import FileLock

from runkit.entry import run_main
from runkit.layers import Layer
from runkit.secrets import masked, print_scrubbed_traceback, scrubbed
from runkit.sweep.app import SweepApp
from runkit.sweep.process import Job
from runkit.sweep.results import Outcome


def main() -> int:
    # Keep stdout for the outcome, and send whatever the user's code prints to the log.
    reply = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    job = Job.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    # The worker of a sweep that was just killed may still be saving this run.
    with reply, FileLock(job.log.with_name(f".{job.log.stem}.lock")):
        try:
            outcome = train_and_test(job)
        except Exception as error:
            print_scrubbed_traceback(type(error), error, error.__traceback__)
            outcome = Outcome(error=scrubbed(f"{type(error).__name__}: {error}"))
        reply.write(outcome.model_dump_json())
    return 0


def _stop_with_the_sweep() -> None:
    """The sweep holds the other end of stdin, so it closes however the sweep ends."""
    os.read(sys.stdin.fileno(), 1)
    # A scheduler may have sent SIGTERM already, and a second one would quit without saving.
    os.kill(os.getpid(), signal.SIGTERM if signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN else signal.SIGUSR1)


def train_and_test(job: Job) -> Outcome:
    app: SweepApp[Any] = pkgutil.resolve_name(job.app)()
    settings = Layer(job.settings, "the sweep", defaults=frozenset(job.settings) - set(job.chosen))
    trained = app.train(app.compose(settings, Layer({"load": job.folder, "save": job.folder}, "the sweep")))
    if trained.exit_code:
        sys.exit(trained.exit_code)
    last = trained.metrics[-1]
    curves = {
        name: {row["step"]: row[name] for row in trained.metrics if row.get(name) is not None}
        for name in app.curves(last)
    }
    # A test loads the run's config.yaml, which holds no secrets, so they are given again.
    secrets = {key: value for key, value in job.settings.items() if masked({key: value})[key] != value}
    test_metrics = {}
    for name, test in job.tests.items():
        changes = Layer(secrets | test | {"load": job.folder, "eval_only": True}, f"tests: {name}")
        row = app.evaluate(app.compose(None, changes))
        test_metrics[name] = {key: value for key, value in row.items() if key != "step"}
    return Outcome(
        metrics=last, curves={name: curve for name, curve in curves.items() if curve}, test_metrics=test_metrics
    )


if __name__ == "__main__":
    sys.exit(run_main(main))
