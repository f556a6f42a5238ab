"""Disk size estimates for checkpoints and exports, computed without loading weights."""

import torch

from relax_backends.config import TrainerConfig
from relax_backends.memory import trained_count, untied_head_count
from relax_backends.model.saving import export_dtype
from relax_backends.model.spec import ModelSpec


def checkpoint_bytes(spec: ModelSpec, trainer: TrainerConfig, critic: ModelSpec | None = None) -> int:
    """The size of the float32 trained weights and their optimizer state, which is the same for every backend."""
    trained = trained_count(spec)
    if critic:
        value_head = critic.text_config.hidden_size + 1
        trained += trained_count(critic) + value_head - (0 if critic.lora else untied_head_count(critic))
    return trained * 4 * (3 if trainer.optimizer == "adam" else 1)


def export_bytes(spec: ModelSpec, dtype: torch.dtype | None = None) -> int:
    """`dtype` is as for `export_model`."""
    if spec.lora and spec.lora.lora_export == "adapter":
        return trained_count(spec) * (dtype or torch.float32).itemsize
    stored = spec.architecture.dtype or spec.text_config.dtype or torch.float32
    # The files may hold more than the class that is trained, such as a vision tower.
    count = max(spec.parameter_count, spec.files.weight_bytes() // stored.itemsize)
    return int(count * (dtype or export_dtype(stored, None if spec.lora else spec.dtype)).itemsize)
