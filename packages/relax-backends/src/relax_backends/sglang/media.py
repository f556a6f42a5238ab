"""Serialises a request's preprocessed media and rotary positions for `inside/relax_media`."""

import base64
import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relax_backends.model.media_tokens import rotary_positions
from relax_backends.model.spec import ModelSpec
from relax_core import Media

_PREFIX = "relax:"
NO_MEDIA = {"image_data": [_PREFIX + json.dumps({"items": []})]}
"""A server that was not started by our launcher refuses this."""


def position_problem(spec: ModelSpec, tokens: int, media: Sequence[Media]) -> str | None:
    """Why these positions do not fit SGLang's rotary table, as a phrase such as "has a video...", or None."""
    positions = rotary_positions(spec, range(tokens), media)
    if np.abs(positions - positions.round()).max() > 1e-3:
        rate = spec.architecture.position_id_per_seconds * spec.architecture.vision_config.temporal_patch_size
        return f"has a video whose frames fall between SGLang's whole positions. Use an fps that divides {rate}"
    if positions.max() >= spec.context_length:
        return f"has a video that may take its positions past the model's context of {spec.context_length}"
    return None


def media_fields(spec: ModelSpec, tokens: Sequence[int], media: Sequence[Media], weights_id: str) -> dict[str, Any]:
    """What to add to the body of a request for `tokens`.

    SGLang keys cached prefixes and features by an item's identity, and keeps the features when the weights change.
    So the identity covers both the item and the weights.
    """
    if not media:
        return {}
    assert spec.media_family is not None
    # The schemas of SGLang and its router let only strings through. The first describes the arrays that follow it.
    blobs: list[str] = []

    def add_blob(dtype: str, shape: list[int], data: str) -> dict[str, Any]:
        blobs.append(data)
        return {"dtype": dtype, "shape": shape, "blob": len(blobs)}

    items = [
        {
            "kind": item.kind,
            "identity": hashlib.sha256(f"{weights_id} {item.digest}".encode()).hexdigest(),
            "spans": [[int(run[0]), int(run[-1])] for run in _runs(item)],
            "inputs": {key: add_blob(*_input(item, key, spec.dtype)) for key in spec.media_family.inputs[item.kind]},
        }
        for item in sorted(media, key=lambda item: item.positions[0])
    ]
    positions = torch.from_numpy(rotary_positions(spec, tokens, media)).round().long()
    description = json.dumps({"items": items, "positions": add_blob(*_encode(positions))})
    return {"image_data": [_PREFIX + description, *blobs]}


def _runs(item: Media) -> list[Any]:
    return np.split(item.positions, np.flatnonzero(np.diff(item.positions) > 1) + 1)


@lru_cache(maxsize=32)  # A group's requests arrive together, and share their media.
def _input(item: Media, name: str, dtype: torch.dtype) -> tuple[str, list[int], str]:
    tensor = torch.tensor(item.inputs[name])
    return _encode(tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _encode(tensor: Tensor) -> tuple[str, list[int], str]:
    data = base64.b64encode(tensor.reshape(-1).view(torch.uint8).numpy().data).decode()
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), data
