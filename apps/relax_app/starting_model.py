"""A fine-tuned run's `start/`: its own copy of the weights that it began from, in the Hugging Face format.

Every trainer, engine and frozen model loads that as they would --hf-checkpoint, and none needs the other run.
"""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from relax_app.checkpoint import Checkpoint
from relax_app.config import TrainConfig
from relax_app.fine_tune import START, source_settings
from relax_backends import (
    LoraConfig,
    ModelConfig,
    Models,
    ModelSpec,
    export_bytes,
    export_model,
    inspect_model,
    pinned_names,
    usual_lr,
)
from relax_core import InputError
from runkit import CONFIG, Layer, RunFolder, read_config, resolve

_MODEL, _ADAPTER = "model", "adapter"
_NAMES = ("hf_checkpoint", "adapter_base")


@dataclass(frozen=True, kw_only=True)
class StartingModel:
    """`start/` holds a whole `model`, an `adapter` on the base model, or an `adapter` on that `model`."""

    stored: Mapping[str, Any]
    """The settings for config.yaml, which names the base model, so that the run folder can be moved."""
    copied: tuple[Path, ...] = ()
    """The parts that another run's `start/` already holds."""
    source: tuple[ModelSpec, Checkpoint] | None = None
    """The checkpoint to convert, and its model."""

    @property
    def bytes_to_write(self) -> int:
        files = (file for part in self.copied for file in part.rglob("*") if file.is_file())
        converted = export_bytes(self.source[0], torch.float32) if self.source else 0
        return converted + sum(file.stat().st_size for file in files)

    def models(self, planned: Models) -> Models:
        """Until `start/` is written, the base model stands in for it, with the tokenizer that it will have."""
        if not self.source:
            return planned
        parts = {name: getattr(self.source[0], name) for name in ("tokenizer", "processor", "stop_token_ids")}
        return replace(planned, policy=replace(planned.policy, **parts))

    @contextmanager
    def staged(self, folder: RunFolder) -> Iterator[Path]:
        """Write the files beside the run's, so that a failure here changes nothing."""
        with folder.staging() as staging:
            for part in self.copied:
                shutil.copytree(part, staging / part.name, copy_function=shutil.copyfile)
            if self.source:
                spec, checkpoint = self.source
                name = _ADAPTER if spec.lora and spec.lora.lora_export == "adapter" else _MODEL
                export_model(spec, checkpoint.directory, staging / name, dtype=torch.float32)
            yield staging

    def installed(self, config: TrainConfig, run: Path) -> TrainConfig:
        return config.with_derived(**_model_in(run, self.stored))


def with_starting_model(config: TrainConfig) -> tuple[TrainConfig, StartingModel | None]:
    """The config to plan with, which names a model that exists already."""
    if not config.fine_tune:
        return config, None
    if config.load and (config.destination.loads_a_run or not config.trains):
        return _of_loaded_run(config, config.load)
    if not config.trains:
        raise InputError(f"fine_tune starts training. To evaluate that run, add --load {config.fine_tune}.")
    return _of_new_run(config, config.fine_tune)


def _of_loaded_run(config: TrainConfig, run: Path) -> tuple[TrainConfig, StartingModel]:
    names = _base_names(config, run, read_config(run / CONFIG).values)
    parts = _parts_of(run)
    start = StartingModel(stored=names, copied=() if config.destination.resumes_in_place else parts)
    return start.installed(config, run), start


def _of_new_run(config: TrainConfig, run: Path) -> tuple[TrainConfig, StartingModel]:
    settings, checkpoint = source_settings(run), Checkpoint.read(run, config.fine_tune_checkpoint)
    names = _base_names(config, run, settings)
    model = _model_in(run, names) if settings.get("fine_tune") else dict(names)
    model |= {"chat_template": config.chat_template, "freeze_encoders": settings.get("freeze_encoders", False)}
    lora = LoraConfig(**{key: settings[key] for key in LoraConfig.model_fields if key in settings})
    spec = inspect_model(ModelConfig(**model, device="cpu"), lora=lora.model_copy(update={"lora_export": "merged"}))
    checkpoint.require(Models(policy=spec))
    changes: dict[str, Any] = {"hf_checkpoint": spec.files.pinned_name, "adapter_base": None}
    copied: tuple[Path, ...] = ()
    if continues := spec.lora and _continues(config, spec.lora):
        changes |= _adapter_defaults(config, spec.lora)
        spec = replace(spec, lora=spec.lora.model_copy(update={"lora_export": "adapter"}))
        copied = tuple(part for part in _parts_of(run) if part.name == _MODEL) if settings.get("fine_tune") else ()
    if (copied or not continues) and "lora_export" not in config.model_fields_set:
        # An adapter would fit only this run's start/, and would load onto the base model without complaint.
        changes |= {"lora_export": "merged"} if changes.get("lora_rank", config.lora_rank) else {}
    stored = names | {"fine_tune_checkpoint": str(checkpoint.step)}
    return config.with_derived(**changes), StartingModel(stored=stored, copied=copied, source=(spec, checkpoint))


def _base_names(config: TrainConfig, run: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Where the base model of `run` is. It may be given again if it has moved."""
    given, stored = ({key: values.get(key) for key in _NAMES} for values in (dict(config), settings))
    if not settings.get("fine_tune"):
        return dict.fromkeys(_NAMES) | pinned_names({key: name for key, name in given.items() if name}, settings)
    is_same = all(name is None or _is_same_name(name, stored[key]) for key, name in given.items())
    if not is_same and (run / START / _MODEL).is_dir():
        raise InputError(f"hf_checkpoint: {run} has its model in {START}/, and takes no other. Leave it out.")
    return stored if is_same else given


def _is_same_name(given: str, stored: str | None) -> bool:
    return stored in (given, str(Path(given).expanduser().resolve())) or str(stored).startswith(f"{given}@")


def _parts_of(run: Path) -> tuple[Path, ...]:
    if not (parts := tuple(part for name in (_MODEL, _ADAPTER) if (part := run.absolute() / START / name).is_dir())):
        raise InputError(f"{run / START} is missing. It held the weights that the run began from, so put it back.")
    return parts


def _model_in(run: Path, base: Mapping[str, Any]) -> dict[str, Any]:
    parts = {part.name: str(part) for part in _parts_of(run)}
    if _ADAPTER not in parts:
        return {"hf_checkpoint": parts[_MODEL], "adapter_base": None}
    whole = parts.get(_MODEL) or base["adapter_base"] or base["hf_checkpoint"]
    return {"hf_checkpoint": parts[_ADAPTER], "adapter_base": whole}


def _continues(config: TrainConfig, lora: LoraConfig) -> bool:
    """Whether the new run trains the same adapters. If not, they are merged into the weights that it starts from."""
    rank = config.lora_rank if "lora_rank" in config.model_fields_set else lora.lora_rank
    targets = {*(config.lora_target_modules or lora.lora_target_modules or ["all-linear"])}
    return (
        config.trainer.supports_lora
        and config.trainer.continues_adapters
        and rank == lora.lora_rank
        and math.isclose(config.lora_alpha or lora.adapter_alpha, lora.adapter_alpha)
        and targets == {*(lora.lora_target_modules or ["all-linear"])}
    )


def _adapter_defaults(config: TrainConfig, lora: LoraConfig) -> dict[str, Any]:
    lr = usual_lr(has_adapters=True, is_sft=config.loss_type == "sft")
    implied = dict(lora) | {"lora_alpha": lora.adapter_alpha, "lr": lr}
    changes = {key: implied[key] for key in implied.keys() - {"lora_export"} - config.model_fields_set}
    resolve(TrainConfig, Layer(dict(config), "the settings"), Layer(changes, str(config.fine_tune)))
    return changes
