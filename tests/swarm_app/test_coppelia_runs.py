"""`train-swarm --simulator coppeliasim` and the scene script, through the makers' client against the stand-in."""

import itertools
import json
import re
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from coppelia_model import PAUSED, RUNNING, STOPPED
from coppelia_server import StandIn, transport_model, unserved_port
from runkit import Checkpoints, read_metrics
from swarm_app import coppelia_scene
from swarm_zmq import CoppeliaConnection

RECIPE = Path(__file__).parents[2] / "recipes" / "transport-coppeliasim.yaml"
SMALL = {"action-repeat": 2, "max-ticks": 12, "warmup": 8, "batch-size": 8, "gsp-batch-size": 8, "mem-size": 500}
BRIEF = ["--device=cpu", *(f"--{flag}={value}" for flag, value in SMALL.items())]


@pytest.fixture
def server():
    with StandIn(transport_model()) as server:
        yield server


@pytest.fixture
def train(cli):
    return lambda port, *words: cli("--config", RECIPE, *BRIEF, "--save", "run", "--port", port, *words)


@pytest.fixture
def build(capsys):
    def run(port, *words):
        return coppelia_scene.main(["--port", str(port), *map(str, words)]), capsys.readouterr().err

    return run


def after_ticks(server, ticks, event):
    count = itertools.count(1)

    def meddle(request):
        if request["args"][:1] == ["drive"] and next(count) == ticks:
            event()

    server.meddle = meddle


def test_run_trains_and_evaluates_in_two_instances(server, train):
    with StandIn(transport_model()) as other:
        code, _, log = train(server.port, other.port, "--num-steps", 40, "--eval-episodes", 2)
    assert code == 0, log
    last = read_metrics(Path("run"))[-1]
    assert last["step"] >= 40
    assert {"train/value_loss", "train/predictor_loss", "eval/return"} <= last.keys()
    assert Path("run/report.html").is_file()
    for instance in (server, other):
        assert instance.requests.count("sim.startSimulation") > 1
        assert instance.model.state == STOPPED


def test_policy_carries_over_in_both_directions(server, cli):
    there = ["--simulator", "coppeliasim", "--port", server.port]
    assert cli(*BRIEF, "--num-worlds", 2, "--num-steps", 40, "--eval-episodes", 2, "--save", "built-in")[0] == 0
    code, metrics, log = cli("--load", "built-in", "--eval-only", "--eval-episodes", 2, *there)
    assert code == 0, log
    assert json.loads(metrics)["eval/episodes"] == 2
    code, _, log = cli("--fine-tune", "built-in", "--num-steps", 20, "--save", "tuned", *there)
    assert code == 0, log
    asked = len(server.requests)
    code, metrics, log = cli("--load", "tuned", "--eval-only", "--eval-episodes", 2, "--simulator", "builtin")
    assert (code, json.loads(metrics)["step"], len(server.requests)) == (0, 20, asked), log


@pytest.mark.parametrize(("event", "message"), [("dies", "did not answer"), ("is paused", "left lockstep")])
def test_run_saves_and_fails_when_the_simulator(server, train, cli, monkeypatch, event, message):
    def die():
        server.die()
        # From here on the client's clock runs a thousand times as fast, so that its time-outs take no real time.
        patch.setattr(sys.modules[CoppeliaConnection.__module__], "time", SimpleNamespace(monotonic=fast_clock))

    def fast_clock():
        return 1000 * time.monotonic()

    after_ticks(server, 30, die if event == "dies" else lambda: setattr(server.model, "state", PAUSED))
    with monkeypatch.context() as patch:
        code, _, log = train(server.port, "--num-steps", 30)
    (saved,) = Checkpoints(Path("run")).steps()
    assert code == 1
    assert f"error: CoppeliaSim at {server.endpoint} {message}" in log
    assert 10 < saved < 30
    assert f"Step {saved} is saved" in log

    with StandIn(transport_model()) as restarted:
        code, _, log = cli("--load", "run", "--port", restarted.port, "--simulator-timeout", 60)
    assert code == 0, log
    assert read_metrics(Path("run"))[-1]["step"] == 30


def test_run_saves_and_stops_the_simulation_on_ctrl_c(server, train):
    after_ticks(server, 30, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    code, _, log = train(server.port)
    assert code == 130, log
    assert Checkpoints(Path("run")).steps()
    assert server.model.state == STOPPED


def test_run_with_nobody_there_names_the_endpoint(train):
    with unserved_port() as port:
        code, _, log = train(port, "--simulator-timeout", 0.2)
    assert code == 1
    assert f"tcp://127.0.0.1:{port} did not answer" in log
    assert not Path("run").exists()


def test_run_takes_the_names_of_another_scene(server, train):
    for item in server.model.objects.values():
        for old, new in {r"Robot\d": "Bot", "Sensor": "IR_", "Motor": "Axle", "Payload": "Box", "Goal": "X"}.items():
            item.alias = re.sub(old, new, item.alias)
    names = "robot=/Bot{#} sensor=/IR_# left-motor=/LeftAxle right-motor=/RightAxle payload=/Box goal=/X"
    code, _, log = train(server.port, "--num-steps", 10, *(f"--coppelia-{name}" for name in names.split()))
    assert code == 0, log


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ("--coppelia-payload /Box", ["coppelia_payload: the scene at tcp://", "has no /Box."]),
        ("--coppelia-left-motor /Left", ["coppelia_left_motor:", "has no /Robot0/Left."]),
        ("--num-robots 3", ["coppelia_robot:", "has /Robot3", "num_robots is 3."]),
        ("--num-obstacles 1", ["coppelia_obstacle:", "has no /Obstacle0", "num_obstacles is 1."]),
        ("--use-gate", ["coppelia_gate:", "has no /Gate0", "use_gate is true."]),
        ("--coppelia-robot /Robot", ["coppelia_robot", "should have #"]),
        ("--coppelia-goal Goal", ["coppelia_goal", "should start with /"]),
        ("--use-gate --gate-min 1 --dry-run", ["gate_min"]),
        ("--max-num-robot-failures 1 --num-worlds 8", ["failures has no effect", "num_worlds has no effect"]),
        ("--host *", ["host:", "is not an address"]),
    ],
)
def test_mistake_is_named_and_touches_nothing(server, train, words, parts):
    code, _, log = train(server.port, *words.split())
    assert code == 2
    assert all(part in log for part in parts), log
    assert set(server.requests) <= {"sim.getObject", "sim.getObjectType", "zmqRemoteApi.require", "zmqRemoteApi.info"}
    assert not Path("run").exists()


def test_dry_run_asks_nothing(server, train):
    code, plan, _ = train(server.port, "--dry-run")
    assert (code, server.requests) == (0, [])
    assert f"coppeliasim on 127.0.0.1:{server.port}" in plan


def test_missing_extra_gives_the_install_command(server, train, build, monkeypatch):
    monkeypatch.setitem(sys.modules, "coppeliasim_zmqremoteapi_client", None)
    for code, *_, log in (train(server.port), train(server.port, "--dry-run"), build(server.port, "--save", "a.ttt")):
        assert code == 2
        assert "pip install './packages/swarm-zmq[coppeliasim]'" in log


def test_script_builds_the_scene_that_its_flags_describe(build, train):
    task = ["--num-robots", 3, "--num-obstacles", 7, "--use-gate"]
    with StandIn() as server:
        assert build(server.port, "--save", "scene.ttt", *task)[0] == 0
        assert "Payload/Grip2/Robot2/Sensor23" in Path("scene.ttt").read_text().split()
        assert server.model["/Robot2/LeftMotor"].details["speed"] == 0
        assert server.model["/Gate1"].details["bullet.frictionOld"] == 0.1
        assert train(server.port, "--num-steps", 10, *task)[0] == 0


@pytest.mark.parametrize(
    ("file", "scene", "message"),
    [
        ("scene.txt", "new", "should end in .ttt"),
        ("taken.ttt", "new", "--overwrite"),
        ("scene.ttt", "built", "already has a /Payload"),
        ("scene.ttt", "running", "is running"),
    ],
)
def test_script_refuses_to_spoil_a_file_or_a_scene(build, file, scene, message):
    Path("taken.ttt").write_text("the user's")
    with StandIn(transport_model() if scene == "built" else None) as server:
        if scene == "running":
            server.model.state = RUNNING
        objects = len(server.model.objects)
        code, log = build(server.port, "--save", file)
    assert (code, len(server.model.objects), Path("taken.ttt").read_text()) == (2, objects, "the user's")
    assert message in log


def test_script_says_what_to_do_when_the_file_cannot_be_written(build):
    with StandIn() as server:
        code, log = build(server.port, "--save", "nowhere/scene.ttt")
    assert code == 2
    assert "Save scene as" in log
