"""Exports a checkpoint as a Hugging Face model or a peft adapter, and estimates their sizes on disk."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.library_errors import writing
from relax_backends.memory import trained_count, untied_head_count
from relax_backends.model.adapters import adapter_keys, is_adapted, merged_matrices, save_adapter
from relax_backends.model.saving import export_dtype, save_model, save_tokenizer_files
from relax_backends.model.spec import ModelSpec
from relax_backends.model.stored_model import StoredModel
from relax_backends.model.stored_weights import stored_weights
from relax_backends.trainer.checkpoint import Checkpoint
from relax_core import InputError


def export_model(
    spec: ModelSpec,
    checkpoint: Path | str,
    directory: Path | str,
    *,
    dtype: torch.dtype | None = None,
    stop_token_ids: Collection[int] = (),
) -> None:
    """Write the model that was given with the weights that a trainer saved in `checkpoint`, or a peft adapter.

    Without `dtype`, a model keeps its own type if training computed in it, and is float32 otherwise.
    `stop_token_ids` join the model's own in its generation config. It holds one of the model's files at a time.
    """
    checkpoint, directory = Path(checkpoint), Path(directory)
    if spec.lora and spec.lora.lora_export == "adapter":
        adapters = {name: weight.to(dtype) for name, weight in _saved_adapters(spec, checkpoint).items()}
        with writing(directory):
            save_adapter(spec, adapters, directory)
            save_tokenizer_files(spec, directory, stop_token_ids)
        return
    spec, saved = replace(spec, device=torch.device("cpu"), dtype=torch.float32), Checkpoint(checkpoint, spec)
    # A given adapter is not read, because the checkpoint already includes its changes.
    base = StoredModel(spec, torch.float32)
    shapes = {name: tuple(weight.shape) for name, weight in base.module.named_parameters()}
    if spec.lora:
        adapters = _saved_adapters(spec, checkpoint)

        def merged(name: str) -> Tensor:
            pair = {key: adapters[key] for key in adapter_keys(name)}
            return next(merged_matrices(spec, base.module, pair, base.read))[1]

        changed = base.stored_form({name for name in shapes if is_adapted(name, adapters)}, merged)
    else:
        saved.verify(kinds=["model"])
        frozen = {name for name in shapes if spec.freeze_encoders and spec.is_in_an_encoder(name)}
        saved.check_fits(spec, {name: shape for name, shape in shapes.items() if name not in frozen})
        changed = base.stored_form(saved.shapes, saved.read)
    # Merged weights default to float32, since rounding them to 16 bits would erase most of the adapter.
    computed = None if spec.lora else saved.computed_dtype
    with writing(directory):
        save_model(spec, changed, directory, dtype=dtype, computed=computed, stop_token_ids=stop_token_ids)


def export_dequantised(spec: ModelSpec, directory: Path | str, *, dtype: torch.dtype = torch.bfloat16) -> None:
    """Write an FP8 or MXFP4 model unquantised, for SGLang or as an adapter's base. It holds one shard at a time."""
    directory = Path(directory)
    if spec.quantisation is None or spec.adapter:
        raise InputError(f"{spec.sources[0].name} is not a quantised model.")
    if any(directory.glob("*")):
        raise InputError(f"{directory} is not empty. Choose another folder.")
    with writing(directory):
        save_model(spec, lambda _: None, directory, dtype=dtype)


def merged_weights(spec: ModelSpec, checkpoint: Path) -> Iterator[tuple[str, Tensor]]:
    """`TorchTrainer.merged_weights` as it was at a checkpoint. The base model is read one matrix at a time."""
    adapters = _saved_adapters(spec, checkpoint)
    base = StoredModel(spec, spec.dtype)
    return merged_matrices(spec, base.module, adapters, lambda name: base.read(name).to(spec.dtype))


def _saved_adapters(spec: ModelSpec, checkpoint: Path) -> dict[str, Tensor]:
    saved = Checkpoint(checkpoint, spec)
    adapters = saved.weights()
    saved.check_settings(spec)
    return dict(adapters)


def checkpoint_bytes(
    spec: ModelSpec, trainer: TrainerConfig, critic: ModelSpec | None = None, *, moves_reference: bool = False
) -> int:
    """The size of the float32 trained weights and their optimizer state, which is the same for every backend."""
    trained = trained_count(spec)
    if critic:
        value_head = critic.text_config.hidden_size + 1
        trained += trained_count(critic) + value_head - (0 if critic.lora else untied_head_count(critic))
    return 4 * (trained * (3 if trainer.optimizer == "adam" else 1) + trained_count(spec) * moves_reference)


def export_bytes(spec: ModelSpec, dtype: torch.dtype | None = None) -> int:
    """`dtype` is as for `export_model`."""
    if spec.lora and spec.lora.lora_export == "adapter":
        return trained_count(spec) * (dtype or torch.float32).itemsize
    stored = spec.architecture.dtype or spec.text_config.dtype or torch.float32
    if spec.quantisation and all((spec.files.folder / name).is_file() for name in spec.files.weight_names()):
        count = sum(weight.shape.numel() for weight in stored_weights(spec).values())
    else:
        # The files may hold more than the class that is trained, such as a vision tower. In FP8 a weight is a byte.
        count = max(spec.parameter_count, spec.files.weight_bytes() // (1 if spec.quantisation else stored.itemsize))
    return int(count * (dtype or export_dtype(stored, None if spec.lora else spec.dtype)).itemsize)
