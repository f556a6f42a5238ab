"""`--save-hf`: a checkpoint as a Hugging Face model folder."""

import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from relax_app.checkpoint import ORIGIN, Checkpoint, exported_step
from relax_app.config import TrainConfig
from relax_app.fine_tune import START
from relax_backends import ModelSpec, export_bytes, export_model, holds_a_model, model_files_in, model_settings
from relax_core import InputError
from runkit import Checkpoints, check_writable, home_expanded, share_like

logger = logging.getLogger(__name__)

_PARTIAL = ".partial-export-"


def check_export_target(config: TrainConfig) -> None:
    """Refuse a folder that holds anything but an earlier export of the run being resumed."""
    target = config.save_hf
    if target is None:
        return
    check_writable(target, "save_hf")
    runs = [folder.resolve() for folder in (config.save, config.load, config.fine_tune) if folder]
    if target.resolve() in runs:
        raise InputError(f"save_hf: {target} is the run folder. Choose another, such as {target / 'model'}.")
    if config.fine_tune and any(target.resolve().is_relative_to(run / START) for run in runs):
        raise InputError(f"save_hf: {target} is for the weights that a run began from. Choose another.")
    models = (getattr(config, setting) for setting in model_settings())
    if target.resolve() in (home_expanded(name).resolve() for name in models if name):
        raise InputError(f"save_hf: {target} holds a model that the run and its checkpoints need. Choose another.")
    if (found := model_files_in(target)) and not holds_a_model(found):
        raise InputError(
            f"save_hf: {target} holds no model, and its {min(found).name} would be lost. Choose another folder."
        )
    resumed = config.load if config.trains and config.destination.resumes_in_place else None
    is_its_export = resumed is not None and exported_step(target, resumed) is not None
    if any(target.glob("[!.]*")) and not (config.overwrite or is_its_export):
        raise InputError(f"save_hf: {target} is not empty. Choose another folder, or add --overwrite.")


def export_flags(config: TrainConfig) -> list[str]:
    """These are not stored with the run, so a resume must give them again."""
    flags = ["--save-hf", str(config.save_hf)] if config.save_hf else []
    return flags if config.checkpoint == "last" else [*flags, "--checkpoint", config.checkpoint]


def export_size(model: ModelSpec, config: TrainConfig) -> int:
    return export_bytes(model, _chosen_dtype(config))


def is_exported(run: Path, which: str, target: Path) -> bool:
    """Whether `target` holds that checkpoint of the run. If the run's folder was deleted, any of its steps counts."""
    if (step := exported_step(target, run)) is None or not holds_a_model(model_files_in(target)):
        return False
    checkpoints = Checkpoints(run)
    return not checkpoints.steps() or step == checkpoints.choose(which, Checkpoint.best_step)


def export(model: ModelSpec, checkpoint: Checkpoint, config: TrainConfig) -> None:
    target = config.save_hf
    assert target is not None
    target.mkdir(parents=True, exist_ok=True)
    for leftover in target.glob(f"{_PARTIAL}*"):
        shutil.rmtree(leftover)
    # Write to a temporary folder and then move the files, so that a failure leaves an earlier export intact.
    with TemporaryDirectory(prefix=_PARTIAL, dir=target) as name:
        staging, stops = Path(name), config.rollout_stop_token_ids
        export_model(model, checkpoint.directory, staging, dtype=_chosen_dtype(config), stop_token_ids=stops)
        checkpoint.write_origin(staging)
        # Move the origin file first, so that after a kill the same command is allowed to finish the export.
        files = sorted(filter(Path.is_file, staging.rglob("*")), key=lambda file: file.name != ORIGIN)
        share_like(target, files)
        # Delete the whole earlier model first, so that a kill cannot leave a loadable mix of the two.
        for file in model_files_in(target):
            file.unlink()
        for file in files:
            (final := target / file.relative_to(staging)).parent.mkdir(exist_ok=True)
            file.replace(final)
    logger.info("Exported step %d to %s", checkpoint.step, target)


def _chosen_dtype(config: TrainConfig) -> torch.dtype | None:
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(config.dtype)
