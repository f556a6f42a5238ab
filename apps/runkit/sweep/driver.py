"""Runs a sweep into its folder."""

import logging
import shlex
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any

from runkit.checkpoints import Checkpoints
from runkit.destination import Destination
from runkit.disk import check_disk
from runkit.errors import UsageError
from runkit.ownership import REPORT, is_run
from runkit.progress import Progress
from runkit.run_options import RunResult
from runkit.stop_signal import StopSignal
from runkit.sweep.app import Config, SweepApp
from runkit.sweep.config import Settings, SweepConfig
from runkit.sweep.grid import runs_of
from runkit.sweep.process import Job, Launch
from runkit.sweep.report import PLOT, write_sweep_report
from runkit.sweep.results import RESULTS, SUMMARY, Outcome, Results, Run, summary_rows, write_summary

logger = logging.getLogger(__name__)


def run_sweep(app: SweepApp[Config], config: Config, *, owns_process: bool = False) -> RunResult:
    """Check every arm, then train the runs that are not finished. With `owns_process`, a second Ctrl-C exits."""
    destination, runs = config.destination, runs_of(app, config)
    _check_folder(app, destination, runs)
    plan = _describe(config, runs) | {"Disk": _check_arms(app, config, runs)}
    if config.dry_run:
        return RunResult(plan=plan)
    for title, text in plan.items():
        logger.info("%s: %s", title, text)
    with (
        app.launcher(config) as (launch, at_a_time),
        destination.hold() as folder,
        StopSignal(owns_process=owns_process) as stop,
    ):
        path = folder.path
        destination.begin(folder)
        folder.claim(RESULTS, SUMMARY, PLOT)
        destination.store_config(folder, app.storable(config), app.derived)
        folder.write_plan(plan)
        results = Results(path)
        exports = {run.name: app.export_settings(path / "runs" / run.name, config) for run in runs}
        waiting = [run for run in runs if exports[run.name] or not results.is_done(run)]
        folder.claim(*(name for run in waiting for name in _files_of(run, destination)))
        logger.info("Sweep folder: %s. %d of %d runs to do, %d at a time.", path, len(waiting), len(runs), at_a_time)

        def publish() -> None:
            write_summary(path, summary_rows(runs, results))
            write_sweep_report(app, path, runs, results)

        publish()
        done, jobs = len(runs) - len(waiting), [(run, _job(app, path, run, exports[run.name])) for run in waiting]
        with (
            Progress(len(runs), start=done, unit="run") as progress,
            _outcomes(launch, at_a_time, jobs, lambda: stop.requested) as outcomes,
        ):
            for count, (run, outcome) in enumerate(outcomes, start=done + 1):
                results.add(run, outcome)
                publish()
                if outcome.error:
                    logger.warning("%s failed: %s See %s", run.name, outcome.error, _log_of(path, run))
                scores = {key: outcome.metrics.get(key) for key in app.columns(outcome.metrics).scores}
                progress.update(count, {key: value for key, value in scores.items() if value is not None})
    logger.info("Report: %s", path / REPORT)
    if left := sum(not results.is_done(run) for run in runs):
        flags = shlex.join(["--load", str(path), *app.export_flags(config)])
        logger.info("%d run(s) are not done. Continue with %s", left, flags)
    return RunResult(
        folder=path, metrics=summary_rows(runs, results), plan=plan, exit_code=stop.exit_code or int(left > 0)
    )


def _check_folder(app: SweepApp[Any], destination: Destination, runs: list[Run]) -> None:
    if destination.loads_a_run:
        if not destination.resumes_in_place:
            raise UsageError("save: a sweep resumes in its own folder. To move one, copy the folder.")
        results = Results(destination.path)
        for run in runs:
            if result := results.of_training(run):
                _check_unchanged(run, app.settings_of(result))
    names = [name for run in runs for name in _files_of(run, destination)]
    destination.check_room(None, names=[RESULTS, SUMMARY, PLOT, *names])


def _check_unchanged(run: Run, trained_with: Settings) -> None:
    # Chosen settings come first, so that the message names the cause and not a default that follows from it.
    for key in sorted(run.settings, key=lambda key: key not in run.config.model_fields_set):
        if trained_with[key] != run.settings[key]:
            raise UsageError(
                f"{key}: {run.name} was trained with {trained_with[key]}, and a finished run cannot "
                "change. Add seeds, values of the grid or tests, or start another sweep with --save."
            )


def _check_arms(app: SweepApp[Config], config: Config, runs: list[Run]) -> str:
    """Dry-run each arm, so that a mistake is found now and not hours in. Returns the plan's line on disk space."""
    sizes, exports = {}, {}
    for label, run in {run.label: run for run in runs}.items():
        try:
            sizes[label], exports[label] = app.dry_run(run.config, config), app.export_size(run.config, config)
        except (UsageError, app.input_error) as error:
            raise UsageError(f"grid ({label}): {error}" if run.arm else str(error)) from None
    destination, at_a_time = config.destination, app.most_jobs(config)
    results = Results(destination.path) if destination.resumes_in_place else None
    total = count = 0
    for index, run in enumerate(run for run in runs if not (results and results.is_done(run))):
        size, most = sizes[run.label]
        held = len(Checkpoints(destination.path / "runs" / run.name).steps()) if config.save or config.load else 0
        # `most` counts the checkpoint that is being written, which only the runs under way have.
        more = max(most - held - (index >= at_a_time), 1)
        total, count = total + size * more, count + more
    to_export = [
        export
        for run in runs
        if app.export_settings(destination.path / "runs" / run.name, config) and (export := exports[run.label])
    ]
    if not (count or to_export):
        return "nothing more, as every run is done"
    all_exports = (to_export[0][0], sum(size for _, size in to_export)) if to_export else None
    return check_disk(destination, total // max(count, 1), count, export=all_exports)


def _describe(config: SweepConfig, runs: list[Run]) -> dict[str, str]:
    arms, seeds = dict.fromkeys(run.label for run in runs), dict.fromkeys(str(run.config.seed) for run in runs)
    plan = {"Sweep": f"{len(runs)} run(s): {len(arms)} arm(s) on seed(s) {', '.join(seeds)}"}
    for axis in runs[0].arm:
        plan[f"Grid, {axis}"] = ", ".join(dict.fromkeys(run.arm[axis] for run in runs))
    return plan | ({"Tests": ", ".join(config.tests)} if config.tests else {})


@contextmanager
def _outcomes(
    launch: Launch, at_a_time: int, jobs: list[tuple[Run, Job]], should_stop: Callable[[], bool]
) -> Iterator[Iterator[tuple[Run, Outcome]]]:
    """In order of completion. Leaving the block stops the runs that are under way, and waits for them to save."""
    exited = Event()

    def stopping() -> bool:
        return exited.is_set() or should_stop()

    def attempt(job: Job) -> Outcome | None:
        return None if stopping() else launch(job, stopping)

    with ThreadPoolExecutor(at_a_time) as threads:
        try:
            futures = {threads.submit(attempt, job): run for run, job in jobs}
            yield ((futures[each], outcome) for each in as_completed(futures) if (outcome := each.result()))
        finally:
            exited.set()


def _job(app: SweepApp[Any], sweep: Path, run: Run, export: Settings) -> Job:
    sweep = sweep.resolve()
    return Job(
        app=f"{type(app).__module__}:{type(app).__qualname__}",
        settings=run.config.model_dump(mode="json") | {"wandb_group": run.config.wandb_group or sweep.name} | export,
        chosen=sorted({*run.config.model_fields_set, *export}),
        tests=run.tests,
        folder=sweep / "runs" / run.name,
        log=_log_of(sweep, run),
        working_directory=Path.cwd(),
    )


def _log_of(sweep: Path, run: Run) -> Path:
    return sweep / "logs" / f"{run.name}.log"


def _files_of(run: Run, destination: Destination) -> tuple[str, ...]:
    """What the run will write in the sweep's folder, unless an earlier invocation has claimed it already."""
    if destination.resumes_in_place and is_run(destination.path / "runs" / run.name):
        return ()
    return f"runs/{run.name}/", f"logs/{run.name}.log", f"logs/.{run.name}.lock"
