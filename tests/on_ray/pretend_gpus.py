"""A plugin that notes which GPUs a process may see, and then has it compute on the CPU."""

import os
from pathlib import Path

import torch

from relax_backends.model import spec


def choose_device(config):
    (Path(__file__).parent / f"gpus-{os.getpid()}").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
    return torch.device("cpu")


spec.choose_device = choose_device
