"""From a trainer's checkpoint to a folder that transformers loads."""

from dataclasses import replace
from pathlib import Path

import torch

from relax_backends.model.policy import Policy
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.checkpoint import Checkpoint


def export_model(spec: ModelSpec, checkpoint: Path, directory: Path) -> None:
    """Write the master weights. They stay float32, as bfloat16 would round most of RL's small changes away."""
    policy = Policy(replace(spec, device=torch.device("cpu"), dtype=torch.float32))
    saved = Checkpoint(checkpoint)
    saved.check_fits(spec, policy.shapes)
    policy.load_weights(saved.weights())
    policy.module.save_pretrained(directory)
    (spec.processor or spec.tokenizer).save_pretrained(directory)
