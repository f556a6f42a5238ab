"""A simulator that a file outside the packages declares and registers."""

import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gsp_agents import (
    Actor,
    Evaluator,
    ExternalSimulator,
    OpenOptions,
    Spec,
    StepError,
    TrainingLoop,
    evaluate,
    make_simulator,
    register_simulator,
)
from gsp_agents.simulators import registry
from runkit import read_metrics
from swarm_app.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples/own_parts/simulator.py"
LEARNING = {"gamma": 0.9, "lr": 1e-2, "warmup": 100, "batch_size": 32, "replace_target_counter": 20}
FLAGS = [f"--{key.replace('_', '-')}={value}" for key, value in LEARNING.items()] + ["--device=cpu"]


@pytest.fixture(autouse=True)
def outside_the_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_SIMULATORS", dict(registry._SIMULATORS))
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(EXAMPLE, "my_simulator.py")
    yield
    sys.modules.pop("my_simulator", None)


def test_registry_new_simulator_trains_by_name_through_the_library(small):
    runpy.run_path("my_simulator.py")
    simulator = make_simulator("Corridor", num_robots=3, simulator_arguments={"length": 6})
    environment = simulator.open(OpenOptions(worlds=4))
    actor, evaluator = Actor(small | LEARNING, environment.spec), Evaluator(simulator, simulator.open(OpenOptions()))
    TrainingLoop(actor, environment).run(600)
    assert actor.spec.robots == 3
    assert evaluator.score(actor).items() >= {"eval/success_rate": 1, "eval/steps": 6}.items()
    assert evaluator.score_baseline("random")["eval/success_rate"] == 0
    with pytest.raises(ValueError, match="no scripted policy"):
        evaluator.score_baseline("scripted")


def test_registry_new_simulator_trains_and_resumes_through_the_command(capsys):
    task = ["--simulator=my_simulator.py:corridor", "--num-robots=3", '--simulator-arguments={"length": 6}']
    assert main([*task, *FLAGS, "--num-steps=304", "--eval-episodes=2", "--save=run"]) == 0
    # As in a new process, only the run's stored config can bring the simulator back.
    del registry._SIMULATORS["corridor"], sys.modules["my_simulator"]
    assert main(["--load=run", "--num-steps=600"]) == 0
    assert read_metrics("run")[-1].items() >= {"step": 600, "eval/success_rate": 1, "eval/steps": 6}.items()
    assert Actor.saved_spec("run/checkpoints/step-000600/actor.safetensors").robots == 3

    for mistake, said in {
        "--num-obstacles=2": "num_obstacles has no meaning for the simulator my_simulator.py:corridor",
        '--simulator-arguments={"lenght": 6}': "did you mean length?",
    }.items():
        assert main([task[0], mistake, "--dry-run"]) == 2
        assert said in capsys.readouterr().err


def test_registry_new_simulator_keeps_its_own_defaults_and_needs_a_state(capsys):
    source, flags = (
        EXAMPLE.read_text(),
        ["--simulator=my_simulator.py:corridor", "--num-steps=64", "--eval-episodes=1"],
    )
    Path("my_simulator.py").write_text(source.replace("num_robots: int = 4", "num_robots: int = 3"))
    assert main([*flags, *FLAGS, "--save=run"]) == 0
    assert Actor.saved_spec("run/checkpoints/step-000064/actor.safetensors").robots == 3
    del sys.modules["my_simulator"].Corridor.state
    assert main([*flags, "--save=other"]) == 2
    assert "needs state()" in capsys.readouterr().err
    assert not Path("other").exists()


def test_evaluation_refuses_a_simulator_whose_finished_worlds_do_not_wait():
    environment = runpy.run_path("my_simulator.py")["Corridor"](2, 2, 6)
    environment.reset(0)
    first_has_ended = replace(environment.receive(), terminated=np.array([True, False]))
    environment.receive = lambda: first_has_ended
    with pytest.raises(StepError, match="must wait"):
        evaluate(lambda step: np.zeros((2, 2), int), environment)


def test_registry_new_external_simulator_gets_the_port_and_shares_its_episodes(capsys):
    corridor, ports = runpy.run_path("my_simulator.py")["Corridor"], []

    class Remote(ExternalSimulator):
        default_port = 4000

        def expected_spec(self, *, continuous, saved=None):
            return Spec(worlds=len(self.ports), robots=2, observation_size=1, action_count=2)

        def connect(self, options):
            ports.append(self.ports)
            environment = corridor(len(self.ports), 2, 5)
            environment.lost_endpoints = ""
            environment.reset(0)
            return environment

    register_simulator("remote", Remote)
    assert main(["--simulator=remote", "--dry-run"]) == 0
    assert ("remote on 127.0.0.1:4000, expecting 2 robots" in capsys.readouterr().out, ports) == (True, [])
    flags = ["--simulator=remote", "--port", "7", "8", "--num-steps=200", "--eval-episodes=3", "--save=run"]
    assert main([*flags, *FLAGS]) == 0
    assert (read_metrics("run")[-1]["eval/episodes"], ports) == (3, [(7, 8)])


def test_registry_refuses_what_a_simulator_does_not_take():
    with pytest.raises(ValueError, match="payload_mass has no meaning for the simulator argos"):
        make_simulator("argos", payload_mass=5)
    with pytest.raises(ValueError, match="num_robots"):
        make_simulator("CartPole-v1", num_robots=3)
    with pytest.raises(TypeError, match="subclass of Simulator"):
        register_simulator("mine", np.zeros)


def test_registry_names_a_missing_extra_and_needs_none_for_the_other_simulators():
    script = """
import sys
sys.modules.update(swarm_sim=None, swarm_zmq=None)
from gsp_agents import OpenOptions, make_simulator

def attempt(name):
    try:
        print(make_simulator(name).describe())
    except ModuleNotFoundError as error:
        print(error)

print(make_simulator("CartPole-v1").open(OpenOptions()).spec.action_count)
attempt("builtin")
del sys.modules["swarm_sim"]
attempt("builtin")
attempt("argos")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines() == [
        "2",
        "swarm_sim is not installed. Install gsp-agents with its `sim` extra.",
        "transport by 4 robots, 0 obstacles",
        "swarm_zmq is not installed. Install gsp-agents with its `zmq` extra.",
    ]
