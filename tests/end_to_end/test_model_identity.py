"""A run goes on only with the models that it began with."""

import json
import shutil
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused
from relax_app.checkpoint import Checkpoint
from relax_backends import LoraConfig, ModelConfig, Models, inspect_model
from relax_backends.model import fingerprint
from relax_core import InputError

# Over 2 MiB, with the embeddings at one end of the file and the attention at the other.
WIDE = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 8, "vocab_size": 600, "num_hidden_layers": 1}


def policy_of(folder, lora=None):
    return Models(policy=inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu"), lora=lora))


def test_identity_a_merged_export_is_not_the_model_that_its_adapter_was_trained_on(job, tiny_model):
    base = tiny_model(**WIDE)
    lora = "--lora-rank 2 --lora-target-modules up_proj --lora-export merged"
    job.run(f"--hf-checkpoint {base} {lora} --save run --save-hf merged")
    shutil.copytree("merged", "elsewhere", ignore=lambda *_: ["training_run.json"])
    assert_refused(job.command("--load run --num-rollout 3 --hf-checkpoint elsewhere"), "other weights")
    # The first release hashed only the ends of the file, which are the same here.
    old = fingerprint._first_format(policy_of(base).policy.files)
    checkpoint = Checkpoint.read(Path("run"))
    checkpoint.saved["identity"] = {"model": old}
    as_trained = LoraConfig(lora_rank=2, lora_target_modules=["up_proj"])
    for accepted in (base, "elsewhere"):
        checkpoint.require(policy_of(accepted, as_trained))
    with pytest.raises(InputError, match="an export of that run"):
        checkpoint.require(policy_of("merged", as_trained))


def test_identity_covers_each_span_of_the_weights(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SPAN", 2**14)
    monkeypatch.setattr(fingerprint, "_BLOCK", 2**12)
    content, seen = (tiny_model() / "model.safetensors").read_bytes(), set()
    for place in (places := [*range(2**14 - 1, len(content), 2**14), 2**14, len(content) - 1]):
        folder = shutil.copytree(tiny_model(), tmp_path / str(place))
        (folder / "model.safetensors").write_bytes(
            content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
        )
        seen.add(policy_of(folder).identity["model"])
    assert len(seen) == len(places)


@pytest.mark.parametrize(
    ("name", "change", "matters"),
    [
        ("config.json", {"rms_norm_eps": 0.1}, True),
        ("generation_config.json", {"eos_token_id": 7}, True),
        ("tokenizer_config.json", {"eos_token": "<|start|>"}, True),
        ("config.json", {"transformers_version": "5.0.0"}, False),
        ("generation_config.json", {"top_k": 3}, False),
    ],
)
def test_identity_covers_what_else_changes_results(tiny_model, tmp_path, name, change, matters):
    file = shutil.copytree(tiny_model(), tmp_path / "moved") / name
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    stored, models = policy_of(tiny_model()).identity, policy_of(file.parent)
    if matters:
        with pytest.raises(InputError, match="same weights, but"):
            models.require_same(stored, Path("run"))
    else:
        models.require_same(stored, Path("run"))


@pytest.mark.parametrize(
    ("flags", "may_be_replaced"),
    [
        ("--kl-loss-coef 0.1 --ref-load", True),
        ("--opd-teacher-load", True),
        ("--advantage-estimator ppo --critic-load", False),
    ],
)
def test_identity_another_roles_model_cannot_change_unnoticed(job, tiny_model, flags, may_be_replaced):
    shutil.copytree(tiny_model(seed=1), "other")
    job.run(f"{flags} other --num-rollout 1 --save run")
    shutil.copy(tiny_model(seed=2) / "model.safetensors", "other")
    flag, resume = flags.split()[-1], "--load run --num-rollout 2 --dry-run"
    assert_refused(job.command(resume), flag[2:].replace("-", "_"), "other weights")
    assert job.command(f"{resume} {flag} {tiny_model(seed=2)}").code == (0 if may_be_replaced else 2)
