import io
import re

import pytest
from PIL import Image

from relax_core import InputError
from relax_rollout.data.tasks import _COLOURS, generate_rows


def numbers(row):
    return tuple(sorted(map(int, re.findall(r"\d+", row["input"]))))


@pytest.mark.parametrize(
    ("task", "solve"), [("sums", sum), ("long-sums", sum), ("last-digit", lambda found: str(found[0])[-1])]
)
def test_tasks_are_labelled_right_and_hold_out_whole_problems(task, solve):
    train, heldout = generate_rows(task), generate_rows(f"{task}/heldout")
    assert all(row["label"] == str(solve(numbers(row))) for row in train + heldout)
    assert len(set(map(numbers, heldout))) == 200
    assert not set(map(numbers, heldout)) & set(map(numbers, train))


def test_tasks_unknown_name_offers_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'sums'"):
        generate_rows("sum")


def seen_answer(row):
    """The answer as the image's pixels give it."""
    image = Image.open(io.BytesIO(row["image"]))
    names = {value: name for name, value in _COLOURS.items()}
    centres = {(y, x): (64 + 128 * x, 64 + 128 * y) for y in (0, 1) for x in (0, 1)}
    # A shape always covers part of the square around its cell's centre.
    grid = {
        cell: next(
            names[value] for _, value in image.crop((x - 16, y - 16, x + 16, y + 16)).getcolors() if value in names
        )
        for cell, (x, y) in centres.items()
    }
    y, x = next((cell for cell, colour in grid.items() if f"the {colour} " in row["input"]), (None, None))
    if y is None:
        return None
    if "color" in row["input"]:
        return grid.get((y - 1 if "above" in row["input"] else y + 1, x))
    return ("left", "right")[x] if "left" in row["input"] else ("top", "bottom")[y]


def test_tasks_images_are_labelled_right_held_out_and_shuffled():
    train, heldout, shuffled = (generate_rows(f"pictures{split}") for split in ("", "/heldout", "/shuffled"))
    assert all(row["label"] == seen_answer(row) for row in train + heldout)
    assert not {row["image"] for row in train} & {row["image"] for row in heldout}
    assert [(row["input"], row["label"]) for row in shuffled] == [(row["input"], row["label"]) for row in heldout]
    assert sorted(row["image"] for row in shuffled) == sorted(row["image"] for row in heldout)
    assert sum(row["label"] == seen_answer(row) for row in shuffled) < 0.35 * len(shuffled)
