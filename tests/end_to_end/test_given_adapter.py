"""Training on from an adapter that peft itself made."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from end_to_end.jobs import assert_refused, column, weights
from relax_backends import LoraConfig, ModelConfig, Policy, TorchTrainer, TrainerConfig, inspect_model
from relax_backends.model.peft_adapter import adapter_settings
from relax_core import Prompt, Sample
from tiny_models import load_reference, reference_log_probs
from trainer_ranks import Likelihood, RankedTrainer

TOKENS = [5, 17, 40, 8, 61]


def save_adapter(base, folder="theirs", *, safe=True, **settings):
    torch.manual_seed(0)
    usual = {"r": 4, "lora_alpha": 3, "target_modules": ["q_proj", "up_proj"], "lora_dropout": 0.1}
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **usual | settings)
    peft.get_peft_model(load_reference(base), config).save_pretrained(folder, safe_serialization=safe)


def log_probs(model):
    return reference_log_probs(model.eval(), TOKENS)[0].detach().numpy()


def adapted(base, folder):
    return log_probs(peft.PeftModel.from_pretrained(load_reference(base), folder))


def restate(**changes):
    file = Path("theirs/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        ("llama", {"use_rslora": True}, 2),
        ("llama", {"target_modules": r".*1\.self_attn\.[kv]_proj", "safe": False}, 0),
        ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True}, 0),
    ],
)
def test_given_adapter_is_the_start_the_reference_and_a_frozen_model(tiny_model, tmp_path, family, settings, ranks):
    save_adapter(tiny_model(family), folder := str(tmp_path / "theirs"), **settings)
    sample = Sample.from_prompt(Prompt(tokens=TOKENS[:1]))
    sample.append_sampled(TOKENS[1:], [0.0] * 4, [0] * 4)

    def gap(model):
        return np.abs(model.log_probs([sample], 1.0)[0][1:] - adapted(tiny_model(family), folder)).max()

    config, training = ModelConfig(hf_checkpoint=folder, device="cpu"), TrainerConfig(lr=0.05)
    spec = inspect_model(config, lora=LoraConfig(**adapter_settings(folder)))
    trainer = RankedTrainer(spec, training, ranks=2) if ranks else TorchTrainer(Policy(spec, trainable=True), training)
    assert gap(trainer) < 1e-4
    trainer.step([sample], Likelihood())
    assert gap(trainer) > 0.05
    start = trainer.call(lambda own: own.base().log_probs([sample], 1.0)) if ranks else None
    np.testing.assert_allclose(
        (start or trainer.base().log_probs([sample], 1.0))[0][1:], adapted(tiny_model(family), folder), atol=1e-4
    )
    assert gap(TorchTrainer(Policy(inspect_model(config), trainable=True), training)) < 1e-4


def test_given_adapter_trains_on_resumes_and_exports(job, tiny_model):
    save_adapter(tiny_model(), use_rslora=True)
    flags = "--hf-checkpoint theirs --kl-loss-coef 0.1 --lr 1e-2"
    job.run(f"{flags} --num-rollout 3 --save unbroken")
    job.run(f"{flags} --save run")
    job.load("run --num-rollout 3 --save-hf out")
    job.load("run --export-only --lora-export merged --save-hf merged")
    assert weights("run") == weights("unbroken")
    assert column("run", "train/kl")[1] == pytest.approx(0, abs=1e-6)
    before, after = (load_file(f"{name}/adapter_model.safetensors") for name in ("theirs", "out"))
    assert before.keys() == after.keys()
    assert all(0 < (after[name] - before[name]).abs().max() < 0.04 for name in before)
    stated = json.loads(Path("out/adapter_config.json").read_text())
    assert (stated["r"], stated["lora_alpha"], stated["use_rslora"]) == (4, 3, True)
    np.testing.assert_allclose(log_probs(load_reference("merged")), adapted(tiny_model(), "out"), atol=1e-4)
    save_adapter(tiny_model(), use_rslora=True, target_modules=["q_proj"])
    assert_refused(job.command("--load run --num-rollout 4"), "another model")


def test_given_adapter_is_merged_for_full_training_and_takes_another_base(job, tiny_model):
    save_adapter(tiny_model())
    expected = adapted(tiny_model(), "theirs")
    restate(base_model_name_or_path="/their/own/disk")
    assert_refused(job.attempt("--hf-checkpoint theirs"), "/their/own/disk", "--adapter-base")
    shutil.copytree(tiny_model(), "base")
    flags = "--hf-checkpoint theirs --adapter-base base"
    assert_refused(job.attempt(f"{flags} --save-hf base --overwrite"), "Choose another")
    job.run(f"{flags} --lora-rank 0 --lr 1e-9 --num-rollout 1 --save run --save-hf out")
    np.testing.assert_allclose(log_probs(load_reference("out")), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("stated", "flags", "cause"),
    [
        ({}, "--lora-rank 8", "has 4, not 8"),
        ({}, "--lora-alpha 8", "has 3, not 8"),
        ({}, "--lora-target-modules q_proj", "adapts model.layers.0.mlp.up_proj"),
        ({"r": 2}, "", "does not fit"),
        ({"use_dora": True}, "", "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "", "modules_to_save"),
        ({"rank_pattern": {"q_proj": 2}}, "", "rank_pattern"),
        ({"init_lora_weights": "pissa_niter_4"}, "", "init_lora_weights"),
        ({"peft_type": "IA3"}, "", "IA3"),
    ],
)
def test_given_adapter_is_refused_by_the_setting_that_does_not_fit(job, tiny_model, stated, flags, cause):
    save_adapter(tiny_model())
    restate(**stated)
    assert_refused(job.attempt(f"--hf-checkpoint theirs {flags} --dry-run"), cause)


@pytest.mark.parametrize("up", [0.0, 1.0])
def test_given_adapter_may_cover_other_layers_only_if_it_leaves_them_alone(job, tiny_model, up):
    save_adapter(tiny_model())
    file = "theirs/adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    key = "base_model.model.model.vision_tower.layers.0.self_attn.q_proj.lora_{}.weight".format
    save_file(tensors | {key("A"): torch.ones(4, 8), key("B"): torch.full((8, 4), up)}, file)
    outcome = job.attempt("--hf-checkpoint theirs --dry-run")
    assert (outcome.code, "vision_tower" in outcome.log) == ((2, True) if up else (0, False))
