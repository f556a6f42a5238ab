"""Generated tasks, so that a first run needs no dataset. `NAME` trains, and `NAME/heldout` evaluates."""

import io
import random
from collections.abc import Iterator
from itertools import accumulate, combinations_with_replacement, permutations
from typing import Any

from relax_core import InputError, MediaKind, suggest
from relax_rollout.data.locations import BUILTIN

_HELD_OUT = 200
_EMPTY_ROWS = 1000
_IMAGE_TASKS = ("pictures", "pictures/heldout", "pictures/shuffled")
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
_TRAINING_IMAGES, _HELD_OUT_IMAGES = 48, 25

_Layout = dict[tuple[int, int], str]
"""The colour at each row and column."""

# Problems with the same content, such as 12 + 34 and 34 + 12, form a family and land on the same side of the split.
_Family = list[tuple[str, int]]


def _sums() -> Iterator[_Family]:
    for a, b in combinations_with_replacement(range(10, 100), 2):
        yield [(f"What is {x} + {y}?", a + b) for x, y in sorted({(a, b), (b, a)})]


def _last_digits() -> Iterator[_Family]:
    for number in range(1000, 10_000):
        yield [(f"What is the last digit of {number}?", number % 10)]


def _long_sums() -> Iterator[_Family]:
    numbers = random.Random(0).sample(range(100_000, 1_000_000), 10_000)
    for a, b in zip(numbers[::2], numbers[1::2], strict=True):
        yield [(f"What is {a} + {b}?", a + b)]


def _digit_sums() -> Iterator[_Family]:
    """Numbers with the same digits have the same sum, so only one of them is asked about."""
    numbers = {"".join(sorted(str(number))): number for number in random.Random(0).sample(range(10**5, 10**6), 20_000)}
    for digits, number in numbers.items():
        yield [(f"Add up the digits of {number}.", sum(map(int, digits)))]


_TASKS = {"sums": _sums, "long-sums": _long_sums, "last-digit": _last_digits, "digit-sums": _digit_sums}
_WITH_RESPONSES = ("digit-sums/worked", "sums/pairs", "sums/pairs/heldout")
_WORKED_EXAMPLES = 32


def media_keys(location: str) -> dict[MediaKind, str]:
    """The media columns of a built-in task. Empty for any other location."""
    return {"image": "image"} if location in [BUILTIN + name for name in _IMAGE_TASKS] else {}


def generate_rows(name: str) -> list[dict[str, Any]]:
    """Rows with `input` and `label`, or for `empty` a `seed`. They are the same in every run, whatever its seed."""
    names = [task + split for task in (*_TASKS, "empty") for split in ("", "/heldout")]
    names += [*_IMAGE_TASKS, *_WITH_RESPONSES]
    if name not in names:
        raise InputError(f"There is no built-in task '{name}'. {suggest(name, names)}")
    task, _, split = name.partition("/")
    if name in _IMAGE_TASKS:
        return _image_rows(split)
    if split == "worked":
        return list(map(_with_worked_sum, generate_rows(task)[:_WORKED_EXAMPLES]))
    if split.startswith("pairs"):
        return list(map(_with_a_near_miss, generate_rows(task + split.removeprefix("pairs"))))
    if task == "empty":
        seeds = range(_HELD_OUT) if split else range(_HELD_OUT, _HELD_OUT + _EMPTY_ROWS)
        return [{"seed": seed} for seed in seeds]
    rng = random.Random(0)
    families = list(_TASKS[task]())
    rng.shuffle(families)
    if split:
        problems = [rng.choice(family) for family in families[:_HELD_OUT]]
    else:
        problems = [problem for family in families[_HELD_OUT:] for problem in family]
        rng.shuffle(problems)
    return [{"input": question, "label": str(answer)} for question, answer in problems]


def _with_worked_sum(row: dict[str, Any]) -> dict[str, Any]:
    digits = [int(character) for character in row["input"] if character.isdigit()]
    steps = [f"+{digit}={total}" for digit, total in zip(digits[1:], list(accumulate(digits))[1:], strict=True)]
    return row | {"response": f"{digits[0]}{', '.join(steps)}"}


def _with_a_near_miss(row: dict[str, Any]) -> dict[str, Any]:
    """The wrong sum is as long as the right one, and as often above it as below."""
    right = row["label"]
    misses = [wrong for error in (-10, -2, -1, 1, 2, 10) if len(wrong := str(int(right) + error)) == len(right)]
    wrong = random.Random(row["input"]).choice(misses)
    return row | {"chosen": f"It is {right}.", "rejected": f"It is {wrong}."}


def _image_rows(split: str) -> list[dict[str, Any]]:
    """Questions on where four coloured shapes are. No layout repeats, so a held-out one cannot be memorized."""
    count = _HELD_OUT_IMAGES + _TRAINING_IMAGES
    arrangements = random.Random(0).sample(list(permutations(_COLOURS, len(_CELLS))), count)
    rows = []
    for colours in arrangements[:_HELD_OUT_IMAGES] if split else arrangements[_HELD_OUT_IMAGES:]:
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
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (2 * _CELL_PIXELS, 2 * _CELL_PIXELS), "white")
    pen = ImageDraw.Draw(image)
    for cell, colour in layout.items():
        y, x = ((index + 0.5) * _CELL_PIXELS + rng.randint(-12, 12) for index in cell)
        pen.regular_polygon((x, y, rng.randint(36, 50)), n_sides=rng.choice([3, 4, 64]), fill=_COLOURS[colour])
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
