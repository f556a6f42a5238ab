"""`--save-hf`: a checkpoint as a Hugging Face model folder."""

import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from relax_app.config import RunConfig
from relax_app.saved_run import Checkpoint
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.export import export_model
from relax_core import InputError

logger = logging.getLogger(__name__)

_ORIGIN = "training_run.json"


def check_export_target(config: RunConfig) -> None:
    """Refuse a folder that holds anything but an earlier export of the run being resumed."""
    target = config.save_hf
    if target is None:
        return
    if not next(path for path in (target, *target.absolute().parents) if path.exists()).is_dir():
        raise InputError(f"save_hf: {target} cannot be a folder, as a file is in the way.")
    if target.resolve() in (folder.resolve() for folder in (config.save, config.load) if folder):
        raise InputError(f"save_hf: {target} is the run folder. Choose another, such as {target / 'model'}.")
    origin = target / _ORIGIN
    is_own = config.load and origin.is_file() and json.loads(origin.read_bytes())["run"] == config.load.resolve().name
    if any(target.glob("[!.]*")) and not (is_own or config.overwrite):
        raise InputError(f"save_hf: {target} is not empty. Choose another folder, or add --overwrite.")


def export(model: ModelSpec, checkpoint: Checkpoint, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    # Written aside and then moved, so that a failure leaves an earlier export whole.
    with TemporaryDirectory(prefix=".partial-", dir=target) as aside:
        export_model(model, checkpoint.directory, Path(aside))
        origin = {"format_version": 1, "run": checkpoint.run.resolve().name, "step": checkpoint.state.step}
        (Path(aside) / _ORIGIN).write_text(json.dumps(origin))
        for file in sorted(Path(aside).iterdir(), key=lambda file: file.name != _ORIGIN):
            file.replace(target / file.name)
    logger.info("Exported step %d to %s", checkpoint.state.step, target)
