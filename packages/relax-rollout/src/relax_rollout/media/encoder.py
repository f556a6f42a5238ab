"""From rendered text and files to tokens and `Media`. The model's own processor runs on one item at a time."""

import hashlib
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relax_core import InputError, Media, MediaKind, suggest
from relax_rollout.data.config import DataConfig
from relax_rollout.media.files import MediaFile, read_file

_CACHE_BYTES = 512 * 2**20
_KIND_ORDER = ("image", "video", "audio")  # As `get_text_with_replacements` takes them.
_VISION_EXTRA = {"PIL": "pillow", "torchvision": "torchvision", "av": "av"}
_PARTS: dict[MediaKind, str] = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
_SECTIONS: dict[str, MediaKind] = {"images_kwargs": "image", "videos_kwargs": "video"}
# These set the format of the arrays, which the engine and trainer rely on, so the user may not change them.
_RESERVED = {"return_tensors", "return_metadata", "return_row_col_info", "video_metadata", "do_sample_frames"}
_RESERVED |= {"device", "data_format", "input_data_format"}
_TEXT_OUTPUTS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets"}
# Qwen3-Omni has no default frame rate. Without one it would take every frame, and time them a second apart.
_DEFAULT_FPS = 1


class _Processed(NamedTuple):
    kind: MediaKind
    expansion: str
    """The text that takes the place of the item's placeholder."""
    inputs: dict[str, NDArray[Any]]
    nbytes: int


class MediaEncoder:
    """Thread-safe. Processed items are kept in an LRU cache, so prompts with the same image share its arrays."""

    def __init__(self, processor: Any, config: DataConfig) -> None:
        if missing := [package for module, package in _VISION_EXTRA.items() if find_spec(module) is None]:
            raise InputError(f"Media need {', '.join(missing)}. Install the `vision` extra of relax-rollout.")
        self._processor = processor
        parts: dict[MediaKind, Any] = {kind: getattr(processor, name, None) for kind, name in _PARTS.items()}
        self._token_of: dict[MediaKind, str] = {
            kind: str(token)
            for kind, part in parts.items()
            if part is not None and (token := getattr(processor, f"{kind}_token", None))
        }
        """For each kind that the model takes, the token that stands for an item of it."""
        self._settings = _settings_by_kind(config.processor_kwargs, {kind: parts[kind] for kind in self._token_of})
        self._salts = {
            kind: json.dumps([kind, parts[kind].to_json_string(), own], sort_keys=True, default=str).encode()
            for kind, own in self._settings.items()
        }
        self.kinds = tuple(self._token_of)
        # Gemma's placeholder expands to a run of another token, which is the one that features replace.
        self._feature_token_of = {
            kind: str(getattr(processor.tokenizer, f"{kind}_token", None) or token)
            for kind, token in self._token_of.items()
        }
        self._kind_of = {token: kind for kind, token in (*self._token_of.items(), *self._feature_token_of.items())}
        self._placeholder = re.compile("|".join(map(re.escape, self._kind_of)))
        self._feature_ids = processor.tokenizer.convert_tokens_to_ids(list(self._feature_token_of.values()))
        self._lock = threading.Lock()
        self._cache: OrderedDict[str, _Processed] = OrderedDict()
        self._cached_bytes = 0

    def kinds_in(self, text: str) -> list[MediaKind]:
        """The kind of each of the model's placeholders in a rendered text, in order."""
        return [self._kind_of[token] for token in self._placeholder.findall(text)]

    def encode(self, text: str, items: Sequence[tuple[MediaKind, MediaFile]]) -> tuple[list[int], tuple[Media, ...]]:
        """Tokenize what the chat template rendered, with each placeholder expanded for its item.

        `items` are in the order of the placeholders. No special tokens are added. Raises `InputError` for a file
        that cannot be used, and for placeholders that do not match the items.
        """
        kinds = [kind for kind, _ in items]
        if unknown := set(kinds) - set(self.kinds):
            raise InputError(f"the model takes no {min(unknown)}, only {' and '.join(self.kinds)}.")
        if (found := self.kinds_in(text)) != kinds:
            raise InputError(f"the text has the model's placeholders for {found}, but the files given are {kinds}.")
        prepared = [self._prepare(kind, file, kinds[: at + 1].count(kind)) for at, (kind, file) in enumerate(items)]
        expansions = [[each.expansion for *_, each in prepared if each.kind == kind] for kind in _KIND_ORDER]
        # Tokenized whole, as an expansion may begin with plain text that merges with what comes before it.
        [expanded], _ = self._processor.get_text_with_replacements([text], *expansions)
        tokens = self._processor.tokenizer(expanded, add_special_tokens=False, verbose=False)["input_ids"]

        counts = [each.expansion.count(self._feature_token_of[each.kind]) for *_, each in prepared]
        places = np.split(np.flatnonzero(np.isin(tokens, self._feature_ids)), np.cumsum(counts, dtype=np.int64))[:-1]
        return tokens, tuple(
            Media(kind=kind, digest=digest, positions=positions, inputs=processed.inputs, file=file)
            for kind, positions, (file, digest, processed) in zip(kinds, places, prepared, strict=True)
        )

    def _prepare(self, kind: MediaKind, given: MediaFile, number: int) -> tuple[bytes, str, _Processed]:
        file = read_file(given)
        hasher = hashlib.sha256(self._salts[kind])
        hasher.update(file)
        digest = hasher.hexdigest()
        with self._lock:
            if (processed := self._cache.get(digest)) is not None:
                self._cache.move_to_end(digest)
                return file, digest, processed
        try:
            processed = self._process(kind, file)
        except ValueError as error:
            name = given if isinstance(given, Path) else f"{kind} {number}"
            raise InputError(f"{name} {str(error).rstrip('.')}.") from error
        with self._lock:
            if self._cache.setdefault(digest, processed) is processed:
                self._cached_bytes += processed.nbytes
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return file, digest, processed

    def _process(self, kind: MediaKind, file: bytes) -> _Processed:
        """Raises `ValueError` with a clause that says what is wrong with the file."""
        try:
            arguments = self._decoded(kind, file)
        except Exception as error:  # Decoders meet damaged files with errors of every kind.
            raise ValueError(f"cannot be read as {kind}: {getattr(error, 'strerror', None) or error}") from error
        try:
            outputs = self._processor(
                text=[self._token_of[kind]], return_tensors="pt", return_text_replacement_offsets=True, **arguments
            )
        except Exception as error:
            hint = " (check processor_kwargs)" if self._settings[kind] else ""
            raise ValueError(f"is refused by the model's processor{hint}: {error}") from error
        [[placed]] = outputs["text_replacement_offsets"]
        inputs = {name: np.asarray(value) for name, value in outputs.items() if name not in _TEXT_OUTPUTS}
        return _Processed(kind, placed["replacement"], inputs, sum(array.nbytes for array in inputs.values()))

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
