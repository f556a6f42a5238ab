"""Each rank reads its own rows of the model that transformers would load, and never holds the rest."""

import json
import shutil
import sys
from dataclasses import replace
from unittest.mock import patch

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_multimodal
from relax_backends import LoraConfig, ModelConfig, Policy, ShardedTrainer, TrainerConfig, inspect_model
from relax_backends.families import registry
from relax_backends.families.family import Family
from relax_backends.layers.attention import Attention
from relax_backends.layers.mlp import GatedMlp
from relax_backends.layers.norms import RMSNorm, ZeroCenteredRMSNorm
from relax_backends.model.loading import load_module
from relax_backends.model.stored_model import StoredModel
from relax_core import InputError
from tiny_models import FAST_FAMILIES, WITH_EXPERTS, load_reference, save_tiny_model
from tiny_quantised import save_quantised
from tiny_wrappers import save_tiny_wrapper
from trainer_ranks import RankedTrainer, peak_growth, whole, workers


def inspect(folder, lora=None, dtype="float32"):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu", dtype=dtype), lora=lora)


def assert_reads_as_transformers(folder, dtype=torch.float32):
    spec = inspect(folder)
    stored, expected = StoredModel(spec, dtype), load_module(spec, dtype)
    actual = {}
    for name, parameter in stored.module.named_parameters():
        # The last of these is empty.
        spans = [slice(0, 1), slice(1, len(parameter) + 1), slice(len(parameter) + 1, len(parameter) + 2)]
        actual[name] = torch.cat([stored.read(name, rows).to(expected.get_parameter(name).dtype) for rows in spans])
    torch.testing.assert_close(actual, dict(expected.named_parameters()), atol=0, rtol=0)
    torch.testing.assert_close(dict(stored.module.named_buffers()), dict(expected.named_buffers()), atol=0, rtol=0)
    assert stored.module.config._attn_implementation == expected.config._attn_implementation


@pytest.mark.parametrize("family", [*FAST_FAMILIES, "gpt2", "mamba", "mixtral", "gpt_neox"])
def test_stored_model_reads_each_family_as_transformers_does(tiny_model, family):
    assert_reads_as_transformers(tiny_model(family), torch.bfloat16 if family in WITH_EXPERTS else torch.float32)


@pytest.mark.parametrize("family", [*tiny_multimodal.FAMILIES, "gemma4"])
def test_stored_model_reads_encoders(tmp_path, family):
    save = save_tiny_wrapper if family == "gemma4" else tiny_multimodal.save_tiny_multimodal
    assert_reads_as_transformers(save(tmp_path, family))


@pytest.mark.parametrize(("family", "kind"), [("deepseek_v3", "blocks"), ("llama", "tensors"), ("gpt_oss", "mxfp4")])
def test_stored_model_reads_quantised_weights(tiny_model, tmp_path, family, kind):
    assert_reads_as_transformers(save_quantised(tiny_model(family, intermediate_size=64), tmp_path, kind)[0])


@pytest.fixture
def rewritten(tiny_model, tmp_path):
    def rewrite(change, family="llama", **overrides):
        folder = shutil.copytree(tiny_model(family, **overrides), tmp_path / "model")
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
        return folder

    return rewrite


EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: {"lm_head.weight": stored.pop(EMBEDDING), **stored},
        lambda stored: stored | {"lm_head.weight": stored[EMBEDDING].clone()},
        lambda stored: stored | {"lm_head.weight": stored[EMBEDDING] + 1},
        lambda stored: {name.removeprefix("model."): tensor for name, tensor in stored.items()},
    ],
    ids=["as the head", "twice", "unequal", "no prefix"],
)
def test_stored_model_ties_a_head_as_transformers_does(rewritten, change):
    assert_reads_as_transformers(rewritten(change, tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: {k: v for k, v in stored.items() if k != EMBEDDING}, "lacks 1 of its weights"),
        (lambda stored: stored | {EMBEDDING: stored[EMBEDDING][1:].clone()}, "config.json implies"),
        (lambda stored: {k: v for k, v in stored.items() if "experts.0.up" not in k}, "config.json implies"),
    ],
)
def test_sharded_refuses_files_that_do_not_fit_on_every_rank(rewritten, change, message):
    with pytest.raises(InputError, match=message):
        RankedTrainer(inspect(rewritten(change, "qwen3_moe")), TrainerConfig())


@pytest.mark.parametrize(
    ("family", "adapted", "lora"),
    [
        ("gemma3_text", None, None),
        ("qwen3_moe", None, LoraConfig(lora_rank=2, lora_target_modules=["all-linear", "experts"])),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}, None),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}, None),
    ],
)
def test_sharded_policy_starts_as_the_single_one(tiny_model, tmp_path, family, adapted, lora):
    folder = tiny_model(family)
    if adapted:
        config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **adapted)
        peft.get_peft_model(load_reference(folder), config).save_pretrained(folder := tmp_path)
    spec = inspect(folder, lora)
    sharded = RankedTrainer(spec, TrainerConfig(), ranks=3)
    actual = sharded.call(
        lambda t: {name: whole(shard.detach()) for name, shard in t._policy.module.named_parameters()}
    )
    torch.testing.assert_close(actual, dict(Policy(spec, trainable=True).module.named_parameters()), atol=1e-6, rtol=0)


def test_sharded_checks_a_family_that_was_declared_outside(spec_of):
    spec = spec_of("olmo2")

    def build(_, norm=RMSNorm):
        wide = type("Wide", (Attention,), {"norm_span": "all heads"})
        parts = {"Olmo2MLP": GatedMlp, "Olmo2RMSNorm": norm, "Olmo2Attention": wide}
        with patch.dict(registry.FAMILIES, olmo2=Family("olmo2", parts)):
            return ShardedTrainer(replace(spec), TrainerConfig())._policy.is_fast

    assert workers(2, "gloo").each(build) == [True, True]
    for error in workers(2, "gloo").each(lambda trainers: build(trainers, ZeroCenteredRMSNorm)):
        assert "does not compute what" in str(error)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("llama", {"intermediate_size": 4096}), ("qwen3_moe", {"moe_intermediate_size": 256, "num_experts": 16})],
)
def test_sharded_rank_never_holds_half_of_the_model(spec_of, tmp_path, record_property, family, sizes):
    folder = save_tiny_model(tmp_path / "model", family, hidden_size=256, num_hidden_layers=12, **sizes)
    load_reference(folder).bfloat16().save_pretrained(folder)  # As models are published.
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    small, spec, config = spec_of(family), inspect(folder), TrainerConfig(optimizer="sgd")

    def measure(_):
        ShardedTrainer(small, config)  # The first one also imports modules.
        trainer, loading = peak_growth(lambda: ShardedTrainer(spec, config))
        saving = peak_growth(lambda: trainer.snapshot().on_host().write(tmp_path / "saved"))[1]
        torch.distributed.barrier()
        return loading, saving, peak_growth(lambda: trainer.load(tmp_path / "saved"))[1]

    shares = torch.tensor(workers(4, "gloo").each(measure)).amax(0) / (4 * spec.parameter_count)
    record_property("loading, saving, resuming", shares.tolist())
    assert shares.max() < 0.5, shares
