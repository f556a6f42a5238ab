"""Generated tasks, so that a first run needs no dataset. `NAME` trains, and `NAME/heldout` evaluates."""

import random
from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import Any

from relax_core import InputError, MediaKind, suggest
from relax_rollout.data.locations import BUILTIN

_HELD_OUT = 200
_EMPTY_ROWS = 1000
_IMAGE_TASKS = ("pictures", "pictures/heldout", "pictures/shuffled")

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


_TASKS = {"sums": _sums, "long-sums": _long_sums, "last-digit": _last_digits}


def media_keys(location: str) -> dict[MediaKind, str]:
    """The media columns of a built-in task. Empty for any other location."""
    return {"image": "image"} if location in [BUILTIN + name for name in _IMAGE_TASKS] else {}


def generate_rows(name: str) -> list[dict[str, Any]]:
    """Rows with `input` and `label`, or for `empty` a `seed`. They are the same in every run, whatever its seed."""
    names = [task + split for task in (*_TASKS, "empty") for split in ("", "/heldout")] + list(_IMAGE_TASKS)
    if name not in names:
        raise InputError(f"There is no built-in task '{name}'. {suggest(name, names)}")
    task, _, split = name.partition("/")
    if name in _IMAGE_TASKS:
        from relax_rollout.data.image_task import image_rows

        return image_rows(split)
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
