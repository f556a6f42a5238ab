"""Cache keys and rotary positions for token sequences with media placeholders. It uses no tensors."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass

import numpy as np

from relax_backends.model.spec import ModelSpec
from relax_core import Floats, Integers, Media


@dataclass(frozen=True)
class Placement:
    """Row `rows[i]` of a forward pass takes the item's feature `features[i]`."""

    item: Media
    rows: Integers
    features: Integers


def media_problem(spec: ModelSpec, length: int, media: Sequence[Media]) -> str | None:
    """Why the model cannot read these media among `length` tokens, as a phrase such as "has media...", or None."""
    for item in media:
        if refusal := spec.media_refusal(item.kind):
            return f"has media, but {refusal}"
        assert spec.media_family is not None
        if missing := [name for name in spec.media_family.inputs[item.kind] if name not in item.inputs]:
            return f"has media from another model's processor: {spec.name} needs {missing[0]}"
        if not len(item.positions) or item.positions[0] < 0 or item.positions[-1] >= length:
            return f"has media outside its first {length} tokens"
    return None


def token_keys(tokens: Integers, media: Sequence[Media]) -> Integers:
    """`tokens`, with a negative number for each placeholder that encodes its item's digest and its offset.

    Equal prefixes of keys have equal hidden states. A placeholder's id anywhere else is an ordinary token.
    """
    if not media:
        return tokens
    keys = tokens.copy()
    for item in media:
        keys[item.positions] = _first_key(item) + np.arange(len(item.positions))
    return keys


def placements(keys: Integers, media: Iterable[Media]) -> Iterator[Placement]:
    """Find the rows of each distinct item among `keys`, which may be in any order. Absent items are skipped."""
    for item in {item.digest: item for item in media}.values():
        first = _first_key(item)
        rows = np.flatnonzero((keys >= first) & (keys < first + len(item.positions)))
        if len(rows):
            yield Placement(item, rows, keys[rows] - first)


def rotary_positions(spec: ModelSpec, tokens: Sized, media: Sequence[Media]) -> Floats:
    """[axes, tokens], with one axis, or three for time, height and width (M-RoPE, Wang et al., 2024).

    Text and audio advance all axes together. An image or video is a grid, and text resumes after its largest position.
    """
    if spec.media_family is None or spec.media_family.positions == "tokens":
        return np.arange(len(tokens), dtype=np.float32)[None]
    offsets, advances = np.zeros((3, len(tokens))), np.ones(len(tokens))
    for item in media:
        for places, grid in _grids(spec, item):
            offsets[:, places] = grid
            advances[places] = 0
            advances[places[-1]] = grid.max() + 1
    positions: Floats = (advances.cumsum() - advances + offsets).astype(np.float32)
    return positions


def _grids(spec: ModelSpec, item: Media) -> list[tuple[Integers, Floats]]:
    """Each grid's tokens, and their [3, tokens] offsets from its start."""
    assert spec.media_family is not None
    if item.kind == "audio":
        return []
    merged = spec.architecture.vision_config.spatial_merge_size
    frames, height, width = item.inputs[f"{item.kind}_grid_thw"].ravel() // (1, merged, merged)
    if spec.media_family.positions == "frames":
        frame = np.indices((1, height, width), dtype=np.float32).reshape(3, -1)
        return [(places, frame) for places in item.positions.reshape(frames, -1)]
    grid = np.indices((frames, height, width), dtype=np.float32).reshape(3, -1)
    if item.kind == "video":
        grid[0] *= item.inputs["video_second_per_grid"].item() * spec.architecture.position_id_per_seconds
    return [(item.positions, grid)]


def _first_key(item: Media) -> int:
    """62 bits of hash, in a range that leaves room to count up from it."""
    return -(2**63) + (int.from_bytes(hashlib.blake2b(item.digest.encode(), digest_size=8).digest()) >> 2)
