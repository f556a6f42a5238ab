"""How each wrapper's encoders turn one item into features. Each function is an `Encode`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from relax_core import MediaKind


def qwen(model: Any, kind: MediaKind, inputs: Mapping[str, Tensor]) -> Tensor:
    if kind == "audio":
        spectrum, frames = inputs["input_features"], inputs["feature_attention_mask"]
        output = model.audio_tower(spectrum[0][:, frames[0].bool()], feature_lens=frames.sum(1))
        return torch.stack([output.last_hidden_state])
    patches = inputs["pixel_values" if kind == "image" else "pixel_values_videos"]
    output = model.visual(patches, grid_thw=inputs[f"{kind}_grid_thw"].view(1, 3))
    return torch.stack([output.pooler_output, *output.get("deepstack_features", ())])


def smolvlm(model: Any, kind: MediaKind, inputs: Mapping[str, Tensor]) -> Tensor:
    tower, mask = model.vision_model, inputs.get("pixel_attention_mask")
    if mask is not None:
        mask = None if mask.all() else functional.max_pool2d(mask.flatten(0, -3).float(), tower.patch_size).bool()
    hidden = tower(pixel_values=inputs["pixel_values"].flatten(0, -4), patch_attention_mask=mask).last_hidden_state
    features: Tensor = model.connector(hidden).flatten(0, 1)[None]
    return features


def gemma3(model: Any, kind: MediaKind, inputs: Mapping[str, Tensor]) -> Tensor:
    hidden = model.vision_tower(pixel_values=inputs["pixel_values"]).last_hidden_state
    features: Tensor = model.multi_modal_projector(hidden).flatten(0, 1)[None]
    return features


def mistral3(model: Any, kind: MediaKind, inputs: Mapping[str, Tensor]) -> Tensor:
    projector, sizes = model.multi_modal_projector, inputs["image_sizes"]
    states = model.vision_tower(inputs["pixel_values"], image_sizes=sizes, output_hidden_states=True).hidden_states
    chosen = projector.patch_merger.config.vision_feature_layer
    hidden = torch.cat([states[layer] for layer in ([chosen] if isinstance(chosen, int) else chosen)], dim=-1)
    features: Tensor = projector(hidden[0], sizes)[None]
    return features
