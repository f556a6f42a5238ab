from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator, Field, create_model

from runkit import Layer, UsageError, resolve


def complaint(schema, *layers):
    with pytest.raises(UsageError) as caught:
        resolve(schema, *layers)
    return str(caught.value)


def test_layers_later_ones_win(schema):
    config = resolve(schema, Layer({"lr": 1, "steps": 5, "use_kl": True}, "f"), Layer({"lr": 2}, "command line"))
    assert (config.lr, config.steps, config.use_kl) == (2, 5, True)


@pytest.mark.parametrize(
    ("values", "line"),
    [
        ({"stesp": 1}, "f: stesp: unknown key; did you mean steps?"),
        ({"algorithm": "GRPO"}, "f: algorithm: should be 'grpo' or 'reinforce', got 'GRPO'; did you mean grpo?"),
        ({"note": 7}, "f: note: should be a valid string, got 7; put it in quotes"),
        ({"warmup": 99}, "warmup is longer than the run"),
        ({"steps": True}, "f: steps: should be a number, got true"),
        ({"bits": True}, "f: bits: should be a number, got true"),
        ({"betas": [0.5, True]}, "f: betas[1]: should be a number, got true"),
        ({"extra": {"k": False}}, "f: extra.k: should be a number, got false"),
        ({"reward": [{"name": "a", "weight": True}]}, "f: reward[0].weight: should be a number, got true"),
        ({"reward": [{"name": "a", "wieght": 1}]}, "f: reward[0].wieght: unknown key; did you mean weight?"),
        ({"reward": [{}]}, "f: reward[0].name: required"),
        ({"reward": None}, "f: reward: should be a valid string or should be a valid list, got None"),
    ],
)
def test_layers_explain_a_problem_in_one_line(schema, values, line):
    assert complaint(schema, Layer(values, "f")) == line


def test_layers_report_every_problem_at_its_origin(schema):
    text = complaint(schema, Layer({"lr": -1, "steps": 1}, "run.yaml"), Layer({"steps": "x"}, "command line"))
    assert sorted(text.splitlines()) == [
        "command line: steps: should be a valid integer, got 'x'",
        "run.yaml: lr: should be greater than 0, got -1",
    ]


class Course(BaseModel):
    start: Annotated[tuple[float, ...], Field(min_length=1, max_length=2)] = (0,)
    walls: tuple[tuple[float, float], ...] = Field((), description="Each as\n[x, y].")


@pytest.mark.parametrize(
    ("values", "lines"),
    [
        ({"start": []}, ["f: start: should have at least 1 item(s), got []"]),
        ({"start": [1, 2, 3]}, ["f: start: should have at most 2 item(s), got [1, 2, 3]"]),
        ({"walls": [[1, "a"]]}, ["f: walls[0][1]: should be a valid number, got 'a'"]),
        ({"walls": [[1]]}, ["f: walls[0][1]: required", "walls takes: Each as [x, y]."]),
        ({"walls": ["1, 2"]}, ["f: walls[0]: should be a valid list, got '1, 2'", "walls takes: Each as [x, y]."]),
    ],
)
def test_layers_explain_a_list_of_the_wrong_shape(values, lines):
    assert complaint(Course, Layer(values, "f")).splitlines() == lines


def test_layers_do_not_call_a_list_short_because_its_item_is_invalid():
    one_or_more = Annotated[tuple[float, ...], Field(min_length=1), BeforeValidator(lambda given: [given])]
    text = complaint(create_model("Run", friction=one_or_more), Layer({"friction": "20 N"}, "f"))
    assert text == "f: friction: should be a valid number, got '20 N'"


def test_layers_name_the_flag_of_a_required_key():
    assert complaint(create_model("Run", base_model=str)) == "base_model: required; set it with --base-model"
