import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession

from gsp_agents import Actor, Spec
from runkit import read_metrics

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_robots.py"
WITHOUT_TORCH = (
    f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
)


@pytest.mark.parametrize(
    "flags",
    [
        ["--learning-scheme", "RDDPG", "--recurrent", "--neighbors", "--recurrent-num-layers", 2],
        ["--learning-scheme", "TD3", "--attention", "--broadcast", "--gsp-message", "proximity"],
        ["--learning-scheme", "DQN"],
    ],
    ids=["recurrent", "attention", "discrete"],
)
def test_onnx_drives_the_simulator_as_the_actor_does(cli, quick, flags):
    scenario = ["--min-max-action", 0.5, "--gsp-min-max-action", 2, "--max-ticks", 300, "--eval-episodes", 100]
    assert cli(*quick, *flags, *scenario, "--save", "run", "--export-onnx", "policy")[0] == 0
    command = [sys.executable, "-c", WITHOUT_TORCH, "policy", '{"min_max_action": 0.5, "max_ticks": 300}']
    figures = json.loads(subprocess.check_output(command))
    assert figures["return"] == pytest.approx(read_metrics("run")[-1]["eval/return"], rel=1e-4)
    assert str(EXAMPLE.parents[1]).encode() not in Path("policy/policy.onnx").read_bytes()

    code, _, errors = cli("--load", "run", "--export-only", "--export-onnx", "policy")
    assert (code, "--overwrite" in errors) == (2, True)


def test_onnx_may_go_within_an_evaluations_folder(cli, quick):
    cli(*quick, "--no-gsp", "--save", "run")
    assert cli("--load", "run", "--eval-only", "--save", "scores", "--export-onnx", "scores/policy")[0] == 0
    assert Path("scores/policy/policy.onnx").is_file()


def test_onnx_takes_any_number_of_robots_and_carries_their_state():
    spec = Spec(robots=3, observation_size=31, action_low=(0, -4), action_high=(1, 2), transport=True)
    settings = {"learning_scheme": "RDDPG", "gsp": True, "recurrent": True, "global_knowledge": True, "device": "cpu"}
    actor = Actor(settings | {"recurrent_hidden_size": 8, "recurrent_num_layers": 2, "hidden_sizes": [8]}, spec)
    policy, generator = actor.team().policy.requires_grad_(False), torch.Generator().manual_seed(0)
    for weight in policy.parameters():
        weight.normal_(0, 0.1, generator=generator)
    actor.export_onnx("policy")
    session = InferenceSession("policy/policy.onnx")
    shapes = json.loads(Path("policy/policy.json").read_text())["inputs"]
    for robots in (1, 7):
        inputs = {name: torch.randn(robots, *shape, generator=generator) for name, shape in shapes.items()}
        action, prediction, state = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        expected = policy(**inputs)
        np.testing.assert_allclose(action, expected.action.numpy() * [0.5, 3] + [0.5, -1], atol=1e-5)
        np.testing.assert_allclose(prediction, expected.prediction[:, 0], atol=1e-5)
        np.testing.assert_allclose(state, expected.state, atol=1e-5)
