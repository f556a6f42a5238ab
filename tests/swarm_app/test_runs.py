import json
import os
import re
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file

from gsp_agents import evaluator
from runkit import Checkpoints, read_config, read_metrics
from swarm_app import train

ROOT = Path(__file__).parents[2]
APP = [sys.executable, str(ROOT / "apps" / "train_swarm.py")]
HARD = "--num-obstacles 2 --use-gate --gate-curriculum 1 --max-num-robot-failures 2 --chance-failure 1".split()  # noqa: SIM905
REAL = ["--payload-shape", "random", "--payload-mass", 50, 150, "--bearing-noise", 2, "--message-loss", 0.3]
REAL += ["--message-delay", 2, "--gsp-horizon", 3]


def outcome(run):
    """All that a run leaves, but for its timings."""
    checkpoints = Checkpoints(run)
    directory, _ = checkpoints.read(checkpoints.steps()[-1])
    rows = [
        {key: value for key, value in row.items() if key != "seconds" and not key.startswith("perf/")}
        for row in read_metrics(run)
    ]
    return rows, {file.name: load_file(file) for file in directory.glob("*.safetensors")}


def test_run_writes_its_folder(cli, quick):
    # Barely trained, a discrete policy may stand still, and a payload that never turns has no R².
    assert (
        cli(*quick, "--learning-scheme", "TD3", "--num-obstacles", 2, "--max-ticks", 1500, "--save", "<b>run")[0] == 0
    )
    run = Path("<b>run")
    rows = read_metrics(run)
    assert [row["step"] for row in rows] == [0, 100, 200, 300, 400]
    assert [row["step"] for row in rows if "eval/success_rate" in row] == [0, 200, 400]
    assert {"eval/return", "gsp/r2", "gsp/r2_previous_tick", "perf/robot_steps_per_second"} <= rows[-1].keys()
    assert list((run / "tensorboard").iterdir())
    assert {path.suffix for path in (run / "checkpoints").glob("*/*")} == {".safetensors", ".json"}

    page = (run / "report.html").read_text()
    assert not re.search("<script|<b>run|https?:", page)
    assert "scripted" in page
    scenes = [ElementTree.fromstring(svg) for svg in re.findall('<svg viewBox="-10.*?</svg>', page, re.DOTALL)]
    assert len(scenes) == 1 + 3
    motions = [motion.get("values").split(";") for motion in scenes[0].iter("animateTransform")]
    assert len(motions) == 2 + 4
    assert len(set(motions[0])) > 1


def test_run_draws_a_polygon_given_as_a_flag(cli, quick):
    assert cli(*quick, "--payload-shape", "[[0.6, 0], [-0.4, 0.5], [-0.4, -0.5]]", "--save", "run")[0] == 0
    assert '<polygon points="0.60,0.00 -0.40,0.50 -0.40,-0.50"' in Path("run/report.html").read_text()


def test_run_is_repeated_by_its_config(cli, copy_of_run):
    copy_of_run("first")
    assert cli("--config", "first/config.yaml", "--save", "second")[0] == 0
    np.testing.assert_equal(outcome("second"), outcome("first"))
    cli("--config", "first/config.yaml", "--save", "third", "--seed", 1)
    assert outcome("third")[0] != outcome("first")[0]


@pytest.mark.parametrize(
    "flags",
    [
        [*HARD, "--max-ticks", 700, "--priority-exponent", 0.6, "--attention", "--neighbors"],
        ["--learning-scheme", "RDDPG", "--recurrent", "--gsp-training", "ddpg"],
        ["--learning-scheme", "TD3", "--no-gsp", "--global-knowledge"],
        ["--simulator", "CartPole-v1", "--max-ticks", 4500],
        [*REAL, "--broadcast", "--global-knowledge", "--gsp-target", "velocity", "--gsp-training", "ddpg"],
    ],
    ids=["hard", "recurrent", "td3", "gymnasium", "real conditions"],
)
@pytest.mark.parametrize("elsewhere", [[], ["--save", "copy"]], ids=["in place", "elsewhere"])
def test_resume_equals_an_unbroken_run(cli, copy_of_run, flags, elsewhere):
    copy_of_run("unbroken", *flags)
    copy_of_run("broken", *flags, "--num-steps", 200)
    assert cli("--load", "broken", "--num-steps", 400, *elsewhere)[0] == 0
    np.testing.assert_equal(outcome("copy" if elsewhere else "broken"), outcome("unbroken"))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_resume_after_a_signal_equals_an_unbroken_run(cli, quick, copy_of_run, warm_python, number, code):
    flags = ["--num-steps", "6000", "--log-interval", "350", "--eval-interval", "1000"]
    with subprocess.Popen([*APP, *quick, *flags, "--save", "broken"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not Checkpoints("broken").steps():
            time.sleep(0.005)
        # A proxy that is killed exits before its fork does, and the fork would still hold the folder's lock.
        os.kill(warm_python.real_pid(process.pid), number)
    assert process.returncode == code
    assert Checkpoints("broken").steps()[-1] < 6000
    assert cli("--load", "broken")[0] == 0
    np.testing.assert_equal(outcome("broken"), outcome(copy_of_run("unbroken", *flags)))


@pytest.mark.parametrize(("evaluation", "saved"), [(1, []), (2, [200]), (3, [200, 400]), (4, [200, 400])])
def test_signal_cuts_an_evaluation_short_and_a_resume_makes_up_for_it(
    cli, quick, copy_of_run, monkeypatch, evaluation, saved
):
    """The evaluations are those of steps 0, 200 and 400, then the report's."""
    evaluate, begun, completed = evaluator.evaluate, count(1), []

    def signalled(*arguments, **keywords):
        if next(begun) == evaluation:
            signal.raise_signal(signal.SIGINT)
        completed.append(evaluate(*arguments, **keywords))
        return completed[-1]

    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "evaluate", signalled)
        assert cli(*quick, "--save", "broken")[0] == 130
    assert (len(completed), Checkpoints("broken").steps()) == (evaluation - 1, saved)
    assert Path("broken/report.html").is_file()
    assert cli("--load", "broken")[0] == 0
    np.testing.assert_equal(outcome("broken"), outcome(copy_of_run("unbroken")))


def test_evaluation_alone_repeats_the_runs_metrics_and_changes_nothing(cli, copy_of_run):
    copy_of_run("run")
    before = {path: path.read_bytes() for path in Path("run").rglob("[!.]*.*") if "tensorboard" not in path.parts}
    rows = {row["step"]: row for row in read_metrics("run")}
    best = max((200, 400), key=lambda step: rows[step]["eval/return"])
    for which, step in (("last", 400), (200, 200), ("best", best)):
        metrics = json.loads(cli("--load", "run", "--eval-only", "--checkpoint", which)[1])
        assert "eval/return" in metrics
        assert metrics.items() <= rows[step].items()
    assert cli("--load", "run", "--eval-only", *HARD, "--save", "harder")[0] == 0
    assert json.loads(cli("--config", "harder/config.yaml")[1]).items() <= read_metrics("harder")[0].items()
    assert cli("--load", "run")[0] == 0
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize(("baseline", "success"), [("scripted", 1), ("random", 0)])
def test_evaluation_of_a_baseline(cli, baseline, success):
    metrics = json.loads(cli("--eval-only", "--baseline", baseline, "--eval-episodes", 5)[1])
    assert metrics["eval/success_rate"] == success
    assert not list(Path().iterdir())


def test_run_may_be_counted_in_episodes(cli, copy_of_run):
    copy_of_run("run", "--num-steps", 100)
    assert cli("--load", "run", "--num-episodes", 20)[0] == 0
    assert read_metrics("run")[-1]["train/episodes"] == 20


def test_run_shorter_than_one_step_of_its_worlds_is_saved(cli, quick):
    code, _, errors = cli(*quick, "--num-steps", 2, "--save", "run")
    assert (code, "Nothing will be learned" in errors) == (0, True)
    assert json.loads(cli("--load", "run", "--eval-only")[1])["step"] == 4


@pytest.mark.parametrize(
    "flags",
    [
        ["--reward-scale", 1e30],
        ["--gsp-lr", 1e30],
        ["--simulator", "Pendulum-v1", "--max-ticks", 4500, "--learning-scheme", "DDPG", "--lr", 1e30],
    ],
    ids=["values", "predictor", "actions"],
)
def test_run_that_diverges_says_so(cli, quick, flags):
    code, _, errors = cli(*quick, *flags, "--save", "run")
    assert code == 1
    assert "diverged" in errors


def test_run_blames_the_simulator_for_its_nan(cli, monkeypatch):
    monkeypatch.setattr("gymnasium.spaces.flatten", lambda space, observation: observation * np.nan)
    code, _, errors = cli("--simulator", "CartPole-v1", "--num-steps", 10, "--eval-episodes", 1)
    assert code == 1
    assert "the simulator's observation is NaN or infinite" in errors


def test_config_takes_gsp_rl_keys_and_exponents():
    Path("c.yaml").write_text("LEARNING_SCHEME: DQN\nLR: 3e-05\nNUM_EPISODES: 1\nMax_Ticks: 5\nGSP: True\n")
    stored = read_config(train("c.yaml", eval_episodes=1).folder / "config.yaml").values
    assert (stored["lr"], stored["learning_scheme"], stored["gsp"]) == (0.00003, "DQN", True)
    assert stored["action_repeat"] == 20, "letter case alone does not make it one of GSP-RL's files"


@pytest.mark.parametrize("recipe", ["cartpole", "lunar-lander", "pendulum", "transport", "transport-obstacles"])
def test_recipe_passes_a_dry_run(cli, recipe):
    code, plan, _ = cli("--config", ROOT / "recipes" / f"{recipe}.yaml", "--dry-run")
    assert code == 0
    assert "Learner:" in plan
    assert not list(Path().iterdir())


def test_help_imports_nothing_heavy():
    check = "import sys, swarm_app.cli; print({'torch', 'numba', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"
