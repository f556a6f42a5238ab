"""Tiny Qwen3.5 and Mistral models whose sizes all differ, and which up to four ranks can share."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tiny_models import save_tiny_model

DENSE, MOE, MISTRAL = "qwen3_5_text", "qwen3_5_moe_text", "mistral"

_SCRATCH = Path(tempfile.mkdtemp(prefix="family-models-"))
atexit.register(shutil.rmtree, _SCRATCH, ignore_errors=True)

_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_ROTARY = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}


@cache
def folder_of(family, **overrides):
    shape = {} if family == MISTRAL else _QWEN3_5 | {"rope_parameters": dict(_ROTARY)}
    shape |= _EXPERTS if family == MOE else {}
    return with_long_memory(save_tiny_model(Path(tempfile.mkdtemp(dir=_SCRATCH)), family, **shape | overrides))


def with_long_memory(folder):
    """As initialised, most recurrent states fade within a token, which would hide one that is stale or leaked."""
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: torch.linspace(-5, -1, len(each)) for name, each in tensors.items() if name.endswith("A_log")}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
