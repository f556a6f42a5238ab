"""Qwen2, Qwen3 with its MoE, VL and Omni forms, and the hybrids Qwen3-Next and Qwen3.5."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relax_backends.families import encoders
from relax_backends.families.family import Family, Wrapper
from relax_backends.layers.attention import Attention
from relax_backends.layers.experts import Experts
from relax_backends.layers.mlp import GatedMlp
from relax_backends.layers.norms import RMSNorm, ZeroCenteredRMSNorm
from relax_backends.layers.part import Part
from relax_backends.layers.recurrent import GatedDeltaNet
from relax_backends.layers.routers import Router


class GatedAttention(Attention):
    has_output_gate = True


class Qwen3NextDeltaNet(GatedDeltaNet):
    in_proj_qkvz: nn.Module
    in_proj_ba: nn.Module

    def project(self, hidden: Tensor) -> Sequence[Tensor]:
        """Its two projections are grouped by key head."""
        shape, by_head = self.shape, (self.shape.key_heads, -1)
        sizes = [shape.size] * 2 + [shape.heads // shape.key_heads * shape.value_size] * 2
        *mixed, gate = (
            part.flatten(1) for part in self.in_proj_qkvz(hidden).unflatten(1, by_head).split(sizes, dim=2)
        )
        rate, decay = (part.flatten(1) for part in self.in_proj_ba(hidden).unflatten(1, by_head).chunk(2, dim=2))
        return torch.cat(mixed, dim=1), gate, rate, decay


def _qwen3(model_type: str, prefix: str) -> Family:
    parts = {"Attention": Attention, "MLP": GatedMlp, "RMSNorm": RMSNorm, "TopKRouter": Router, "Experts": Experts}
    return Family(model_type, {prefix + name: part for name, part in parts.items()})


def _hybrid(model_type: str, prefix: str, delta_net: type[Part] = GatedDeltaNet) -> Family:
    own: dict[str, type[Part]] = {
        "Attention": GatedAttention,
        "GatedDeltaNet": delta_net,
        "RMSNorm": ZeroCenteredRMSNorm,
    }
    parts = {**_qwen3(model_type, prefix).parts, **{prefix + name: part for name, part in own.items()}}
    return Family(model_type, parts, refusal=_refusal)


def _refusal(config: Any) -> str | None:
    return None if config.hidden_act in ("silu", "swish") else f"its convolution's activation is {config.hidden_act}"


_IMAGE, _VIDEO = ("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")
_SEES: dict[str, Any] = {
    "encoders": ("model.visual",),
    "inputs": {"image": _IMAGE, "video": _VIDEO},
    "encode": encoders.qwen,
    "positions": "frames",
}

DECLARED = (
    _qwen3("qwen2", "Qwen2"),
    _qwen3("qwen3", "Qwen3"),
    _qwen3("qwen3_moe", "Qwen3Moe"),
    _qwen3("qwen3_vl_text", "Qwen3VLText"),
    _qwen3("qwen3_vl_moe_text", "Qwen3VLMoeText"),
    _qwen3("qwen3_omni_moe_text", "Qwen3OmniMoeThinkerText"),
    _hybrid("qwen3_next", "Qwen3Next", Qwen3NextDeltaNet),
    _hybrid("qwen3_5_text", "Qwen3_5"),
    _hybrid("qwen3_5_moe_text", "Qwen3_5Moe"),
    *(Wrapper(model_type, **_SEES) for model_type in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")),
    Wrapper(
        "qwen3_omni_moe_thinker",
        encoders=("model.visual", "model.audio_tower"),
        inputs={
            "image": _IMAGE,
            "video": (*_VIDEO, "video_second_per_grid"),
            "audio": ("input_features", "feature_attention_mask"),
        },
        encode=encoders.qwen,
        positions="seconds",
    ),
)
