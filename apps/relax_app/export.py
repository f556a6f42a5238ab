"""`--save-hf`: a checkpoint as a Hugging Face model folder."""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from relax_app.config import TrainConfig
from relax_app.saved_run import Checkpoint
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.export import export_model
from relax_core import InputError
from runkit import check_writable, home_expanded, share_like

logger = logging.getLogger(__name__)

_ORIGIN = "training_run.json"
_PARTIAL = ".partial-export-"
_MODEL_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
)


def check_export_target(config: TrainConfig) -> None:
    """Refuse a folder that holds anything but an earlier export of the run being resumed."""
    target = config.save_hf
    if target is None:
        return
    check_writable(target, "save_hf")
    if target.resolve() in (folder.resolve() for folder in (config.save, config.load) if folder):
        raise InputError(f"save_hf: {target} is the run folder. Choose another, such as {target / 'model'}.")
    if target.resolve() in (home_expanded(name).resolve() for name in (config.hf_checkpoint, config.ref_load) if name):
        raise InputError(f"save_hf: {target} holds a model that the run and its checkpoints need. Choose another.")
    if any(target.glob("[!.]*")) and not (config.overwrite or _continues_export(config, target)):
        raise InputError(f"save_hf: {target} is not empty. Choose another folder, or add --overwrite.")


def export(model: ModelSpec, checkpoint: Checkpoint, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for left_by_a_kill in target.glob(f"{_PARTIAL}*"):
        shutil.rmtree(left_by_a_kill)
    # Written aside and then moved, so that a failure leaves an earlier export whole.
    with TemporaryDirectory(prefix=_PARTIAL, dir=target) as aside:
        export_model(model, checkpoint.directory, Path(aside))
        origin = {"format_version": 1, "run": _run_id(checkpoint.run), "step": checkpoint.state.step}
        (Path(aside) / _ORIGIN).write_text(json.dumps(origin))
        files = sorted(Path(aside).iterdir(), key=lambda file: file.name != _ORIGIN)
        share_like(target, files)
        for file in files:
            file.replace(target / file.name)
    # Earlier weights under other names, or an earlier adapter, could be loaded in place of these.
    earlier = {file for pattern in _MODEL_FILES for file in target.glob(pattern)}
    for file in earlier - {target / file.name for file in files}:
        file.unlink()
    logger.info("Exported step %d to %s", checkpoint.state.step, target)


def _continues_export(config: TrainConfig, target: Path) -> bool:
    if config.load is None or not (config.trains and config.destination.resumes_in_place):
        return False
    try:
        return bool(json.loads((target / _ORIGIN).read_bytes())["run"] == _run_id(config.load))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _run_id(run: Path) -> str:
    """Tells apart folders of the same name, without putting a local path in a model that may be published."""
    return hashlib.sha256(bytes(run.resolve())).hexdigest()[:16]
