"""Taking a run of the built-in simulator to an external one."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runkit import read_metrics
from swarm_sim import SimulatorServer, TransportConfig
from swarm_zmq import SimulatorEnd

from .fake_argos import PATIENCE

# Continuous actions cross the wire unrounded, so both simulators play the same episodes.
PREDICTS_GOAL = ["--learning-scheme", "TD3", "--gsp-target", "goal", "--gsp-message", "goal", "--neighbors"]


def test_transfer_a_policy_is_evaluated_without_its_predictors_label(cli, copy_of_run, ports):
    copy_of_run("home", *PREDICTS_GOAL)
    server = SimulatorServer(TransportConfig(max_ticks=150), len(ports), seed=0, held_out=True)

    def serve():
        with SimulatorEnd(ports, server.handshake, timeout=PATIENCE) as end:
            server.serve(end, episodes=1)

    with ThreadPoolExecutor() as thread:
        thread.submit(serve)
        outside = ["--simulator", "argos", "--port", *ports, "--eval-episodes", 3]
        code, out, errors = cli("--load", "home", "--eval-only", *outside)
    assert code == 0, errors
    assert json.loads(out)["eval/return"] == pytest.approx(read_metrics("home")[-1]["eval/return"], rel=1e-3)
    assert "gsp/r2" not in json.loads(out)


@pytest.mark.parametrize(
    ("simulator", "target"), [("argos", "goal"), ("argos", "bearing"), ("argos", "force"), ("coppeliasim", "force")]
)
def test_transfer_training_without_a_label_is_refused_before_any_wait(cli, ports, simulator, target):
    outside = ["--simulator", simulator, "--port", ports[0], "--simulator-timeout", 1]
    code, _, errors = cli(*outside, "--gsp-target", target, "--neighbors", "--save", "run")
    assert code == 2
    assert f"gsp_target: {simulator} does not report the {target}" in errors
    assert not Path("run").exists()


@pytest.mark.parametrize("start", [["--load", "home", "--eval-only"], ["--fine-tune", "home"]])
def test_transfer_names_the_conditions_that_stay_behind(cli, copy_of_run, start):
    copy_of_run("home", "--informed-robots", 3, "--ground-friction", 5)
    code, _, errors = cli(*start, "--simulator", "argos", "--dry-run")
    assert code == 0
    assert "do not reach argos, so the task there may differ: informed_robots, ground_friction\n" in errors
    assert "do not reach" not in cli(*start, "--dry-run")[2]


def test_transfer_of_the_plain_task_gets_no_warning_of_conditions(cli, copy_of_run):
    copy_of_run("home")
    code, _, errors = cli("--load", "home", "--eval-only", "--simulator", "argos", "--dry-run")
    assert (code, "do not reach" in errors) == (0, False)


@pytest.mark.parametrize(
    ("trained", "given", "cause"),
    [(["--force-sensor"], "--no-force-sensor", "had a force_sensor"), ([], "--force-sensor", "had no force_sensor")],
)
def test_transfer_names_the_force_sensor_when_the_sizes_differ(cli, copy_of_run, trained, given, cause):
    copy_of_run("home", *trained)
    code, _, errors = cli("--load", "home", "--eval-only", given)
    assert (code, cause in errors) == (2, True)


def test_transfer_the_plan_shows_the_warm_up_that_fine_tuning_chose(cli, copy_of_run):
    copy_of_run("home")  # It played under 100 episodes, so the warm-up is as long as its 400 steps.
    assert "a warm-up from 0 over 400 steps" in "".join(cli("--fine-tune", "home", "--dry-run")[1:])
    assert "warm-up" not in "".join(cli("--fine-tune", "home", "--lr-warmup-steps", 0, "--dry-run")[1:])
