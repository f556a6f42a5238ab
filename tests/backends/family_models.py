"""Tiny Qwen3.5 and Mistral models, alone and as their vision wrappers are published."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from backends.media_rows import SCRATCH, model_folder, with_experts
from tiny_models import save_tiny_model

DENSE, MOE, MISTRAL = "qwen3_5_text", "qwen3_5_moe_text", "mistral"

# Four ranks can share it, and its rotary embedding is not the default one.
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 6,
    "shared_expert_intermediate_size": 24,
}
_ROTARY = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}


@cache
def folder_of(family, **overrides):
    shape = {} if family == MISTRAL else _QWEN3_5 | {"rope_parameters": dict(_ROTARY)}
    if family == MOE:  # Four random layers with experts amplify float32's rounding to 1e-4.
        shape |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return save_tiny_model(Path(tempfile.mkdtemp(dir=SCRATCH)), family, **shape | overrides)


@cache
def qwen3_5_with_experts():
    """Its files hold each layer's experts in one tensor, and a layer for multi-token prediction that nothing reads."""
    folder, model = with_experts(
        "qwen3_5", without=["intermediate_size"], moe_intermediate_size=16, shared_expert_intermediate_size=24
    )
    dense, random = load_file(model_folder("qwen3_5") / "model.safetensors"), torch.Generator().manual_seed(0)
    tensors = {
        name: dense.get(name, 0.25 * torch.randn(each.shape, generator=random))
        for name, each in model.state_dict().items()
    }
    save_file(tensors | {"mtp.fc.weight": torch.ones(32, 64)}, folder / "model.safetensors", {"format": "pt"})
    return folder


@cache
def mistral3_with_a_head():
    """Its config says that the head is tied, as it does by default. It has a sliding window too."""
    folder = shutil.copytree(model_folder("mistral3", sliding_window=6), SCRATCH / "mistral3_with_a_head")
    tensors = load_file(folder / "model.safetensors")
    head = tensors["language_model.model.embed_tokens.weight"].flip(0)
    save_file(tensors | {"language_model.lm_head.weight": head}, folder / "model.safetensors", {"format": "pt"})
    return folder


WRAPPERS = {
    "qwen3_5_moe": ("qwen3_5", qwen3_5_with_experts),
    "mistral3_with_a_head": ("mistral3", mistral3_with_a_head),
}
"""Each has the family whose prompts it reads, and a function that gives its folder."""
