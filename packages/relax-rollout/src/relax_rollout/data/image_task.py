"""The task `builtin:pictures`: four coloured shapes in a square image, and questions on where they are."""

import io
import random
from collections.abc import Iterator
from itertools import permutations
from typing import Any

from PIL import Image, ImageDraw

_COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 215, 20),
    "purple": (140, 40, 180),
    "black": (15, 15, 15),
}
_CELLS = ((0, 0), (0, 1), (1, 0), (1, 1))
_CELL_PIXELS = 128
# An encoder takes seconds for an image on a CPU, so there are few images, with eight questions each.
_TRAINING, _HELD_OUT = 48, 25

_Layout = dict[tuple[int, int], str]
"""The colour at each row and column."""


def image_rows(split: str) -> list[dict[str, Any]]:
    """No two images have the same colours in the same places, so a held-out one cannot have been memorized."""
    arrangements = random.Random(0).sample(list(permutations(_COLOURS, len(_CELLS))), _HELD_OUT + _TRAINING)
    rows = []
    for colours in arrangements[:_HELD_OUT] if split else arrangements[_HELD_OUT:]:
        layout, rng = dict(zip(_CELLS, colours, strict=True)), random.Random(" ".join(colours))
        image = _draw(layout, rng)
        for question, answer in _questions(layout, rng):
            rows.append({"input": f"<image>{question} Answer with one word.", "label": answer, "image": image})
    if split == "shuffled":
        images = random.Random(0).sample([row["image"] for row in rows], len(rows))
        rows = [row | {"image": image} for row, image in zip(rows, images, strict=True)]
    return rows


def _questions(layout: _Layout, rng: random.Random) -> Iterator[tuple[str, str]]:
    for (row, column), colour in layout.items():
        yield f"What color is the shape {'above' if row else 'below'} the {colour} one?", layout[1 - row, column]
        if rng.random() < 0.5:
            yield f"Is the {colour} shape on the left or the right?", "right" if column else "left"
        else:
            yield f"Is the {colour} shape at the top or the bottom?", "bottom" if row else "top"


def _draw(layout: _Layout, rng: random.Random) -> bytes:
    image = Image.new("RGB", (2 * _CELL_PIXELS, 2 * _CELL_PIXELS), "white")
    pen = ImageDraw.Draw(image)
    for cell, colour in layout.items():
        y, x = ((index + 0.5) * _CELL_PIXELS + rng.randint(-12, 12) for index in cell)
        pen.regular_polygon((x, y, rng.randint(36, 50)), n_sides=rng.choice([3, 4, 64]), fill=_COLOURS[colour])
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
