"""From a trainer's checkpoint to weights that others load."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from relax_backends.library_errors import writing
from relax_backends.model.adapters import merged_matrices, save_adapter
from relax_backends.model.body import load_module
from relax_backends.model.policy import Policy
from relax_backends.model.saving import save_model
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.checkpoint import Checkpoint


def export_model(spec: ModelSpec, checkpoint: Path, directory: Path) -> None:
    """Write what a trainer saved in `checkpoint` as a Hugging Face model, or as a peft adapter.

    The weights stay float32, as bfloat16 would round most of RL's small changes away.
    """
    if spec.lora and spec.lora.lora_export == "adapter":
        adapters = _saved_adapters(spec, checkpoint)
        with writing(directory):
            save_adapter(spec, adapters, directory)
            (spec.processor or spec.tokenizer).save_pretrained(directory)
        return
    spec = replace(spec, device=torch.device("cpu"), dtype=torch.float32)
    policy = Policy(replace(spec, lora=None))
    if spec.lora:
        policy.load_weights(merged_matrices(spec, policy.module, _saved_adapters(spec, checkpoint)))
    else:
        saved = Checkpoint(checkpoint)
        weights = saved.weights()
        saved.check_fits(spec, policy.shapes)
        policy.load_weights(weights)
    with writing(directory):
        save_model(spec, policy.module, directory)


def merged_weights(spec: ModelSpec, checkpoint: Path) -> Iterator[tuple[str, Tensor]]:
    """`TorchTrainer.merged_weights` as it was at a checkpoint. The base model is loaded on the host."""
    adapters = _saved_adapters(spec, checkpoint)
    return merged_matrices(spec, load_module(spec, spec.dtype), adapters)


def _saved_adapters(spec: ModelSpec, checkpoint: Path) -> dict[str, Tensor]:
    saved = Checkpoint(checkpoint)
    adapters = saved.weights()
    saved.check_settings(spec)
    return dict(adapters)
