"""The task `builtin:pictures`: four coloured shapes, and the colour of the one in a named corner."""

import io
import random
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
_CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
_CELL = 128
# An encoder takes seconds for a picture on a CPU, so there are few, with a question for each corner.
_TRAINING, _HELD_OUT = 40, 25


def picture_rows(split: str) -> list[dict[str, Any]]:
    """No two pictures have the same colours in the same corners, so a held-out one cannot be known by heart."""
    rng = random.Random(0)
    layouts = rng.sample(list(permutations(_COLOURS, len(_CORNERS))), _HELD_OUT + _TRAINING)
    rows = []
    for colours in layouts[:_HELD_OUT] if split else layouts[_HELD_OUT:]:
        image = _draw(colours, rng)
        for corner, colour in zip(_CORNERS, colours, strict=True):
            rows.append({"input": f"<image>What color is the {corner} shape?", "label": colour, "image": image})
    if not split:
        rng.shuffle(rows)
    elif split == "shuffled":
        images = rng.sample([row["image"] for row in rows], len(rows))
        rows = [row | {"image": image} for row, image in zip(rows, images, strict=True)]
    return rows


def _draw(colours: tuple[str, ...], rng: random.Random) -> bytes:
    image = Image.new("RGB", (2 * _CELL, 2 * _CELL), "white")
    pen = ImageDraw.Draw(image)
    for (column, row), colour in zip(_CORNERS.values(), colours, strict=True):
        centre = [(cell + 0.5) * _CELL + rng.randint(-12, 12) for cell in (column, row)]
        sides = rng.choice([3, 4, 64])
        pen.regular_polygon((centre[0], centre[1], rng.randint(36, 50)), sides, fill=_COLOURS[colour])
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
