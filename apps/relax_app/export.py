"""`--save-hf`: a checkpoint as a Hugging Face model folder."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from relax_app.config import TrainConfig
from relax_app.export_origin import ORIGIN, is_export_of, write_origin
from relax_app.models import MODEL_SETTINGS, Models
from relax_app.saved_run import Checkpoint
from relax_backends import TrainerConfig
from relax_backends.disk import checkpoint_bytes, export_bytes
from relax_backends.model import files as model_files
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.export import export_model
from relax_core import InputError
from runkit import check_writable, home_expanded, share_like

logger = logging.getLogger(__name__)

_PARTIAL = ".partial-export-"
_COMMON_NAMES = ("config.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json")
_SHARD = "-[0-9]*-of-[0-9]*"
# Whatever transformers, peft or a server would read as part of the model.
_MODEL_FILES = (
    *(model_files.CONFIG, model_files.GENERATION_CONFIG, model_files.ADAPTER_CONFIG),
    *model_files.WEIGHT_ENTRIES,
    *model_files.ADAPTER_WEIGHTS,
    *model_files.TOKENIZER_FILES,
    *model_files.VOCABULARY_FILES,
    *model_files.TEMPLATE_FILES,
    *model_files.PROCESSOR_FILES,
    *(f"model{_SHARD}.safetensors", f"model.safetensors{_SHARD}.safetensors", f"pytorch_model{_SHARD}.bin"),
    *("consolidated.safetensors*", f"consolidated{_SHARD}.safetensors", "audio_tokenizer_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json"),
)


def check_export_target(config: TrainConfig) -> None:
    """Refuse a folder that holds anything but an earlier export of the run being resumed."""
    target = config.save_hf
    if target is None:
        return
    check_writable(target, "save_hf")
    if target.resolve() in (folder.resolve() for folder in (config.save, config.load) if folder):
        raise InputError(f"save_hf: {target} is the run folder. Choose another, such as {target / 'model'}.")
    models = (getattr(config, setting) for setting in MODEL_SETTINGS)
    if target.resolve() in (home_expanded(name).resolve() for name in models if name):
        raise InputError(f"save_hf: {target} holds a model that the run and its checkpoints need. Choose another.")
    if (found := _model_files_in(target)) and not _holds_a_model(found):
        raise InputError(
            f"save_hf: {target} holds no model, and its {min(found).name} would be lost. Choose another folder."
        )
    if any(target.glob("[!.]*")) and not (config.overwrite or _continues_export(config, target)):
        raise InputError(f"save_hf: {target} is not empty. Choose another folder, or add --overwrite.")


def disk_needs(config: TrainConfig, models: Models) -> tuple[int, int]:
    """The bytes of one checkpoint, and of the export."""
    checkpoint = checkpoint_bytes(models.policy, TrainerConfig.part_of(config), models.critic)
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
        for file in _model_files_in(target):
            file.unlink()
        for file in files:
            (home := target / file.relative_to(aside)).parent.mkdir(exist_ok=True)
            file.replace(home)
    logger.info("Exported step %d to %s", checkpoint.state.step, target)


def _chosen_dtype(config: TrainConfig) -> torch.dtype | None:
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(config.dtype)


def _model_files_in(folder: Path) -> set[Path]:
    found = {file for pattern in _MODEL_FILES for file in folder.glob(pattern)}
    if any(file.name.startswith("consolidated") for file in found):
        found.add(folder / "params.json")  # Mistral's own format has its config under this common name.
    with suppress(InputError):  # An index may give its shards any names.
        shards = model_files.ModelFiles(str(folder), folder).weight_names()
        found |= {file for file in folder.glob("*.safetensors") if file.name in shards}
    return {file for file in found if file.is_file() or file.is_symlink()}


def _holds_a_model(found: set[Path]) -> bool:
    """Other programs, too, have a config.json or a vocab.txt."""
    return any(
        file.name not in _COMMON_NAMES or (file.is_file() and b'"model_type"' in file.read_bytes()) for file in found
    )


def _continues_export(config: TrainConfig, target: Path) -> bool:
    resumes = config.trains and config.destination.resumes_in_place
    return bool(config.load and resumes and is_export_of(target, config.load))
