"""From rendered text and files to tokens and `Media`."""

import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from relax_core import InputError, Media, MediaKind
from relax_rollout.data.config import DataConfig
from relax_rollout.media.files import MediaFile, read_file
from relax_rollout.media.processing import ItemProcessor, Processed

_CACHE_BYTES = 512 * 2**20
_KIND_ORDER = ("image", "video", "audio")  # As `get_text_with_replacements` takes them.
_VISION_EXTRA = {"PIL": "pillow", "torchvision": "torchvision", "av": "av"}


class MediaEncoder:
    """Thread-safe. Processed items are kept in an LRU cache, so prompts with the same image share its arrays."""

    def __init__(self, processor: Any, config: DataConfig) -> None:
        if missing := [package for module, package in _VISION_EXTRA.items() if find_spec(module) is None]:
            raise InputError(f"Media need {', '.join(missing)}. Install the `vision` extra of relax-rollout.")
        self._processor = processor
        self._items = ItemProcessor(processor, config.processor_kwargs)
        self.kinds = tuple(self._items.placeholders)
        self._kind_of = {token: kind for kind, token in self._items.placeholders.items()}
        self._placeholder = re.compile("|".join(map(re.escape, self._kind_of)))
        self._placeholder_ids = processor.tokenizer.convert_tokens_to_ids(list(self._kind_of))
        self._lock = threading.Lock()
        self._cache: OrderedDict[str, Processed] = OrderedDict()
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

        ends = np.cumsum([len(self.kinds_in(processed.expansion)) for _, _, processed in prepared], dtype=np.int64)
        places = np.split(np.flatnonzero(np.isin(tokens, self._placeholder_ids)), ends)[:-1]
        return tokens, tuple(
            Media(kind=kind, digest=digest, positions=positions, inputs=processed.inputs, file=file)
            for kind, positions, (file, digest, processed) in zip(kinds, places, prepared, strict=True)
        )

    def _prepare(self, kind: MediaKind, given: MediaFile, number: int) -> tuple[bytes, str, Processed]:
        file = read_file(given)
        digest = self._items.digest(kind, file)
        with self._lock:
            if (processed := self._cache.get(digest)) is not None:
                self._cache.move_to_end(digest)
                return file, digest, processed
        try:
            processed = self._items.process(kind, file)
        except ValueError as error:
            name = given if isinstance(given, Path) else f"{kind} {number}"
            raise InputError(f"{name} {str(error).rstrip('.')}.") from error
        with self._lock:
            if self._cache.setdefault(digest, processed) is processed:
                self._cached_bytes += processed.nbytes
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return file, digest, processed
