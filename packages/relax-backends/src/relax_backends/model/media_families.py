"""The multimodal models that can be given media, and where each keeps its parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from relax_core import MediaKind


@dataclass(frozen=True)
class MediaFamily:
    inputs: Mapping[MediaKind, tuple[str, ...]]
    """The kinds of media that it reads, each with the processor's outputs that it needs."""
    language_model: str
    encoders: tuple[str, ...]
    """This and `language_model` are submodules' names, and so prefixes of parameters' names."""
    positions: Literal["tokens", "frames", "seconds"]
    """Rotary positions count tokens, or are M-RoPE, with a video as separate frames or on a time axis in seconds."""


_IMAGE, _VIDEO = ("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")
_QWEN3_VL = MediaFamily({"image": _IMAGE, "video": _VIDEO}, "model.language_model", ("model.visual",), "frames")
_QWEN3_OMNI = MediaFamily(
    {
        "image": _IMAGE,
        "video": (*_VIDEO, "video_second_per_grid"),
        "audio": ("input_features", "feature_attention_mask"),
    },
    "model.language_model",
    ("model.visual", "model.audio_tower"),
    "seconds",
)
_SMOLVLM = MediaFamily(
    {"image": ("pixel_values",)}, "model.text_model", ("model.vision_model", "model.connector"), "tokens"
)

MEDIA_FAMILIES = {
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen3_omni_moe_thinker": _QWEN3_OMNI,
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
}
"""By `model_type`."""
