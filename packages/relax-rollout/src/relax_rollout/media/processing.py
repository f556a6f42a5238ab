"""Runs a model's own processor on one item at a time."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relax_core import InputError, MediaKind, suggest

_PARTS: dict[MediaKind, str] = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
_SECTIONS: dict[str, MediaKind] = {"images_kwargs": "image", "videos_kwargs": "video"}
# These set the format of the arrays, which the engine and trainer rely on, so the user may not change them.
_RESERVED = {"return_tensors", "return_metadata", "return_row_col_info", "video_metadata", "do_sample_frames"}
_RESERVED |= {"device", "data_format", "input_data_format"}
_TEXT_OUTPUTS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets"}
# Qwen3-Omni has no default frame rate. Without one it would take every frame, and time them a second apart.
_DEFAULT_FPS = 1


class Processed(NamedTuple):
    kind: MediaKind
    expansion: str
    """The text that takes the place of the item's placeholder."""
    inputs: dict[str, NDArray[Any]]
    nbytes: int


class ItemProcessor:
    """`placeholders` has the kinds that the model takes, each with the token that stands for an item of it."""

    def __init__(self, processor: Any, settings: Mapping[str, Any]) -> None:
        self._processor = processor
        parts: dict[MediaKind, Any] = {kind: getattr(processor, name, None) for kind, name in _PARTS.items()}
        self.placeholders: dict[MediaKind, str] = {
            kind: str(token)
            for kind, part in parts.items()
            if part is not None and (token := getattr(processor, f"{kind}_token", None))
        }
        self._settings = _settings_by_kind(settings, {kind: parts[kind] for kind in self.placeholders})
        self._salts = {
            kind: json.dumps([kind, parts[kind].to_json_string(), own], sort_keys=True, default=str).encode()
            for kind, own in self._settings.items()
        }

    def digest(self, kind: MediaKind, file: bytes) -> str:
        digest = hashlib.sha256(self._salts[kind])
        digest.update(file)
        return digest.hexdigest()

    def process(self, kind: MediaKind, file: bytes) -> Processed:
        """Raises `ValueError` with a clause that says what is wrong with the file."""
        try:
            arguments = self._decoded(kind, file)
        except Exception as error:  # Decoders meet damaged files with errors of every kind.
            raise ValueError(f"cannot be read as {kind}: {getattr(error, 'strerror', None) or error}") from error
        try:
            outputs = self._processor(
                text=[self.placeholders[kind]], return_tensors="pt", return_text_replacement_offsets=True, **arguments
            )
        except Exception as error:
            hint = " (check processor_kwargs)" if self._settings[kind] else ""
            raise ValueError(f"is refused by the model's processor{hint}: {error}") from error
        [[placed]] = outputs["text_replacement_offsets"]
        inputs = {name: np.asarray(value) for name, value in outputs.items() if name not in _TEXT_OUTPUTS}
        return Processed(kind, placed["replacement"], inputs, sum(array.nbytes for array in inputs.values()))

    def _decoded(self, kind: MediaKind, file: bytes) -> dict[str, Any]:
        from transformers.video_utils import VideoMetadata

        from relax_rollout.media.decoding import decode_audio, decode_image, decode_video

        settings = dict(self._settings[kind])
        if kind == "image":
            return {"images": [decode_image(file)], "images_kwargs": settings}
        if kind == "audio":
            return {"audio": [decode_audio(file, self._processor.feature_extractor.sampling_rate)]}
        # Frames are chosen before they are decoded, so that the others never take up memory.
        videos = self._processor.video_processor
        if not settings.get("num_frames"):
            settings.setdefault("fps", videos.fps or _DEFAULT_FPS)
        frames, metadata = decode_video(file, lambda known: videos.sample_frames(VideoMetadata(**known), **settings))
        if settings.pop("num_frames", None):
            settings["fps"] = len(frames) / metadata["duration"]
        settings |= {"do_sample_frames": False, "video_metadata": [VideoMetadata(**metadata)]}
        return {"videos": [frames], "videos_kwargs": settings}


def _settings_by_kind(settings: Mapping[str, Any], parts: Mapping[MediaKind, Any]) -> dict[MediaKind, dict[str, Any]]:
    """A processor only logs a name that it does not know, so names are checked here."""
    sections = {name: kind for name, kind in _SECTIONS.items() if kind in parts}
    valid = {kind: set(parts[kind].valid_kwargs.__annotations__) - _RESERVED for kind in sections.values()}
    _check_names(settings, set(sections).union(*valid.values()), "processor_kwargs")
    chosen = {kind: {key: settings[key] for key in valid.get(kind, set()) & settings.keys()} for kind in parts}
    for name, kind in sections.items():
        if not isinstance(section := settings.get(name, {}), Mapping):
            raise InputError(f"processor_kwargs: '{name}' must be a mapping of settings.")
        _check_names(section, valid[kind], f"processor_kwargs.{name}")
        chosen[kind] |= section
    return chosen


def _check_names(settings: Mapping[str, Any], valid: set[str], where: str) -> None:
    if unknown := sorted(settings.keys() - valid):
        raise InputError(f"{where}: '{unknown[0]}' cannot be set for this model. {suggest(unknown[0], valid)}")
