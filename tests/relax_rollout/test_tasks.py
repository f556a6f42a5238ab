import re

import pytest

from relax_core import InputError
from relax_rollout.data.tasks import generate_rows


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
