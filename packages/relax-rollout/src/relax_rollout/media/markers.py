"""The markers <image>, <video> and <audio>, which say where in a message an item goes, whatever the model."""

import re
from collections.abc import Sequence
from typing import get_args

from relax_core import MediaKind

KINDS: tuple[MediaKind, ...] = get_args(MediaKind)


def as_parts(content: str, kinds: Sequence[MediaKind] = KINDS) -> list[dict[str, str]]:
    """A message's text as content parts, with `{"type": "image"}` for each <image>. Other kinds' markers stay text."""
    pieces = re.split(f"<({'|'.join(kinds)})>", content) if kinds else [content]
    return [
        {"type": piece} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece or not content
    ]
