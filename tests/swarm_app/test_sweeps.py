import csv
import json
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

from runkit import Checkpoints, read_config, read_metrics

from .test_runs import APP, ROOT, outcome

# Each run notes every row that it trains, waits at step 300 while a file of its name exists, or dies as told.
WATCHER = """
import os, pathlib, time

def watch(actor, metrics, folder):
    print("noise on stdout")
    with open("trained.txt", "a") as file:
        print(folder.name, actor.steps, file=file)
    while actor.steps == 300 and pathlib.Path(folder.name).exists():
        time.sleep(0.01)
    if folder.name.startswith("crashes") and not os.path.exists("mended"):
        os.kill(os.getpid(), 9)
"""
WATCHED = ["--callbacks", "watcher.py:watch", "--save", "sweep"]


@pytest.fixture(autouse=True)
def watcher(in_scratch_folder):
    Path("watcher.py").write_text(WATCHER)
    Path("trained.txt").touch()


def summary():
    with Path("sweep/summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def trained():
    return Path("trained.txt").read_text().splitlines()


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_sweep_equals_its_runs_alone_and_goes_on_past_failures(cli, quick, warm_python):
    arms = {
        "=<b>ring": {"NEIGHBORS": True},
        "all": {"pooling": False},
        "crashes": None,
        "diverges": {"reward_scale": 1e30},
    }
    tests = {"more": {"num-robots": 6, "eval_ablations": True}}
    grid = json.dumps({"arm": arms, "LR": [3e-4]})
    code, _, errors = cli(*quick, *WATCHED, "--seeds", 3, "--grid", grid, "--tests", json.dumps(tests), "--jobs", 2)
    ring, everyone, crashes, diverges = rows = summary()
    assert (code, [row["status"] for row in rows]) == (1, ["done", "done", "failed", "failed"])
    assert "signal 9" in crashes["error"]
    assert "diverged" in diverges["error"]
    assert "sweep/logs/diverges_lr=0.0003_seed-3.log" in errors
    assert (ring["grid/arm"], ring["grid/lr"], ring["seed"]) == ("'=<b>ring", "0.0003", "3")

    cli(*quick, "--neighbors", "--lr", 3e-4, "--seed", 3, "--save", "alone")
    np.testing.assert_equal(outcome(Path("sweep/runs", ring["run"].lstrip("'"))), outcome("alone"))
    assert float(ring["eval/return"]) == read_metrics("alone")[-1]["eval/return"]
    tested = json.loads(cli("--load", "alone", "--eval-only", "--num-robots", 6, "--eval-ablations")[1])
    for name in ("eval/return", "eval/return_zeroed", "eval/return_truth"):
        assert float(ring[f"more:{name}"]) == tested[name]
    assert everyone["more:eval/return"] == "", "a predictor that hears four robots does not fit six"
    assert [float(row["eval/bytes_heard"]) for row in (ring, everyone)] == [2 * 2 * 4 / 20, 3 * 4 / 20]
    page = Path("sweep/report.html").read_text()
    assert "2 of 4 done, 2 failed" in page
    assert not re.search("<script|<b>ring", page)
    assert "=<b>ring, lr=0.0003" in "".join(ElementTree.parse("sweep/plot.svg").getroot().itertext())

    # The results alone say what is finished, and a run that failed gets another try.
    shutil.rmtree("sweep/runs")
    Path("mended").touch()
    Path("trained.txt").write_text("")
    del arms["diverges"]
    assert cli("--load", "sweep", "--grid", json.dumps({"arm": arms, "lr": [3e-4]}))[0] == 0
    assert {line.split()[0] for line in trained()} == {crashes["run"]}
    assert summary()[:2] == [ring, everyone]

    stored = Path("sweep/config.yaml").read_text()
    for flags, said in (
        (["--load", "sweep", "--tau", 0.5], "tau: "),
        (["--load", "sweep", "--eval-only"], "eval_only is for one run"),
        (["--load", "sweep", "--save", "other"], "resumes in its own folder"),
        (["--fine-tune", "sweep"], "holds a sweep"),
        (["--load", "alone", "--seeds", 1, 2], "holds one run"),
        (["--seeds", 1, "--save", "sweep"], "already holds a run"),
    ):
        code, _, errors = cli(*flags)
        assert (code, said in errors) == (2, True), errors
    assert Path("sweep/config.yaml").read_text() == stored


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_sweep_killed_half_way_finishes_and_repeats_nothing(cli, quick, number, code):
    (held := Path("seed-2")).touch()
    with subprocess.Popen([*APP, *quick, *WATCHED, "--seeds", "1", "2", "--jobs", "2"]) as sweep:
        until(lambda: "seed-2 300" in trained() and summary()[0]["status"] == "done")
        (worker,) = psutil.Process(sweep.pid).children()
        sweep.send_signal(number)
        until(lambda: "saving the run" in Path("sweep/logs/seed-2.log").read_text())
        held.unlink()
    assert sweep.returncode == code
    with suppress(psutil.NoSuchProcess):
        until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    first, second = summary()
    assert (second["status"], Checkpoints("sweep/runs/seed-2").steps()[-1]) == ("waiting", 300)

    assert cli("--load", "sweep")[0] == 0
    assert sorted(trained()) == [f"seed-{seed} {step}" for seed in (1, 2) for step in (100, 200, 300, 400)]
    assert summary()[0] == first
    cli(*quick, "--seed", 2, "--save", "unbroken")
    np.testing.assert_equal(outcome("sweep/runs/seed-2"), outcome("unbroken"))
    low, high = sorted(float(row["eval/return"]) for row in summary())
    interval = f"{(low + high) / 2:.1f} [{low:.1f},\N{NO-BREAK SPACE}{high:.1f}]"
    assert interval in Path("sweep/report.html").read_text()


def test_sweep_reports_the_success_of_each_team_size(cli, quick, warm_python):
    sizes = ["--num-robots", 2, 10, "--tests", '{"others": {"num_robots": [3, 5]}}']
    assert cli(*quick, *sizes, "--no-compile", "--num-steps", 8, "--seeds", 1, "--save", "sweep")[0] == 0
    assert re.findall(r"success, (\d+) robots", Path("sweep/report.html").read_text()) == ["2", "10", "3", "5"]


def test_sweep_is_mirrored_to_wandb_and_overwritten_whole(cli, quick, monkeypatch, warm_python):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = [*quick, "--seeds", 1, "--save", "my-sweep", "--num-steps", 100]
    assert cli(*flags, "--use-wandb", "--wandb-mode", "offline")[0] == 0
    (record,) = Path("my-sweep/runs/seed-1/wandb").glob("offline-run-*/*.wandb")
    logged = record.read_bytes()
    assert all(word in logged for word in (b"my-sweep", b"eval/success_rate", b"perf/robot_steps_per_second"))
    assert cli(*flags, "--gamma", 0.5, "--overwrite")[0] == 0
    assert read_config("my-sweep/runs/seed-1/config.yaml").values["gamma"] == 0.5


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("seeds: 5", "should list the seeds"),
        ("seeds: [1, 1]", "each seed once"),
        ("grid: {lr: 0.1}", "grid.lr"),
        ("grid: {lr: []}", "lr should have at least one value"),
        ("grid: {lrr: [0.1]}", "lrr: unknown key; did you mean lr?"),
        ("grid: {lr: [0.1, -1]}", "grid (lr=-1): lr: should be greater than 0"),
        ("grid: {lr: [0.1, 1e-1]}", "lr=0.1 comes twice"),
        ("grid: {seed: [1, 2]}", "List them in seeds"),
        ("grid: {lr: [0.1], size: {a: {LR: 0.2}}}", "two axes set lr"),
        ("grid: {recurrent: [true], attention: [false, true]}", "attention=true): recurrent and attention"),
        ("grid: {custom_reward: [nothing.py:reward]}", "cannot import nothing.py"),
        ("grid: {simulator: [CartPole-v1, CartPol-v1]}", "grid (simulator=CartPol-v1): simulator"),
        (f"seeds: {list(range(200))}\ngrid: {{warmup: {list(range(200))}}}", "40,000 runs"),
        ("tests: {gate: {use_gat: true}}", "tests: gate: use_gat: unknown key"),
        ("tests: {other: {load: elsewhere}}", "load cannot differ"),
        ("seeds: [1]\nsimulator: argos", "would share the ports"),
        ("seeds: [1]\nexport_onnx: policy", "export_onnx is for one run"),
        ("jobs: 2", "jobs is for a sweep"),
    ],
    ids=lambda text: text[:40],
)
def test_sweep_mistake_is_found_before_any_run(cli, text, said):
    Path("c.yaml").write_text(text)
    code, _, errors = cli("--config", "c.yaml", "--save", "sweep")
    assert (code, said in errors) == (2, True), errors
    assert not Path("sweep").exists()


def test_study_passes_a_dry_run(cli):
    code, plan, _ = cli("--config", ROOT / "recipes/gsp-study.yaml", "--dry-run", "--save", "sweep")
    assert (code, "40 run(s): 8 arm(s)" in plan, Path("sweep").exists()) == (0, True, False)
