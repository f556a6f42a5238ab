"""The swarm trainer's side of a sweep."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

from runkit import Layer, RunResult, UsageError, with_chosen
from runkit.sweep import (
    Job,
    Launch,
    Metrics,
    Outcome,
    ReportColumns,
    Result,
    Settings,
    SweepApp,
    cpu_count,
    run_in_process,
)
from swarm_app.code_paths import absolute_paths
from swarm_app.config import SwarmConfig
from swarm_app.layering import DERIVED, INVOCATION, compose, storable
from swarm_app.learner_choice import grid_keys
from swarm_app.single_run import run_one

# Format 1 of results.jsonl left out the settings that were at their defaults. These defaults have changed since.
_DEFAULTS_OF_FORMAT_1 = {"cuda_graphs": False, "prox_filter_angle_deg": 60.0}
_SUCCESS_BY_SIZE = re.compile(r"eval/success_rate_(\d+)_robots")
_COLUMNS = ReportColumns(
    scores={"eval/success_rate": "success", "eval/return": "return"},
    others={
        "eval/success_rate_blocked": "success where blocked",
        "eval/success_rate_zeroed": "success, prediction zeroed",
        "eval/success_rate_truth": "success, true value",
        "gsp/r2": "R²",
        "eval/bytes_heard": "bytes a robot a tick",
    },
    ablations={"zeroed": "prediction zeroed", "truth": "true value"},
    first_step=1,  # The untrained policy's return would dwarf the differences between the arms.
)


class SwarmSweep(SweepApp[SwarmConfig]):
    derived = DERIVED
    fixed = frozenset({*INVOCATION, "ray_address"})
    incidental = ("device", "threads", "keep_checkpoints")

    def storable(self, config: SwarmConfig) -> SwarmConfig:
        # Arms on one task share a learner, though their own settings might call for different ones.
        if config.grid and not grid_keys(config.grid) & {"simulator", "simulator_arguments"}:
            config = with_chosen(config, {*config.model_fields_set, "learning_scheme"})
        return storable(config)

    def compose(self, base: Layer | None, changes: Layer) -> SwarmConfig:
        config = compose(base, changes, strict=False)
        if config.is_external:
            raise UsageError(f"a sweep cannot use {config.simulator}, as its runs would share the ports.")
        return config

    def settings_of(self, result: Result) -> Settings:
        defaults = SwarmConfig.model_construct().model_dump(mode="json")
        if result.format_version == 1:
            defaults |= _DEFAULTS_OF_FORMAT_1
        return defaults | absolute_paths(result.settings)

    def dry_run(self, config: SwarmConfig, sweep: SwarmConfig) -> tuple[int, int]:
        if sweep.ray_address and not find_spec("ray"):
            raise UsageError("ray_address needs Ray, which the ray extra installs: relax-gsp[ray]")
        # The cluster's nodes may have devices that this one lacks.
        trial = {"dry_run": True} | ({"device": "cpu"} if sweep.ray_address else {})
        sizes = []
        run_one(config.model_copy(update=trial), on_sized=lambda size, count: sizes.append((size, count)))
        return sizes[0]

    def most_jobs(self, sweep: SwarmConfig) -> int:
        return sweep.jobs or cpu_count()

    @contextmanager
    def launcher(self, sweep: SwarmConfig) -> Iterator[tuple[Launch, int]]:
        if sweep.ray_address:
            from swarm_app.ray_tasks import joined, run_as_task

            with joined(sweep.ray_address) as cores:
                yield run_as_task, sweep.jobs or max(cores // sweep.threads, 1)
        else:
            yield run_locally, sweep.jobs or max(cpu_count() // sweep.threads, 1)

    def train(self, config: SwarmConfig) -> RunResult:
        return run_one(config, owns_process=True)

    def evaluate(self, config: SwarmConfig) -> Metrics:
        from swarm_app.checkpoint import SizeMismatchError  # It imports torch.

        try:
            return run_one(config).metrics[0]
        except SizeMismatchError:
            return {}

    def columns(self, metrics: Metrics) -> ReportColumns:
        sizes = sorted(int(match[1]) for key in metrics if (match := _SUCCESS_BY_SIZE.fullmatch(key)))
        by_size = {f"eval/success_rate_{size}_robots": f"success, {size} robots" for size in sizes}
        return replace(_COLUMNS, others={**by_size, **_COLUMNS.others})

    def curves(self, metrics: Metrics) -> Collection[str]:
        return [*_COLUMNS.scores, "gsp/r2"]


def run_locally(job: Job, should_stop: Callable[[], bool] = lambda: False) -> Outcome | None:
    return run_in_process(job, should_stop, {"OMP_NUM_THREADS": str(job.settings["threads"])})
