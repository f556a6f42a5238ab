"""Runs a sweep into its folder."""

import logging
import os
import shlex
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from threading import Event

from runkit import Checkpoints, Destination, Progress, RunResult, StopSignal, UsageError, check_disk
from runkit.ownership import is_run
from swarm_app.config import SwarmConfig
from swarm_app.layering import DERIVED, storable
from swarm_app.single_run import run_one
from swarm_app.sweep.process import Job, run_in_process
from swarm_app.sweep.report import PLOT, write_sweep_report
from swarm_app.sweep.results import RESULTS, Outcome, Results
from swarm_app.sweep.runs import Run, runs_of
from swarm_app.sweep.summary import SUMMARY, summary_rows, write_summary

logger = logging.getLogger(__name__)

Launch = Callable[[Job, Callable[[], bool]], Outcome | None]


def run_sweep(config: SwarmConfig, *, owns_process: bool = False) -> RunResult:
    destination, runs = config.destination, runs_of(config)
    _check(config, runs)
    plan = _describe(config, runs) | {"Disk": _check_arms(config, runs)}
    if config.dry_run:
        return RunResult(plan=plan)
    for title, text in plan.items():
        logger.info("%s: %s", title, text)
    with (
        _launcher(config) as (launch, jobs),
        destination.hold() as folder,
        StopSignal(owns_process=owns_process) as stop,
    ):
        path = folder.path
        destination.begin(folder)
        folder.claim(RESULTS, SUMMARY, PLOT)
        destination.store_config(folder, storable(config), DERIVED)
        folder.write_plan(plan)
        results = Results(path)
        waiting = [run for run in runs if not results.is_done(run)]
        folder.claim(*(name for run in waiting for name in _names_of(run, destination)))
        logger.info("Sweep folder: %s. %d of %d runs to do, %d at a time.", path, len(waiting), len(runs), jobs)

        def publish() -> None:
            write_summary(path, summary_rows(runs, results))
            write_sweep_report(path, runs, results)

        publish()
        done = len(runs) - len(waiting)
        with (
            Progress(len(runs), start=done, unit="run") as progress,
            _outcomes(launch, jobs, waiting, path, lambda: stop.requested) as outcomes,
        ):
            for count, (run, outcome) in enumerate(outcomes, start=done + 1):
                results.add(run, outcome)
                publish()
                if outcome.error:
                    logger.warning("%s failed: %s See %s", run.name, outcome.error, _log_of(path, run))
                shown = {key: outcome.figures.get(key) for key in ("eval/success_rate", "eval/return")}
                progress.update(count, {key: value for key, value in shown.items() if value is not None})
    logger.info("Report: %s", path / "report.html")
    if left := sum(not results.is_done(run) for run in runs):
        logger.info("%d run(s) are not done. Continue with --load %s", left, shlex.quote(str(path)))
    return RunResult(
        folder=path, metrics=summary_rows(runs, results), plan=plan, exit_code=stop.exit_code or int(left > 0)
    )


def _check(config: SwarmConfig, runs: list[Run]) -> None:
    """Whatever would fail at a run's start is found now, not hours in."""
    destination = config.destination
    if config.load and destination.loads_a_run:
        if not destination.resumes_in_place:
            raise UsageError("save: a sweep resumes in its own folder. To move one, copy the folder.")
        results = Results(config.load)
        for run in runs:
            results.check_unchanged(run)
    names = [name for run in runs for name in _names_of(run, destination)]
    destination.check_room(None, names=[RESULTS, SUMMARY, PLOT, *names])
    if config.ray_address and not find_spec("ray"):
        raise UsageError("ray_address needs the ray extra. In the repository, run: uv sync --extra ray")


def _check_arms(config: SwarmConfig, runs: list[Run]) -> str:
    """Try each arm in a dry run. Returns the disk that the runs still to do need, in words."""
    # The cluster's nodes may have devices that this one lacks.
    trial = {"dry_run": True} | ({"device": "cpu"} if config.ray_address else {})
    sizes: list[tuple[int, int]] = []
    arms = {run.label: run for run in runs}
    for label, run in arms.items():
        try:
            run_one(run.config.model_copy(update=trial), on_sized=lambda size, count: sizes.append((size, count)))
        except UsageError as error:
            raise UsageError(f"grid ({label}): {error}" if run.arm else str(error)) from None
    destination, by_arm = config.destination, dict(zip(arms, sizes, strict=True))
    results = Results(destination.path) if destination.resumes_in_place else None
    total = count = 0
    for index, run in enumerate(run for run in runs if not (results and results.is_done(run))):
        size, most = by_arm[run.label]
        held = len(Checkpoints(destination.path / "runs" / run.name).steps()) if config.save or config.load else 0
        # The most includes the checkpoint being written, and only the runs under way have one of those.
        more = max(most - held - (index >= (config.jobs or _cores())), 1)
        total, count = total + size * more, count + more
    return check_disk(destination, total // count, count) if count else "nothing more, as every run is done"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _describe(config: SwarmConfig, runs: list[Run]) -> dict[str, str]:
    arms, seeds = dict.fromkeys(run.label for run in runs), dict.fromkeys(str(run.config.seed) for run in runs)
    plan = {"Sweep": f"{len(runs)} run(s): {len(arms)} arm(s) on seed(s) {', '.join(seeds)}"}
    for axis in runs[0].arm:
        plan[f"Grid, {axis}"] = ", ".join(dict.fromkeys(run.arm[axis] for run in runs))
    return plan | ({"Tests": ", ".join(config.tests)} if config.tests else {})


@contextmanager
def _launcher(config: SwarmConfig) -> Iterator[tuple[Launch, int]]:
    """How to run a job, and how many at a time."""
    if config.ray_address:
        from swarm_app.sweep.ray_tasks import joined, run_as_task

        with joined(config.ray_address) as cores:
            yield run_as_task, config.jobs or max(cores // config.threads, 1)
    else:
        yield run_in_process, config.jobs or max(_cores() // config.threads, 1)


@contextmanager
def _outcomes(
    launch: Launch, jobs: int, runs: list[Run], sweep: Path, should_stop: Callable[[], bool]
) -> Iterator[Iterator[tuple[Run, Outcome]]]:
    """As they come. Leaving the block stops the runs that are under way, and waits for them to save."""
    left = Event()

    def stopping() -> bool:
        return left.is_set() or should_stop()

    def attempt(run: Run) -> Outcome | None:
        return None if stopping() else launch(_job(sweep, run), stopping)

    with ThreadPoolExecutor(jobs) as threads:
        try:
            futures = {threads.submit(attempt, run): run for run in runs}
            yield ((futures[each], outcome) for each in as_completed(futures) if (outcome := each.result()))
        finally:
            left.set()


def _job(sweep: Path, run: Run) -> Job:
    sweep = sweep.resolve()
    return Job(
        settings=run.config.model_dump(mode="json") | {"wandb_group": run.config.wandb_group or sweep.name},
        chosen=sorted(run.config.model_fields_set),
        tests=run.tests,
        folder=sweep / "runs" / run.name,
        log=_log_of(sweep, run),
        working_directory=Path.cwd(),
    )


def _log_of(sweep: Path, run: Run) -> Path:
    return sweep / "logs" / f"{run.name}.log"


def _names_of(run: Run, destination: Destination) -> tuple[str, ...]:
    """What it will write in the sweep's folder. A run that is there already needs no claim."""
    if destination.resumes_in_place and is_run(destination.path / "runs" / run.name):
        return ()
    return f"runs/{run.name}/", f"logs/{run.name}.log", f"logs/.{run.name}.lock"
