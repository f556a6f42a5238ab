"""`--num-robots` with several sizes."""

import json
from pathlib import Path

import pytest
import yaml

from runkit import Layer, read_metrics
from swarm_app import serving, train
from swarm_app.layering import compose

MIXED = ("--no-gsp", "--num-robots", 5, 2, 3)
RATES = {f"eval/success_rate_{size}_robots" for size in (2, 3, 5)}


def composed(file=None, **settings):
    return compose(file and Layer(file, "config.yml"), Layer(settings, "command line"))


def test_mixed_teams_train_report_and_resume_exactly(cli, quick, copy_of_run):
    whole = Path(copy_of_run("whole", *MIXED))
    assert yaml.safe_load((whole / "config.yaml").read_text())["num_robots"] == [2, 3, 5]
    assert read_metrics(whole)[-1].keys() >= RATES
    assert cli("report", whole)[0] == 0
    assert "Trajectories" in (whole / "report.html").read_text()
    assert cli(*quick, *MIXED, "--num-steps", 200, "--save", "halves")[0] == 0
    assert cli("--load", "halves", "--num-steps", 400)[0] == 0
    for key in ("eval/return", "train/return"):
        assert read_metrics(Path("halves"))[-1][key] == read_metrics(whole)[-1][key]
    code, _, errors = cli("--load", "halves", "--num-robots", 2, 5)
    assert (code, "trained with [2, 3, 5]" in errors) == (2, True)


def test_mixed_teams_are_evaluated_with_other_sizes(copy_of_run):
    copy_of_run("run", *MIXED)
    for sizes, rates in [(4, set()), ([4, 7], {"eval/success_rate_4_robots", "eval/success_rate_7_robots"})]:
        (row,) = train(load="run", eval_only=True, num_robots=sizes).metrics
        assert {key for key in row if key.endswith("_robots")} == rates
    assert composed(load="run", eval_only=True, simulator="argos").num_robots == 5


def test_mixed_teams_export_the_largest_as_the_task(copy_of_run):
    train(load=copy_of_run("run", *MIXED), export_only=True, export_onnx="policy")
    described = json.loads(Path("policy/policy.json").read_text())
    assert described["robots"] == described["task"]["num_robots"] == 5


def test_mixed_teams_are_described_and_swept(cli, quick):
    assert "transport by 2, 3 or 5 robots" in cli(*quick, *MIXED, "--dry-run")[1]
    assert cli(*quick, *MIXED, "--dry-run", "--grid", '{"num_robots": [4, [2, 3]]}')[0] == 0
    code, _, errors = cli(*quick, "--no-gsp", "--num-worlds", 1, "--dry-run", "--grid", '{"num_robots": [4, [2, 3]]}')
    assert (code, "num_worlds: 1 is too few" in errors) == (2, True)


def test_mixed_teams_get_a_world_each_by_default():
    assert composed(num_robots=[2, 3, 5], num_episodes=8).num_worlds == 3
    assert composed({"exp_name": "theirs", "num_robots": [2, 3]}).num_worlds == 2
    assert composed(num_robots=[6]).model_dump()["num_robots"] == 6


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--num-worlds 2", "num_worlds: 2 is too few for the 3 sizes"),
        ("--num-episodes 2", "num_episodes: 2 is too few"),
        ("--eval-only --baseline random --eval-episodes 2", "eval_episodes: 2 is too few"),
        ("--max-num-robot-failures 2", "below num_robots (2)"),
        ("--simulator argos", "cannot mix team sizes"),
        ("--simulator coppeliasim", "cannot mix team sizes"),
        ("--simulator CartPole-v1", "num_robots has no meaning"),
        ("--num-robots 4 65", "num_robots[1]: should be less than or equal to 64, got 65"),
        ("--num-robots 65", "num_robots: should be less than or equal to 64, got 65"),
    ],
)
def test_mixed_teams_mistakes_are_named(cli, flags, said):
    code, _, errors = cli(*MIXED, "--dry-run", *flags.split())
    assert code == 2
    assert said in errors


def test_mixed_teams_are_not_served(capsys):
    assert serving.main(["--num-robots", "4", "8"]) == 2
    assert "num_robots: should be one number" in capsys.readouterr().err
