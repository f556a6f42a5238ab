import runpy
import sys
from pathlib import Path

import gymnasium
import pytest
import torch

EXAMPLE = Path(__file__).parents[3] / "examples" / "gsp_rl_cartpole.py"
SOLVED = gymnasium.spec("CartPole-v1").reward_threshold


@pytest.mark.learning
def test_example_solves_cartpole_and_its_saved_model_does_too(tmp_path, monkeypatch, capsys, request):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    monkeypatch.setattr(sys, "argv", ["example", "--test-games", "20", "--save", str(tmp_path / "model")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) >= SOLVED

    agent, env = runpy.run_path(str(EXAMPLE))["Balancer"](gsp=False), gymnasium.make("CartPole-v1")
    assert agent.play(env, 1000, test=True) < 100
    agent.load_model(tmp_path / "model")
    assert agent.play(env, 1000, test=True) == 500


def test_example_with_gsp_trains_its_predictor():
    agent, env = runpy.run_path(str(EXAMPLE))["Balancer"](gsp=True), gymnasium.make("CartPole-v1")
    for seed in range(15):
        agent.play(env, seed, test=False)
    assert agent.gsp_networks["learn_step_counter"] > 0
