"""Adapters in the trainers, the engine and the exports, against peft on plain transformers."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from transformers import AutoTokenizer

import tiny_multimodal
from relax_backends import (
    EmbeddedEngine,
    EngineConfig,
    LoraConfig,
    ModelConfig,
    Policy,
    TorchCritic,
    TorchTrainer,
    TrainerConfig,
    inspect_model,
)
from relax_backends.memory import LIBRARIES, Workload, trainer_estimate
from relax_backends.model import adapters
from relax_backends.model.adapters import check_lora
from relax_backends.model.linear import FastLinear
from relax_backends.trainer.export import export_model, merged_weights
from relax_core import InputError, Prompt, Request, RunError, Sample, SamplingParams
from relax_core.sample import Media
from tiny_models import load_reference, reference_log_probs
from trainer_ranks import Likelihood, RankedTrainer, gradient, host_as_accelerator, saved_weights

# With a large epsilon, rounding in a gradient near zero does not become a whole step.
CONFIG = TrainerConfig(lr=1e-2, adam_eps=1e-2)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def inspect(folder):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu"))


def adapted(spec, **settings):
    return replace(spec, lora=LoraConfig(**{"lora_rank": 3, "lora_alpha": 5, **settings}))


def trained(spec, samples, ranks=0, config=CONFIG):
    """After two steps, since only the second changes both matrices of an adapter. 0 ranks is one device."""
    trainer = RankedTrainer(spec, config, ranks=ranks) if ranks else TorchTrainer(Policy(spec, trainable=True), config)
    for _ in range(2):
        trainer.step(samples, Likelihood())
    return trainer


def scores(model, samples):
    return np.concatenate([row[s.loss_mask] for s, row in zip(samples, model.log_probs(samples, 0.8), strict=True)])


def reference_scores(model, samples):
    return torch.cat([reference_log_probs(model, s.tokens, 0.8)[0][s.loss_mask[1:]] for s in samples])


def exported(spec, trainer, folder, kind):
    trainer.save(folder / "checkpoint")
    spec = replace(spec, lora=spec.lora.model_copy(update={"lora_export": kind}))
    export_model(spec, folder / "checkpoint", folder / kind)
    return folder / kind


@pytest.fixture
def samples(sample_of):
    return [sample_of([5, 6, 7], [8, 9, 10, 11]), sample_of([5, 6, 7], [8, 40, 41], holes=[4]), sample_of([9], [61])]


@pytest.mark.parametrize(
    ("family", "overrides", "targets"),
    [
        ("llama", {"tie_word_embeddings": True}, [*ATTENTION, "gate_proj", "up_proj", "down_proj"]),
        ("qwen3_moe", {}, ATTENTION),
        ("gpt2", {}, ["c_attn", "c_proj", "c_fc"]),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_log_probs_and_gradients_are_those_of_peft(spec_of, samples, family, overrides, targets):
    spec = adapted(spec_of(family, **overrides))
    trainer = trained(spec, samples, config=CONFIG.model_copy(update={"gradient_checkpointing": family == "llama"}))
    settings = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets)
    model = peft.inject_adapter_in_model(settings, load_reference(spec.name)).eval()
    assert not model.load_state_dict(dict(trainer.weights()), strict=False).unexpected_keys
    expected = reference_scores(model, samples)
    np.testing.assert_allclose(scores(trainer, samples), expected.detach(), atol=1e-4)
    (-expected.sum()).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(gradient(trainer, samples, Likelihood())[0], gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "overrides", "targets"),
    [
        ("llama", {"tie_word_embeddings": True}, ()),
        ("qwen2", {}, ("layers.1.self_attn.q_proj", "down_proj")),
        ("qwen3_moe", {"mlp_only_layers": [0]}, ()),
        ("gpt2", {}, ()),
    ],
)
@pytest.mark.filterwarnings("error:.*adapter keys")
def test_lora_exports_and_merged_weights_give_the_trainers_log_probs(
    tiny_model, samples, tmp_path, family, overrides, targets
):
    spec = adapted(inspect(tiny_model(family, **overrides)), lora_target_modules=targets)
    trainer = trained(spec, samples)
    adapter, merged = (exported(spec, trainer, tmp_path, kind) for kind in ("adapter", "merged"))
    synced, weights = load_reference(spec.name), dict(trainer.merged_weights())
    assert not synced.load_state_dict(weights, strict=False).unexpected_keys
    for model in (peft.PeftModel.from_pretrained(load_reference(spec.name), adapter), load_reference(merged), synced):
        np.testing.assert_allclose(reference_scores(model, samples).detach(), scores(trainer, samples), atol=1e-4)
    torch.testing.assert_close(dict(merged_weights(spec, tmp_path / "checkpoint")), weights, atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained(adapter).chat_template


def test_lora_base_is_the_untrained_model_and_leaves_the_adapters_on(spec_of, samples):
    trainer = trained(spec := adapted(spec_of()), samples)
    before, expected = scores(trainer, samples), reference_scores(load_reference(spec.name), samples).detach().numpy()
    assert np.abs(before - expected).max() > 0.1
    np.testing.assert_allclose(scores(trainer.base(), samples), expected, atol=1e-5)
    with pytest.raises(ValueError, match="first token"):
        trainer.base().log_probs([replace(samples[2], loss_mask=np.array([True, True]))], 1.0)
    np.testing.assert_equal(scores(trainer, samples), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_policies_start_alike_and_hold_the_base_once(spec_of, dtype):
    spec = adapted(spec_of(dtype=str(dtype).removeprefix("torch.")))
    torch.manual_seed(1)
    learner = Policy(spec, trainable=True)
    torch.manual_seed(2)
    torch.testing.assert_close(dict(Policy(spec).weights()), dict(learner.weights()), atol=0, rtol=0)
    assert all(".lora_" in name and master.dtype is torch.float32 for name, master in learner.masters.items())
    assert {weight.dtype for weight in learner.module.parameters()} == {dtype}
    assert type(learner.module.model.layers[0].mlp.up_proj.base_layer) is FastLinear


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_engine_drops_its_cache_of_earlier_adapters(spec_of, samples, sample_of, before_each_pass, family):
    spec = replace(adapted(spec_of(family)), stop_token_ids=frozenset())
    trainer, served = trained(spec, samples), Policy(spec)
    engine = EmbeddedEngine(served, EngineConfig(kv_cache_gib=0.01))
    request = Request(id="a", tokens=[5, 6, 7, 8], seed=0, sampling=SamplingParams(max_new_tokens=8, temperature=0.8))

    async def updated_midway():
        loop, passes = asyncio.get_running_loop(), []

        def update(*_):
            passes.append(1)
            if len(passes) == 3:
                asyncio.run_coroutine_threadsafe(engine.update_weights(1, trainer.weights()), loop)

        before_each_pass(served, update)
        return await asyncio.wait_for(engine.generate(request), 120)

    result = asyncio.run(updated_midway())
    assert set(result.versions) == {0, 1}
    sample = sample_of(request.tokens, result.tokens)
    expected = np.where(result.versions, scores(trainer, [sample]), scores(trainer.base(), [sample]))
    np.testing.assert_allclose(result.log_probs, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_sleep_frees_the_base_too_and_a_load_continues_exactly(spec_of, samples, device, tmp_path, dtype):
    spec = adapted(spec_of(device=device, dtype=dtype))
    unbroken, resumed = trained(spec, samples), TorchTrainer(Policy(spec, trainable=True), CONFIG)
    base = [weight for name, weight in unbroken._policy.module.named_parameters() if ".lora_" not in name]
    for weight in base:
        # On a CPU they may be mapped from the model's file, which cannot be freed.
        weight.data = weight.data.clone()
    with host_as_accelerator():
        unbroken.sleep()
    left = sum(weight.untyped_storage().nbytes() for weight in base)
    unbroken.save(tmp_path)
    for use in (unbroken.merged_weights, lambda: scores(unbroken.base(), samples)):
        with pytest.raises(RunError, match="asleep"):
            use()
    unbroken.wake()
    assert left == 0
    resumed.load(tmp_path)
    assert resumed.step(samples, Likelihood()) == unbroken.step(samples, Likelihood())
    torch.testing.assert_close(dict(resumed.weights()), dict(unbroken.weights()), atol=0, rtol=0)
    assert all(".lora_" in name for name in saved_weights(tmp_path))


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("qwen3", "float32", 1e-4), ("gpt2", "float32", 1e-4), ("llama", "bfloat16", 0.2)],
)
def test_lora_on_two_ranks_trains_as_on_one(spec_of, samples, tmp_path, family, dtype, tolerance):
    spec, config = adapted(spec_of(family, dtype=dtype)), CONFIG.model_copy(update={"gradient_checkpointing": True})
    sharded, single = trained(spec, samples, 2, config), trained(spec, samples)
    base = sharded.call(lambda trainer: trainer.base().log_probs(samples, 0.8))
    for actual, model in ((base, single.base()), (sharded.log_probs(samples, 0.8), single)):
        expected = model.log_probs(samples, 0.8)
        np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=tolerance)
    sharded.save(tmp_path)
    single.load(tmp_path)
    merged = sharded.call(lambda trainer: dict(trainer.merged_weights()))
    torch.testing.assert_close(merged, dict(single.merged_weights()), atol=tolerance / 20, rtol=0)
    torch.testing.assert_close(dict(sharded.weights()), dict(single.weights()), atol=0, rtol=0)


@pytest.mark.parametrize("family", tiny_multimodal.FAMILIES)
@pytest.mark.filterwarnings("error:.*missing adapter keys", "ignore:.*unexpected adapter keys")
def test_lora_adapts_only_the_language_model_of_a_multimodal_model(tmp_path, family):
    folder, image = tiny_multimodal.tiny_multimodal(family), tiny_multimodal.write_image(tmp_path / "image.png")
    spec = adapted(inspect(folder))
    given = tiny_multimodal.reference_inputs(
        folder, f"see {tiny_multimodal.PLACEHOLDERS[family]['image']} it", [image]
    )
    tokens = given["input_ids"][0].numpy()
    media = Media(
        kind="image",
        digest="image",
        positions=np.flatnonzero(tokens == spec.architecture.image_token_id),
        inputs={name: given[name].numpy() for name in spec.media_family.inputs["image"]},
        file=b"",
    )
    sample = Sample.from_prompt(Prompt(tokens=tokens, media=(media,)))
    sample.loss_mask[-3:] = True
    trainer = trained(spec, [sample])
    assert all(name.startswith(spec.language_model) for name, _ in trainer.weights())
    adapter, merged = (exported(spec, trainer, tmp_path, kind) for kind in ("adapter", "merged"))
    load, expected = tiny_multimodal.load_reference, scores(trainer, [sample])
    for model in (peft.PeftModel.from_pretrained(load(folder), adapter), load(merged)):
        log_probs = (model(**given).logits[0, -4:-1] / 0.8).log_softmax(-1).detach()
        np.testing.assert_allclose(log_probs[range(3), tokens[-3:]], expected, atol=1e-4)
    assert tiny_multimodal.load_processor(adapter).image_processor
    np.testing.assert_allclose(scores(trained(spec, [sample], 2), [sample]), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_critic_trains_its_adapters_and_its_head(spec_of, samples, family):
    critic = TorchCritic(adapted(spec_of(family)), CONFIG)
    before = {name: weight.clone() for name, weight in critic.weights()}
    for _ in range(3):
        critic.step(samples, Likelihood())
    assert {name for name in before if ".lora_" not in name} == {"lm_head.weight", "lm_head.bias"}
    assert not any(torch.equal(weight, before[name]) for name, weight in critic.weights())
    assert scores(critic, samples).mean() > 0


@pytest.mark.parametrize("other", [None, {"lora_rank": 4}, {"lora_alpha": 6.0}, {"lora_target_modules": ATTENTION}])
def test_lora_checkpoint_of_other_settings_is_refused_with_its_own(spec_of, tmp_path, other):
    spec = adapted(spec_of(), lora_target_modules=["v_proj", "q_proj"])
    TorchTrainer(Policy(spec, trainable=True), CONFIG).save(tmp_path / "saved")
    spec = replace(spec, lora=other and spec.lora.model_copy(update=other))
    message = "--lora-rank 3 --lora-alpha 5 --lora-target-modules q_proj v_proj"
    with pytest.raises(InputError, match=message):
        TorchTrainer(Policy(spec, trainable=True), CONFIG).load(tmp_path / "saved")
    with pytest.raises(InputError, match=message):
        export_model(spec, tmp_path / "saved", tmp_path / "out")


def test_lora_refuses_a_checkpoint_of_whole_weights(spec_of, tmp_path):
    TorchTrainer(Policy(spec_of(), trainable=True), CONFIG).save(tmp_path)
    assert "lora_alpha" not in json.loads((tmp_path / "trainer.json").read_text())
    with pytest.raises(InputError, match="without --lora-rank"):
        merged_weights(adapted(spec_of()), tmp_path)


@pytest.mark.parametrize(
    ("family", "targets", "message"),
    [
        ("llama", ["q_proj", "v_prj"], "'v_prj' matches no .* Did you mean 'v_proj'"),
        ("llama", ["proj"], "'proj' matches no"),
        ("llama", ["lm_head"], "the head"),
        ("qwen3_moe", ["gate_proj"], "fused experts"),
        ("mamba", [], "peft cannot adapt"),
    ],
)
def test_lora_check_names_a_target_that_cannot_be_adapted(spec_of, family, targets, message):
    with pytest.raises(InputError, match=message):
        check_lora(adapted(spec_of(family), lora_target_modules=targets))


def test_lora_check_gives_the_command_that_installs_peft(spec_of, monkeypatch):
    monkeypatch.setattr(adapters, "find_spec", lambda _: None)
    check_lora(spec_of())
    with pytest.raises(InputError, match=r"relax-backends\[lora\]"):
        check_lora(adapted(spec_of()))


@pytest.mark.parametrize("lora", [False, True])
def test_memory_estimate_is_what_the_actor_the_critic_and_a_teacher_hold(spec_of, samples, lora):
    teacher = spec_of(dtype="bfloat16", tie_word_embeddings=False)
    spec = adapted(teacher) if lora else teacher
    trainers = [trained(spec, samples), TorchCritic(spec, CONFIG)]
    trainers[1].step(samples, Likelihood())
    held = list(Policy(teacher).module.parameters())
    for trainer in trainers:
        held += [*trainer._policy.module.parameters(), *trainer._policy.masters.values()]
        held += [moment for moment in trainer._optimizer.state().values() if moment.ndim]
    work = Workload(longest_trained=8, longest_generated=8, samples_per_step=3, beside=(teacher,), critic=spec)
    estimate = trainer_estimate(spec, CONFIG, work).resident - LIBRARIES
    assert estimate == pytest.approx(sum(tensor.nbytes for tensor in held), rel=0.005)
