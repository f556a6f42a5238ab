"""Adapters on fused experts, against peft's `target_parameters` on plain transformers."""

import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny_multimodal
from relax_backends import (
    EmbeddedEngine,
    EngineConfig,
    LoraConfig,
    ModelConfig,
    Policy,
    TorchTrainer,
    TrainerConfig,
    inspect_model,
)
from relax_backends.model.adapters import adapter_shapes, check_lora, initial_adapters
from relax_backends.model.expert_adapters import expert_adapter
from relax_backends.trainer.export import export_bytes, export_model, merged_weights
from relax_core import InputError, Request, SamplingParams
from tiny_models import WITH_EXPERTS, load_reference, reference_log_probs
from tiny_wrappers import save_tiny_wrapper
from trainer_ranks import Likelihood, RankedTrainer, gradient

CONFIG = TrainerConfig(lr=1e-2, adam_eps=1e-2)
EVERYTHING = ("all-linear", "experts")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def inspect(folder, *targets, dtype="float32", rank=3):
    lora = LoraConfig(lora_rank=rank, lora_alpha=5, lora_target_modules=targets)
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu", dtype=dtype), lora=lora)


def trained(spec, samples, ranks=0, config=CONFIG):
    trainer = RankedTrainer(spec, config, ranks=ranks) if ranks else TorchTrainer(Policy(spec, trainable=True), config)
    for _ in range(2):
        trainer.step(samples, Likelihood())
    return trainer


def scores(model, samples):
    return np.concatenate([row[s.loss_mask] for s, row in zip(samples, model.log_probs(samples, 0.8), strict=True)])


def reference_scores(model, samples):
    return torch.cat([reference_log_probs(model, s.tokens, 0.8)[0][s.loss_mask[1:]] for s in samples])


def assert_scores_as(model, trainer, samples):
    np.testing.assert_allclose(reference_scores(model, samples).detach(), scores(trainer, samples), atol=2e-4)


def exported(spec, trainer, folder, kind="adapter"):
    trainer.save(folder / "checkpoint")
    spec = replace(spec, lora=spec.lora.model_copy(update={"lora_export": kind}))
    export_model(spec, folder / "checkpoint", folder / kind)
    return folder / kind


def made_by_peft(base, folder, parameters):
    torch.manual_seed(0)
    settings = {"target_modules": ["v_proj"], "target_parameters": parameters, "init_lora_weights": False}
    model = peft.get_peft_model(load_reference(base), peft.LoraConfig(r=3, lora_alpha=5, **settings))
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture
def samples(sample_of):
    return [sample_of([5, 6, 7], [8, 9, 10, 11]), sample_of([5, 6, 7], [8, 40, 41], holes=[4]), sample_of([9], [61])]


@pytest.fixture
def model(tiny_model):
    return lambda family="qwen3_moe": tiny_model(family)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, EVERYTHING) for family in WITH_EXPERTS),
        ("qwen3_moe", ["experts"]),
        ("gpt_oss", ["layers.0.mlp.experts.gate_up_proj", "layers.1.mlp.experts.down_proj"]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:.*adapter keys")
def test_expert_adapters_train_and_export_to_the_trainers_log_probs(model, samples, tmp_path, family, targets):
    trainer = trained(spec := inspect(model(family), *targets), samples)
    changed = [weight.any() for name, weight in trainer.weights() if ".experts." in name and name.endswith(".up")]
    assert changed
    assert all(changed)
    adapter, merged = (exported(spec, trainer, tmp_path, kind) for kind in ("adapter", "merged"))
    synced, weights = load_reference(spec.name), dict(trainer.merged_weights())
    assert_scores_as(synced, trainer.base(), samples)
    assert not synced.load_state_dict(weights, strict=False).unexpected_keys
    for each in (peft.PeftModel.from_pretrained(load_reference(spec.name), adapter), load_reference(merged), synced):
        assert_scores_as(each, trainer, samples)
    torch.testing.assert_close(dict(merged_weights(spec, tmp_path / "checkpoint")), weights, atol=0, rtol=0)
    assert export_bytes(spec) == sum(each.nbytes for each in load_file(adapter / "adapter_model.safetensors").values())


@pytest.mark.parametrize(
    ("family", "parameters"), [("qwen3_moe", BOTH), ("gpt_oss", BOTH), ("qwen3_moe", BOTH[:1]), ("gpt_oss", BOTH[1:])]
)
def test_expert_adapters_from_peft_take_its_step_and_stay_the_reference(model, samples, tmp_path, family, parameters):
    theirs = made_by_peft(model(family), tmp_path / "given", parameters)
    spec, before = inspect(tmp_path / "given"), reference_scores(theirs, samples)
    config = TrainerConfig(optimizer="sgd", lr=0.01, clip_grad=0, gradient_checkpointing=True)
    trainer = TorchTrainer(Policy(spec, trainable=True), config)
    trainer.step(samples, Likelihood())
    (-before.sum()).backward()
    torch.optim.SGD(theirs.parameters(), lr=0.01).step()
    ours = load_file(exported(spec, trainer, tmp_path) / "adapter_model.safetensors")
    torch.testing.assert_close(ours, peft.get_peft_model_state_dict(theirs), atol=1e-5, rtol=1e-4)
    assert np.abs(scores(trainer, samples) - before.detach().numpy()).max() > 0.1
    merged = TorchTrainer(Policy(inspect(tmp_path / "given", rank=0), trainable=True), config)
    for initial in (trainer.base(), merged):
        np.testing.assert_allclose(scores(initial, samples), before.detach(), atol=2e-4)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_omni_moe"])
@pytest.mark.filterwarnings("error:.*missing adapter keys", "ignore:.*unexpected adapter keys")
def test_expert_adapters_load_on_the_class_around_the_language_model(samples, tmp_path, family):
    is_omni = family == "qwen3_omni_moe"
    folder = tiny_multimodal.tiny_multimodal(family) if is_omni else save_tiny_wrapper(tmp_path / "model", family)
    trainer = trained(spec := inspect(folder, "experts"), samples)
    adapter = exported(spec, trainer, tmp_path)
    published = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    whole = peft.PeftModel.from_pretrained(published.from_pretrained(folder), adapter)
    assert_scores_as(whole.thinker if is_omni else whole, trainer, samples)
    torch.testing.assert_close(dict(Policy(inspect(adapter)).weights()), dict(trainer.weights()), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_expert_adapters_reach_the_engine(model, samples, sample_of, generate, family):
    spec = replace(inspect(model(family), "experts"), stop_token_ids=frozenset())
    trainer, served = trained(spec, samples), Policy(spec)
    served.load_weights(trainer.weights())
    request = Request(id="a", tokens=[5, 6, 7], seed=0, sampling=SamplingParams(max_new_tokens=6, temperature=0.8))
    (result,) = generate(EmbeddedEngine(served, EngineConfig(kv_cache_gib=0.01)), [request])
    drawn = [sample_of(request.tokens, result.tokens)]
    np.testing.assert_allclose(result.log_probs, scores(trainer, drawn), atol=1e-4)
    assert np.abs(result.log_probs - scores(trainer.base(), drawn)).max() > 0.01


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_expert_adapters_on_two_ranks_train_as_on_one(model, samples, tmp_path, family):
    made_by_peft(model(family), tmp_path / "given", BOTH)
    spec = inspect(tmp_path / "given")
    sharded, single = trained(spec, samples, 2), trained(spec, samples)
    np.testing.assert_allclose(scores(sharded, samples), scores(single, samples), atol=2e-4)
    base = sharded.call(lambda trainer: trainer.base().log_probs(samples, 0.8))
    np.testing.assert_allclose(np.concatenate(base), np.concatenate(single.base().log_probs(samples, 0.8)), atol=1e-4)
    sharded.save(tmp_path / "checkpoint")
    single.load(tmp_path / "checkpoint")
    merged = sharded.call(lambda trainer: dict(trainer.merged_weights()))
    torch.testing.assert_close(merged, dict(single.merged_weights()), atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_expert_adapters_resume_exactly_and_only_with_the_same_targets(model, samples, tmp_path, dtype):
    unbroken = trained(spec := inspect(model(), "experts", "q_proj", dtype=dtype), samples)
    unbroken.save(tmp_path)
    (resumed := TorchTrainer(Policy(spec, trainable=True), CONFIG)).load(tmp_path)
    assert resumed.step(samples, Likelihood()) == unbroken.step(samples, Likelihood())
    torch.testing.assert_close(dict(resumed.weights()), dict(unbroken.weights()), atol=0, rtol=0)
    targets = "experts.down_proj experts.gate_up_proj q_proj"
    with pytest.raises(InputError, match=f"--lora-rank 3 --lora-alpha 5 --lora-target-modules {targets}"):
        export_model(inspect(model()), tmp_path, tmp_path / "out")
    assert adapter_shapes(inspect(model(), *targets.split())) == adapter_shapes(spec)


def test_expert_adapter_is_oriented_as_a_linear_layer_and_is_off_for_the_reference(model):
    module = Policy(inspect(model("gpt_oss"), "experts.gate_up_proj"), trainable=True).module
    experts = module.model.layers[0].mlp.experts
    down, up, scale = expert_adapter(experts, "gate_up_proj")
    assert (down.shape, up.shape, scale) == ((4, 3, 32), (4, 64, 3), 5 / 3)
    assert all(matrix.is_contiguous() and matrix.requires_grad for matrix in (down, up))
    assert expert_adapter(experts, "down_proj") is None
    with initial_adapters(module):
        assert expert_adapter(experts, "gate_up_proj") is None


@pytest.mark.parametrize(
    ("family", "targets"), [("deepseek_v3", ["down_proj"]), ("qwen3_next", []), ("lfm2_moe", ["all-linear"])]
)
def test_experts_that_are_not_named_and_convolutions_get_no_adapters(model, family, targets):
    spec = inspect(model(family), *targets)
    layers = dict(spec.skeleton.named_modules())
    assert {type(layers[name.partition(".lora_")[0]]) for name in adapter_shapes(spec)} == {torch.nn.Linear}


def test_lora_check_says_how_to_name_the_experts(model):
    with pytest.raises(InputError, match=r"Its fused experts are experts, or experts\.gate_up_proj and"):
        check_lora(inspect(model(), "gate_up_proj"))


@pytest.mark.parametrize("family", ["phimoe", "llama4_text"])
def test_lora_leaves_out_a_router_that_subclasses_a_linear_layer(tiny_model, samples, family):
    spec = inspect(tiny_model(family, num_local_experts=4, intermediate_size_mlp=16))
    gradients, _ = gradient(trained(spec, samples), samples, Likelihood())
    assert gradients
    assert not any("router" in name for name in gradients)


def test_lora_refuses_a_given_adapter_of_the_router(model, tmp_path):
    made_by_peft(model(), tmp_path, ["mlp.gate.weight"])
    with pytest.raises(InputError, match=r"changes model\.layers\.0\.mlp\.gate, .* merge_and_unload"):
        check_lora(inspect(tmp_path))
