"""Everything that is checked and worked out before any weights load."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

from relax_app.config import TrainConfig
from relax_app.export import export_size
from relax_app.starting_model import StartingModel
from relax_app.unused_settings import refuse_unused_with_model, unused_without_generation
from relax_backends import (
    BackendPlan,
    Models,
    TrainerConfig,
    adapter_settings,
    checkpoint_bytes,
    model_settings,
    pinned_names,
    unused_settings,
    usual_lr,
)
from relax_core import BUILT_IN, InputError, Job, check_cluster_settings, shown_origin
from relax_rollout import ContinuedStream, EnginePool, PromptStream, StreamPosition, Task, date_in
from runkit import (
    CONFIG,
    Layer,
    check_disk,
    checkpoints_at_once,
    read_config,
    read_samples,
    resolve,
    sample_steps,
    scrubbed,
)


@dataclass(frozen=True)
class Plan:
    config: TrainConfig
    models: Models
    task: Task
    backends: BackendPlan
    job: Job
    starting_model: StartingModel | None = None

    def with_model_in(self, run: Path) -> Self:
        """The plan of a fine-tuned run, once its folder holds the starting model. The data is not read again."""
        assert self.starting_model is not None
        task = copy(self.task)
        task.config = config = self.starting_model.installed(self.config, run)
        backends = BackendPlan(models := Models.of(config), task)
        job = replace(self.job, task=task, backends=backends)
        return replace(self, config=config, models=models, task=task, backends=backends, job=job)

    def with_data_from(self, origin: StreamPosition) -> Self:
        """The plan of a run whose data changed at `origin`. Its epochs count what was drawn before."""
        config, task = self.config, copy(self.task)
        task.continue_from(origin)
        left = cast(ContinuedStream, task.prompts).draws_left(config.num_epoch or 1)
        # A filter uses up draws faster than steps, so the run is also at least as long as a new one on this data.
        steps = config.num_rollout or max(self.job.steps, origin.step + math.ceil(left / config.rollout_batch_size))
        return replace(self, task=task, job=replace(self.job, task=task, steps=steps))

    @property
    def checkpoint_needs(self) -> tuple[int, int]:
        """The bytes of one checkpoint, and the most checkpoints that the run holds at a time."""
        config, steps = self.config, self.job.steps
        trainer, critic = TrainerConfig.part_of(config), self.models.others.get("critic")
        size = checkpoint_bytes(self.models.policy, trainer, critic, moves_reference=config.moves_reference)
        # Any evaluated step may be the best so far, and is then saved.
        intervals = filter(None, [config.save_interval, config.eval_interval])
        saves = len({steps}.union(*(range(interval, steps, interval) for interval in intervals)))
        return size, checkpoints_at_once(saves, config.keep_checkpoints, keeps_best=bool(config.eval_prompt_data))

    @cached_property
    def disk(self) -> str:
        """A description of the space that the checkpoints and the export need. Refuses what will not fit."""
        config, (checkpoint, count) = self.config, self.checkpoint_needs
        if config.dry_run and config.layout and not (config.save or config.load):
            # A cluster job is often dry-run on another machine, whose disk says nothing about the real one.
            return f"up to {checkpoint * count / 1e9:,.1f} GB for {count} checkpoint(s), where --save will point"
        exported = (config.save_hf, export_size(self.models.policy, config)) if config.save_hf else None
        start = self.starting_model.bytes_to_write if self.starting_model else 0
        return check_disk(config.destination, checkpoint, count, export=exported, start_bytes=start)

    def describe(self) -> dict[str, str]:
        config, data = self.config, self.task.data
        lines = {
            **self.backends.describe(),
            **({"Disk": self.disk} if config.trains else {}),
            "Evaluation": ", ".join(f"{name} ({len(rows)} prompts)" for name, rows in data.evals.items()) or "none",
        }
        if config.genrm_url:
            lines["Judge"] = f"{config.genrm_model_name} at {shown_origin(config.genrm_url)}"
        if config.fine_tune and self.starting_model:
            step = self.starting_model.stored.get("fine_tune_checkpoint", config.fine_tune_checkpoint)
            lines["Start"] = f"step {step} of {config.fine_tune}"
        if config.trains and data.train:
            sources = ", ".join(source.path for source in config.sources())
            lines["Data"] = f"{len(data.train):,} prompts of up to {data.train.longest} tokens, from {sources}"
            if self.task.origin:
                lines["Data"] += f", since step {self.task.origin.step + 1}"
            if data.empty and not data.train.longest:
                lines["Data"] = "none, as the agent makes its own tasks"
            replaces = config.advantage_estimator in BUILT_IN and not config.has_built_in_algorithm
            lines["Training"] = (
                f"{'your own ' * replaces}{config.advantage_estimator}, "
                f"{self.job.steps} step{'s' * (self.job.steps != 1)} of "
                f"{config.rollout_batch_size} prompts x "
                f"{config.n_samples_per_prompt} samples of up to {config.rollout_max_response_len} new tokens, "
                f"{config.updates_per_step} update(s) a step" + ", with --use-tis" * config.use_tis
            )
            if config.is_offline:
                lines |= self._describe_offline(data.train, sources)
            if any(table.endless for table in data.train.tables):
                lines["Data"] = f"endless, an epoch being {lines['Data']}"
            lines["Roles"] = ", ".join(config.role_names)
        if too_long := [f"{count} in {name}" for name, count in data.too_long.items() if count]:
            lines["Rows too long" if config.is_offline else "Prompts too long"] = ", ".join(too_long) + ", left out"
        if unusable := [f"{count} in {name}" for name, count in data.unusable.items()]:
            lines["Rows that teach nothing"] = ", ".join(unusable) + ", left out"
        return scrubbed(lines)

    def _describe_offline(self, rows: PromptStream, sources: str) -> dict[str, str]:
        config, steps = self.config, self.job.steps
        noun = "pairs" if config.loss_type == "dpo" else "rows"
        longest = max(table.longest_with_response for table in rows.tables)
        return {
            "Data": f"{len(rows):,} {noun} of up to {longest} tokens, from {sources}",
            "Training": f"{config.loss_type}, {steps} step{'s' * (steps != 1)} of {config.rollout_batch_size} {noun}, "
            f"{config.updates_per_step} update(s) a step, at a rate of {config.lr:g}, "
            f"which is {steps * config.rollout_batch_size / len(rows):.3g} epoch(s)",
        }


def load_task(
    config: TrainConfig, reward: Callable[..., Any] | None = None, starting_model: StartingModel | None = None
) -> tuple[Models, Task]:
    """Read the models' files and the data. The task's `config` also has the defaults that follow from the model."""
    config = _with_adapter_defaults(config)
    if config.resource and config.trains:
        check_cluster_settings(config)
    models = starting_model.models(Models.of(config)) if starting_model else Models.of(config)
    config = _with_stored_date(config, models.policy.tokenizer.chat_template)
    return models, Task(config, models, reward, resumed=config.destination.loads_a_run)


def make_plan(
    config: TrainConfig, reward: Callable[..., Any] | None = None, starting_model: StartingModel | None = None
) -> Plan:
    models, task = load_task(config, reward, starting_model)
    config = cast(TrainConfig, task.config)
    if models.policy.adapter and config.engine.runs_servers and not (config.trains or config.load):
        raise InputError("SGLang gets an adapter only from a run. Evaluate it with --rollout-backend embedded.")
    unused = unused_settings(config, models.policy) | task.rewards.unused_settings()
    refuse_unused_with_model(config, unused | (unused_without_generation() if not task.generates else {}))
    backends = BackendPlan(models, task, dry_run=config.dry_run)
    prompts = (config.num_epoch or 1) * len(task.prompts or ())
    steps = config.num_rollout or math.ceil(prompts / config.rollout_batch_size)
    return Plan(config, models, task, backends, Job(task, backends, steps, EnginePool), starting_model)


def pinned(config: TrainConfig) -> TrainConfig:
    """Pin each hub model to a commit, so that every process and a resume get the same. A loaded run keeps its own."""
    file = config.load / CONFIG if config.load else None
    earlier = read_config(file).values if file and file.is_file() else {}
    used = ("hf_checkpoint", "adapter_base") if config.export_only else model_settings()
    names = {setting: name for setting in used if (name := getattr(config, setting, None))}
    return config.with_derived(**pinned_names(names, earlier))


def _with_adapter_defaults(config: TrainConfig) -> TrainConfig:
    """If the model is a LoRA adapter, train at its rank and alpha."""
    if config.destination.loads_a_run or ("lora_rank" in config.model_fields_set and not config.lora_rank):
        return config
    if not (implied := adapter_settings(config.hf_checkpoint)):
        return config
    implied |= {"lr": usual_lr(has_adapters=True, is_sft=config.loss_type == "sft")}
    changes = {key: value for key, value in implied.items() if key not in config.model_fields_set}
    if changes:  # Validate them against the other settings.
        resolve(TrainConfig, Layer(dict(config), "the settings"), Layer(changes, config.hf_checkpoint))
    return config.with_derived(**changes)


def _with_stored_date(config: TrainConfig, chat_template: object) -> TrainConfig:
    """A run in format 1 did not store the date, but its samples hold the prompts that were rendered with it."""
    run = config.load if config.destination.loads_a_run else None
    if not run or config.chat_template_date or "strftime_now" not in str(chat_template):
        return config
    rows = [row for step in sample_steps(run)[:1] for row in read_samples(run, step)]
    found = filter(None, (date_in(str(row.get("prompt"))) for row in rows))
    return config.with_derived(chat_template_date=next(found, date.fromtimestamp((run / CONFIG).stat().st_mtime)))
