"""What the first release stored still opens, whole. Never rewrite formats/1: add a folder beside it."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gsp_buffers
import relax_app
import swarm_app
from gsp_agents import Actor, compat
from relax_app.cli import main as train_llm
from relax_backends import ModelConfig, export_model, inspect_model
from runkit import read_metrics
from swarm_app.cli import main as train_swarm

STEP = "checkpoints/step-000001"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "formats/1", tmp_path / "stored"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("run", ["llm-ppo", "llm-lora"])
def test_formats_an_llm_run_scores_the_same_and_goes_on(run):
    untrained, trained = stored = read_metrics(run)
    (scores,) = relax_app.train(load=run, eval_only=True).metrics
    assert scores["eval/heldout"] == pytest.approx(trained["eval/heldout"])
    assert scores["eval/heldout"] != pytest.approx(untrained["eval/heldout"])
    assert train_llm(["report", run]) == 0

    assert relax_app.train(load=run, num_rollout=2).metrics[:2] == stored
    for file in Path(run, "checkpoints/step-000002").rglob("optimizer.safetensors"):
        assert {int(count) for key, count in load_file(file).items() if key.endswith("/step")} == {2}


@pytest.mark.parametrize("checkpoint", [f"llm-ppo/{STEP}", "two-shards"])
def test_formats_a_trainers_checkpoint_exports_its_weights(checkpoint):
    export_model(inspect_model(ModelConfig(hf_checkpoint="model", device="cpu")), Path(checkpoint), Path("out"))
    exported, stored = load_file("out/model.safetensors"), load_file(f"llm-ppo/{STEP}/model.safetensors")
    torch.testing.assert_close(exported, stored, rtol=0, atol=0)


def test_formats_a_swarm_run_scores_the_same_and_goes_on():
    stored = read_metrics("swarm")
    (scores,) = swarm_app.train(load="swarm", eval_only=True).metrics
    for name in ("eval/return", "gsp/r2", "gsp/prediction_std"):
        assert scores[name] == pytest.approx(stored[-1][name], rel=1e-3)
    actor = Actor.load("swarm/checkpoints/step-000024/actor.safetensors")
    assert (actor.steps, actor.updates) == (24, stored[-1]["train/updates"])
    assert train_swarm(["report", "swarm"]) == 0

    *earlier, last = swarm_app.train(load="swarm", num_steps=30).metrics
    assert (earlier, last["train/updates"]) == (stored, actor.updates + 6)


def test_formats_a_sweep_is_still_finished():
    (row,) = swarm_app.train(load="sweep").metrics
    assert (row["status"], row["eval/return"]) == ("done", read_metrics("swarm")[-1]["eval/return"])
    assert not Path("sweep/runs").exists()


def test_formats_an_exported_policy_drives_as_it_did():
    drive = runpy.run_path(str(Path(__file__).parents[2] / "examples/onnx_robots.py"))["drive"]
    _, returns = drive(Path("onnx-policy"), {}, 2)
    assert returns.mean() == pytest.approx(read_metrics("swarm")[-1]["eval/return"], rel=1e-3)


@pytest.mark.parametrize("kind", ["ReplayBuffer", "SequenceBuffer", "LabelledSequenceBuffer"])
def test_formats_a_buffer_gives_its_next_batch(kind):
    expected = json.loads(Path("buffers/expected.json").read_text())[kind]
    batch = getattr(gsp_buffers, kind).load(f"buffers/{expected['file']}").sample(3)
    for name, values in expected["next_batch"].items():
        np.testing.assert_allclose(getattr(batch, name) * 1.0, values, rtol=1e-6, err_msg=name)


def test_formats_a_compat_model_gives_its_values():
    expected = json.loads(Path("compat/expected.json").read_text())
    actor = compat.Actor(**expected["arguments"])
    actor.load_model("compat/model")
    values = actor.networks["q_eval"].cpu()(torch.tensor(expected["observation"]))
    assert (values.tolist(), actor.epsilon) == (pytest.approx(expected["values"], abs=1e-6), expected["epsilon"])
