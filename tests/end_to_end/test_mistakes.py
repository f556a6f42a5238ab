import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedModel

from end_to_end.jobs import assert_refused


@pytest.fixture
def loads(monkeypatch):
    """The models whose weights were loaded."""
    names, original = [], PreTrainedModel.from_pretrained.__func__

    def noting(cls, name, *args, **kwargs):
        names.append(name)
        return original(cls, name, *args, **kwargs)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(noting))
    return names


def test_mistakes_absent_weights_load_but_not_in_a_dry_run(job, loads):
    assert "2 steps of 2 prompts x 4 samples" in job.run("--save run --dry-run").out
    assert not loads
    assert not Path("run").exists()
    job.run("--save run")
    assert len(loads) == 1


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        ("--num-rolout 3", ["--num-rollout"]),
        ("--input-key imput", ["imput", "'input'"]),
        ("--label-key answer", ["answer", "train.jsonl"]),
        ("--prompt-data missing.jsonl", ["missing.jsonl"]),
        ("--prompt-data broken.jsonl", ["broken.jsonl", "line 2"]),
        ("--eval-prompt-data heldout broken.jsonl", ["broken.jsonl", "line 2"]),
        ("--hf-checkpoint empty", ["hf_checkpoint", "empty"]),
        ("--hf-checkpoint /no/such/model", ["hf_checkpoint", "/no/such/model"]),
        ("--use-kl-loss --ref-load empty", ["ref_load"]),
        ("--global-batch-size 3", ["global_batch_size", "2 x 4 = 8"]),
        ("--advantage-estimator grppo", ["'grpo'"]),
        ("--rm-type gsm8", ["'gsm8k'"]),
        ("--custom-rm-path my_rewards.py:digit", ["'digits'"]),
        ("--load nowhere", ["nowhere"]),
        ("--save job.yaml", ["a file is in the way"]),
        ("--save-hf job.yaml/out", ["a file is in the way"]),
        ("--checkpoint frist --save-hf out", ["last, best or a step"]),
        ("--checkpoint 9 --save-hf out", ["steps 1 to 2"]),
        ("--checkpoint 1", ["resumes from the last"]),
        ("--eval-only", ["--eval-prompt-data"]),
        ("--rollout-max-prompt-len 2", ["every prompt is longer"]),
        ("--kv-cache-gib 1e-9", ["--kv-cache-gib"]),
    ],
)
def test_mistakes_exit_2_with_the_cause_before_weights_load(job, loads, flags, causes):
    Path("broken.jsonl").write_text('{"input": "a"}\n{"input": \n')
    Path("empty").mkdir()
    assert_refused(job.attempt(flags), *causes)
    assert not loads
    assert not Path("runs").exists()


def test_mistakes_in_a_file_name_the_file_and_the_nearest_key(job):
    Path("job.yaml").write_text(Path("job.yaml").read_text() + "rollout_temprature: 0.5\n")
    assert_refused(job.attempt(), "job.yaml: rollout_temprature", "rollout_temperature")


def test_mistakes_a_job_too_big_for_memory_names_the_setting(job, loads, tiny_model):
    config = Path(shutil.copytree(tiny_model(), "deep"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 2**31}))
    flags = "--hf-checkpoint deep --max-tokens-per-gpu 2000000000 --rollout-batch-size 100000000"
    assert_refused(job.attempt(flags), "GiB", "--max-tokens-per-gpu")
    assert not loads


def exhaust_the_cpu(*_):
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_a_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("where", "exhaust"),
    [("TorchTrainer.step", exhaust_the_cpu), ("model.backbone.Backbone.hidden_states", exhaust_a_gpu)],
)
def test_mistakes_running_out_of_memory_ends_in_a_plain_message(job, monkeypatch, where, exhaust):
    monkeypatch.setattr(f"relax_backends.{where}", exhaust)
    outcome = job.attempt()
    assert outcome.code == 1
    assert "--max-tokens-per-gpu" in outcome.log.splitlines()[-1]


def test_mistakes_do_not_include_other_errors_of_torch(job, monkeypatch):
    monkeypatch.setattr("relax_backends.TorchTrainer.step", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        job.attempt()
