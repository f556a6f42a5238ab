"""The LLM trainer's side of a sweep."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import torch

from relax_app.config import TrainConfig
from relax_app.derived import DERIVED
from relax_app.export import check_export_target, export_flags, export_size, is_exported
from relax_app.fine_tune import check_source_is_safe
from relax_app.grid import grid_keys, varied_keys
from relax_app.layering import FILE_PREMISES, INVOCATION, compose, storable
from relax_app.plan import load_task, make_plan, pinned
from relax_app.scores import eval_losses, eval_rewards
from relax_app.single_run import check_checkpoint_choice, run_one
from relax_app.starting_model import StartingModel, with_starting_model
from relax_app.unused_settings import refuse_unused
from relax_backends import LoraConfig, model_for
from relax_core import InputError
from relax_rollout import AgentConfig, DataConfig, RewardConfig
from runkit import FORMAT_VERSION, Layer, RunResult, UsageError, setting_name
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

# These decide whether the model, the data and the rewards use the other settings.
_PLAN_PREMISES = {*FILE_PREMISES, *DataConfig.model_fields, *RewardConfig.model_fields, *AgentConfig.model_fields}
_PLACEMENT = {"device", "resource", "rollout_backend"}
_MODEL = {"hf_checkpoint", "adapter_base", "fine_tune", "fine_tune_checkpoint", *LoraConfig.model_fields}


class LlmSweep(SweepApp[TrainConfig]):
    input_error = InputError
    derived = DERIVED
    fixed = INVOCATION
    incidental = (
        *("device", "save_interval", "keep_checkpoints"),
        *("max_tokens_per_gpu", "gradient_checkpointing", "kv_cache_gib", "kernels"),
        *("ray_address", "service_host", "service_port", "sglang_urls", "sglang_python", "megatron_python"),
    )

    def storable(self, config: TrainConfig) -> TrainConfig:
        return storable(config)

    def compose(self, base: Layer | None, changes: Layer) -> TrainConfig:
        return compose(base and _as_stored(base), changes, strict=False)

    def settings_of(self, result: Result) -> Settings:
        return TrainConfig.model_construct(hf_checkpoint="").model_dump(mode="json") | result.settings

    def dry_run(self, config: TrainConfig, sweep: TrainConfig) -> tuple[int, int]:
        if config.trainer.python(config) not in (None, sweep.trainer.python(storable(sweep))):
            raise InputError(
                "megatron_python: a sweep has one interpreter. Set it and train_backend outside the grid."
            )
        _check_can_share_the_machine(config, self.most_jobs(sweep))
        # A setting with no effect in this arm is refused, unless the grid varies what that depends on.
        varied, chosen = varied_keys(sweep), config.model_fields_set
        from_grid = grid_keys(sweep) if "grid" in sweep.chosen_for_this_run else set()
        settings = Layer.of_config(config, "the sweep", DERIVED)
        refuse_unused(config.inheriting(chosen - from_grid), [settings], varied)
        asked = set() if varied & _PLAN_PREMISES else sweep.chosen_for_this_run | from_grid
        invocation = {"dry_run": sweep.dry_run, "checkpoint": sweep.checkpoint}
        check_source_is_safe(config.with_derived(save=sweep.save))
        if not (found := _with_model(config.inheriting(chosen - asked).with_derived(**invocation), sweep)):
            return 0, 0
        plan = make_plan(found[0], None, found[1])
        check_checkpoint_choice(plan)
        if starting_model := plan.starting_model:
            model = {key: getattr(plan.config, key) for key in ("hf_checkpoint", "adapter_base")}
            settings = replace(settings, values=settings.values | model | {"fine_tune": None})
        for name, test in sweep.tests.items():
            _check_test(settings, name, test or {})
        size, count = plan.checkpoint_needs
        return size + (starting_model.bytes_to_write // count if starting_model else 0), count

    def most_jobs(self, sweep: TrainConfig) -> int:
        """By default one run for each GPU. A run on the CPU, on Ray or with SGLang may use the whole machine."""
        one_gpu_each = _fits_one_gpu(sweep) and not grid_keys(sweep) & _PLACEMENT
        runs = max(len(sweep.seeds), 1) * math.prod(map(len, sweep.grid.values()))
        return min(sweep.jobs or (len(_visible_gpus()) if one_gpu_each else 0) or 1, runs)

    @contextmanager
    def launcher(self, sweep: TrainConfig) -> Iterator[tuple[Launch, int]]:
        jobs, gpus = self.most_jobs(sweep), _visible_gpus()
        free_slots: SimpleQueue[int] = SimpleQueue()
        for slot in range(jobs):
            free_slots.put(slot)

        def launch(job: Job, should_stop: Callable[[], bool]) -> Outcome | None:
            slot, environment = free_slots.get(), {}
            if jobs > 1 and "OMP_NUM_THREADS" not in os.environ:
                environment["OMP_NUM_THREADS"] = str(max(cpu_count() // jobs, 1))
            if gpus and _fits_one_gpu(TrainConfig.model_construct(**job.settings)):
                environment["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
            try:
                return run_in_process(job, should_stop, environment)
            finally:
                free_slots.put(slot)

        yield launch, jobs

    def train(self, config: TrainConfig) -> RunResult:
        return run_one(config, owns_process=True)

    def evaluate(self, config: TrainConfig) -> Metrics:
        result = run_one(config, owns_process=True)
        if result.exit_code:
            sys.exit(result.exit_code)
        return result.metrics[0]

    def columns(self, metrics: Metrics) -> ReportColumns:
        scores = {key: f"reward on {key.removeprefix('eval/')}" for key in eval_rewards(metrics)}
        lengths = {f"{key}/response_length": f"length on {key.removeprefix('eval/')}" for key in scores}
        for metric in ("accuracy", "loss"):
            names = {key: key.removeprefix("eval/").rpartition("/")[0] for key in eval_losses(metrics, metric)}
            scores |= {key: f"{metric} on {name}" for key, name in names.items()}
        trained = {"rollout/reward": "rollout reward"}
        is_offline = eval_losses(metrics) or ("train/loss" in metrics and "rollout/reward" not in metrics)
        trained = {"train/loss": "training loss"} if is_offline else trained
        return ReportColumns(scores | trained, lengths | {"train/entropy": "entropy"})

    def export_size(self, config: TrainConfig, sweep: TrainConfig) -> tuple[Path, int] | None:
        found = _with_model(config, sweep) if sweep.save_hf else None
        return (sweep.save_hf, export_size(model_for("actor", found[0]), config)) if sweep.save_hf and found else None

    def export_settings(self, run: Path, sweep: TrainConfig) -> Settings:
        if not sweep.save_hf:
            return {}
        target = sweep.save_hf.resolve() / run.name
        if not sweep.overwrite and sweep.destination.loads_a_run and is_exported(run, sweep.checkpoint, target):
            return {}
        check_export_target(sweep.with_derived(save_hf=target, load=run, save=run))
        return {"save_hf": str(target), "checkpoint": sweep.checkpoint, "overwrite": sweep.overwrite}

    def export_flags(self, sweep: TrainConfig) -> list[str]:
        return export_flags(sweep)


def _with_model(config: TrainConfig, sweep: TrainConfig) -> tuple[TrainConfig, StartingModel | None] | None:
    """None if a resumed sweep's checkpoint to fine-tune is gone. The runs that have begun do not need it."""
    try:
        config, starting_model = with_starting_model(config)
    except (InputError, UsageError):
        if not sweep.destination.resumes_in_place:
            raise
        return None
    return pinned(config), starting_model


def _as_stored(settings: Layer) -> Layer:
    """Treat the settings as a stored run's, but leave each run to derive its own from its algorithm and model."""
    return replace(settings.without(settings.defaults & DERIVED), run_format=FORMAT_VERSION)


def _check_test(trained: Layer, name: str, test: Settings) -> None:
    """Load the test's data now, so that an error in it does not wait until a run has been trained."""
    origin, settings = f"tests: {name}", {setting_name(key): value for key, value in test.items()}
    if keys := sorted(settings.keys() & _MODEL):
        raise InputError(f"{origin}: {keys[0]} cannot change, as a test evaluates the model that was trained.")
    try:
        load_task(pinned(compose(_as_stored(trained), Layer(settings | {"eval_only": True}, origin))))
    except ValueError as error:
        raise InputError(f"{origin}: {str(error).removeprefix(f'{origin}: ')}") from None


def _check_can_share_the_machine(config: TrainConfig, jobs: int) -> None:
    claims_gpus = any(gpus for _, gpus in (config.resource or {}).values()) or config.engine.runs_servers
    conflicts = {
        "would replace each other's weights on the servers of --sglang-urls": config.sglang_urls,
        "would all listen on --service-port": config.service_port,
        "would all take the same GPUs, unless --ray-address names a cluster that shares them out": (
            claims_gpus and not config.ray_address
        ),
    }
    for reason, applies in conflicts.items():
        if applies and jobs > 1:
            raise InputError(f"jobs: runs at the same time {reason}. Use --jobs 1.")


def _fits_one_gpu(config: TrainConfig) -> bool:
    """Whether the run is a single process, on a GPU if there is one."""
    return config.device != "cpu" and not config.resource and not config.engine.runs_servers


def _visible_gpus() -> list[str]:
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
