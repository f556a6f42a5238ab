"""`--save-hf`: a checkpoint as a Hugging Face model folder."""

import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from relax_app.config import TrainConfig
from relax_app.export_origin import ORIGIN, is_export_of, write_origin
from relax_app.saved_run import Checkpoint
from relax_backends import (
    Models,
    ModelSpec,
    TrainerConfig,
    checkpoint_bytes,
    export_bytes,
    export_model,
    holds_a_model,
    model_files_in,
    model_settings,
)
from relax_core import InputError
from runkit import check_writable, home_expanded, share_like

logger = logging.getLogger(__name__)

_PARTIAL = ".partial-export-"


def check_export_target(config: TrainConfig) -> None:
    """Refuse a folder that holds anything but an earlier export of the run being resumed."""
    target = config.save_hf
    if target is None:
        return
    check_writable(target, "save_hf")
    if target.resolve() in (folder.resolve() for folder in (config.save, config.load) if folder):
        raise InputError(f"save_hf: {target} is the run folder. Choose another, such as {target / 'model'}.")
    models = (getattr(config, setting) for setting in model_settings())
    if target.resolve() in (home_expanded(name).resolve() for name in models if name):
        raise InputError(f"save_hf: {target} holds a model that the run and its checkpoints need. Choose another.")
    if (found := model_files_in(target)) and not holds_a_model(found):
        raise InputError(
            f"save_hf: {target} holds no model, and its {min(found).name} would be lost. Choose another folder."
        )
    if any(target.glob("[!.]*")) and not (config.overwrite or _continues_export(config, target)):
        raise InputError(f"save_hf: {target} is not empty. Choose another folder, or add --overwrite.")


def disk_needs(config: TrainConfig, models: Models) -> tuple[int, int]:
    """The bytes of one checkpoint, and of the export."""
    checkpoint = checkpoint_bytes(models.policy, TrainerConfig.part_of(config), models.others.get("critic"))
    return checkpoint, export_bytes(models.policy, _chosen_dtype(config)) if config.save_hf else 0


def export(model: ModelSpec, checkpoint: Checkpoint, config: TrainConfig) -> None:
    target = config.save_hf
    assert target is not None
    target.mkdir(parents=True, exist_ok=True)
    for left_by_a_kill in target.glob(f"{_PARTIAL}*"):
        shutil.rmtree(left_by_a_kill)
    # Written aside and then moved, so that a failure leaves an earlier export whole.
    with TemporaryDirectory(prefix=_PARTIAL, dir=target) as name:
        aside, stops = Path(name), config.rollout_stop_token_ids
        export_model(model, checkpoint.directory, aside, dtype=_chosen_dtype(config), stop_token_ids=stops)
        write_origin(aside, checkpoint.run, checkpoint.state.step)
        # The origin first, so that after a kill the same command may finish the job.
        files = sorted(filter(Path.is_file, aside.rglob("*")), key=lambda file: file.name != ORIGIN)
        share_like(target, files)
        # All of the earlier model goes before any of this one comes, so a kill leaves no mix of them that loads.
        for file in model_files_in(target):
            file.unlink()
        for file in files:
            (home := target / file.relative_to(aside)).parent.mkdir(exist_ok=True)
            file.replace(home)
    logger.info("Exported step %d to %s", checkpoint.state.step, target)


def _chosen_dtype(config: TrainConfig) -> torch.dtype | None:
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(config.dtype)


def _continues_export(config: TrainConfig, target: Path) -> bool:
    resumes = config.trains and config.destination.resumes_in_place
    return bool(config.load and resumes and is_export_of(target, config.load))
