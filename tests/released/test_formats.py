"""What each release stored still opens, whole. Never rewrite a folder of formats/: add one beside it."""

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
from folder_contents import everything_in, flip_last_byte, put_own_files
from gsp_agents import Actor, compat
from relax_app.checkpoint import Checkpoint
from relax_app.cli import main as train_llm
from relax_backends import ModelConfig, export_model, inspect_model
from run_folders import new_run
from runkit import read_config, read_metrics
from swarm_app.cli import main as train_swarm

STEP = "checkpoints/step-000001"


FORMATS = Path(__file__).parent / "formats"

each_format = pytest.mark.parametrize("in_a_copy", ["1", "2"], indirect=True)


@pytest.fixture(autouse=True)
def in_a_copy(request, tmp_path, monkeypatch):
    """A later format's folder holds only what changed, and shares the model and the prompts of the first."""
    version = getattr(request, "param", "1")
    newer = {path.name for path in (FORMATS / version).iterdir()}
    shutil.copytree(FORMATS / "1", tmp_path / "stored", ignore=shutil.ignore_patterns(*newer))
    monkeypatch.chdir(shutil.copytree(FORMATS / version, tmp_path / "stored", dirs_exist_ok=True))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("in_a_copy", "run"), [("1", "llm-ppo"), ("1", "llm-lora"), ("2", "llm-lora")], indirect=["in_a_copy"]
)
def test_formats_an_llm_run_scores_the_same_and_goes_on(run):
    untrained, trained = stored = read_metrics(run)
    (scores,) = relax_app.train(load=run, eval_only=True).metrics
    assert scores["eval/heldout"] == pytest.approx(trained["eval/heldout"])
    assert scores["eval/heldout"] != pytest.approx(untrained["eval/heldout"])
    assert train_llm(["report", run]) == 0

    assert relax_app.train(load=run, num_rollout=2).metrics[:2] == stored
    for file in Path(run, "checkpoints/step-000002").rglob("optimizer.safetensors"):
        assert {int(count) for key, count in load_file(file).items() if key.endswith("/step")} == {2}


def test_formats_an_old_run_is_migrated_and_a_users_files_in_it_survive():
    are_there = put_own_files("llm-lora", "samples/2024.jsonl", "checkpoints/step-000900/model.pt", "trace.json")
    assert train_llm(["--load", "llm-lora", "--num-rollout", "2", "--keep-checkpoints", "1"]) == 0
    assert read_config("llm-lora/config.yaml").run_format == 2
    new_run("llm-lora", overwrite=True).close()
    assert (are_there(), sum(path.is_file() for path in Path("llm-lora").rglob("[!.]*"))) == (True, 3)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"issued": 2', '"issued": 3'), ('"trained"', '"trainea"'), ('"step": 1', '"step": 7'), ('"data"', '"dato"')],
)
def test_formats_an_old_state_has_no_checksum_but_must_add_up(old, new):
    state = Path("llm-lora", STEP, "state.json")
    state.write_text(state.read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"state\.json is damaged"):
        Checkpoint.read(Path("llm-lora"))


def test_formats_an_old_checkpoint_is_verified_by_a_dry_run():
    flip_last_byte(f"llm-ppo/{STEP}/critic/optimizer.safetensors")
    with pytest.raises(ValueError, match="checksum"):
        relax_app.train(load="llm-ppo", num_rollout=2, dry_run=True)


def test_formats_an_old_run_restarts_only_if_it_never_saved():
    shutil.rmtree("swarm/checkpoints")
    before = everything_in("swarm")
    assert (train_swarm(["--load", "swarm"]), everything_in("swarm")) == (2, before)
    metrics = Path("swarm/metrics.jsonl")
    metrics.write_text(metrics.read_text().splitlines(keepends=True)[0])
    assert train_swarm(["--load", "swarm"]) == 0


@pytest.mark.parametrize("checkpoint", [f"llm-ppo/{STEP}", "two-shards"])
def test_formats_a_trainers_checkpoint_exports_its_weights(checkpoint):
    export_model(inspect_model(ModelConfig(hf_checkpoint="model", device="cpu")), Path(checkpoint), Path("out"))
    exported, stored = load_file("out/model.safetensors"), load_file(f"llm-ppo/{STEP}/model.safetensors")
    torch.testing.assert_close(exported, stored, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("in_a_copy", "action", "predictions"),
    [("1", 7, [-0.00015989464, 0.0010189096]), ("2", 8, [-0.0041384441, -0.0036255736])],
    indirect=["in_a_copy"],
)
def test_formats_a_swarm_run_scores_the_same_and_goes_on(action, predictions):
    """The action and predictions are those that the code which stored it gave for these inputs."""
    stored = read_metrics("swarm")
    (scores,) = swarm_app.train(load="swarm", eval_only=True).metrics
    assert scores["eval/return"] == pytest.approx(stored[-1]["eval/return"], rel=1e-3)
    actor = Actor.load("swarm/checkpoints/step-000024/actor.safetensors", device="cpu")
    readings, heard = torch.arange(62.0).view(2, 31).sin(), torch.arange(4.0).view(2, 2).cos()
    decision = actor.policy(readings, heard, torch.zeros(2, 0, 4), torch.zeros(2, 2))
    assert decision.action.tolist() == [action] * 2
    assert decision.prediction[:, 0].tolist() == pytest.approx(predictions, rel=1e-4)
    assert (actor.steps, actor.updates) == (24, stored[-1]["train/updates"])
    assert train_swarm(["report", "swarm"]) == 0

    *earlier, last = swarm_app.train(load="swarm", num_steps=30).metrics
    assert (earlier, last["train/updates"]) == (stored, actor.updates + 6)


@each_format
@pytest.mark.parametrize("use", [["--fine-tune", "swarm"], ["--config", "swarm/config.yaml"]], ids=lambda use: use[0])
def test_formats_a_swarm_run_starts_a_new_one_that_does_not_pool(use):
    assert train_swarm([*use, "--no-compile", "--save", "new"]) == 0
    assert read_config("new/config.yaml").values["pooling"] is False
    assert train_swarm(["--config", "new/config.yaml", "--save", "again"]) == 0
    for run in ("new", "again"):  # The same inputs: the old weights fit.
        Actor.load(f"{run}/checkpoints/step-000024/actor.safetensors").restore_policy(
            "swarm/checkpoints/step-000024/actor.safetensors"
        )


@each_format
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
