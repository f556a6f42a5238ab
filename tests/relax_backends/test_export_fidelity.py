"""An export is the model that was given, with new weights."""

import json
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_multimodal
from relax_backends import LoraConfig, ModelConfig, Policy, TorchCritic, TorchTrainer, TrainerConfig, inspect_model
from relax_backends.trainer.export import checkpoint_bytes, export_bytes, export_model
from tiny_models import reference_log_probs
from tiny_wrappers import WRAPPERS, save_tiny_wrapper
from trainer_ranks import Likelihood

CONFIG = TrainerConfig(lr=1e-2)
NEVER_LOADED = "mtp.fc.weight"


def inspect(folder, lora=None, **settings):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu", **settings), lora=lora)


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def rewrite_weights(folder, change):
    save_file({k: v.clone() for k, v in change(tensors_in(folder)).items()}, folder / "model.safetensors")


def stated(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def published(folder):
    return getattr(transformers, stated(folder)["architectures"][0]).from_pretrained(folder).eval()


def assert_scores_as(model, trainer, sample):
    (expected,) = trainer.log_probs([sample], 1.0)
    actual = reference_log_probs(model, sample.tokens)[0].detach().numpy()
    np.testing.assert_allclose(actual[sample.loss_mask[1:]], expected[sample.loss_mask], atol=2e-4)


@pytest.fixture
def sample(sample_of):
    return sample_of([5, 6, 7], [8, 9, 10])


@pytest.fixture
def train_and_export(sample, tmp_path):
    def run(spec, **options):
        trainer = TorchTrainer(Policy(spec, trainable=True), CONFIG)
        trainer.step([sample], Likelihood())
        trainer.save(tmp_path / "checkpoint")
        export_model(spec, tmp_path / "checkpoint", tmp_path / "out", **options)
        return trainer, tmp_path / "out"

    return run


@pytest.fixture(scope="module", params=WRAPPERS)
def wrapper(request, tmp_path_factory):
    folder = save_tiny_wrapper(tmp_path_factory.mktemp(request.param), request.param)
    rewrite_weights(folder, lambda tensors: tensors | {NEVER_LOADED: torch.rand(3, 2)})
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    return folder


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(tie_word_embeddings=True), tmp_path / "model")


@pytest.mark.parametrize("lora", [None, LoraConfig(lora_rank=2, lora_export="merged")], ids=["full", "merged"])
def test_export_of_a_wrapper_has_its_class_and_all_its_weights(wrapper, train_and_export, sample, lora):
    trainer, out = train_and_export(inspect(wrapper, lora))
    before, after = tensors_in(wrapper), tensors_in(out)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert after.keys() == before.keys()
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    for name in ("config.json", "preprocessor_config.json", "tokenizer_config.json", "generation_config.json"):
        assert stated(out, name) == stated(wrapper, name)
    assert_scores_as(published(out), trainer, sample)


@pytest.mark.filterwarnings("error:.*adapter keys")
def test_export_of_a_wrappers_adapter_works_on_its_own_class_and_trains_on(wrapper, train_and_export, sample):
    trainer, out = train_and_export(inspect(wrapper, lora := LoraConfig(lora_rank=2)))
    with pytest.raises(AssertionError):
        assert_scores_as(published(wrapper), trainer, sample)
    assert_scores_as(peft.PeftModel.from_pretrained(published(wrapper), out), trainer, sample)
    automatic = (
        peft.AutoPeftModelForCausalLM if stated(out, "adapter_config.json")["task_type"] else peft.AutoPeftModel
    )
    assert_scores_as(automatic.from_pretrained(out), trainer, sample)
    torch.testing.assert_close(dict(Policy(inspect(out, lora)).weights()), dict(trainer.weights()), atol=0, rtol=0)


@pytest.mark.filterwarnings("error:.*missing adapter keys", "ignore:.*unexpected adapter keys")
def test_export_of_qwen3_omni_keeps_the_talker_and_adapts_the_whole_class(tmp_path, train_and_export, sample):
    folder = shutil.copytree(tiny_multimodal.tiny_multimodal("qwen3_omni_moe"), tmp_path / "model")
    rewrite_weights(folder, lambda tensors: tensors | {"talker.model.norm.weight": torch.rand(32)})
    trainer, out = train_and_export(inspect(folder))
    assert stated(out) == stated(folder)
    assert tensors_in(out).keys() == tensors_in(folder).keys()
    assert tensors_in(out)["talker.model.norm.weight"].equal(tensors_in(folder)["talker.model.norm.weight"])
    assert_scores_as(published(out).thinker, trainer, sample)
    trainer, out = train_and_export(inspect(folder, LoraConfig(lora_rank=2)))
    assert_scores_as(peft.PeftModel.from_pretrained(published(folder), out).thinker, trainer, sample)


def test_export_of_an_adapter_is_refused_by_a_class_that_it_would_leave_unchanged(tmp_path, train_and_export):
    folder = save_tiny_wrapper(tmp_path / "model", "qwen3_5")
    _, out = train_and_export(inspect(folder, LoraConfig(lora_rank=2)))
    with pytest.raises(ValueError, match="not found"):
        peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), out)


def test_export_keeps_experts_transposed_as_qwen3_vl_publishes_them(tmp_path, train_and_export):
    folder = shutil.copytree(tiny_multimodal.tiny_multimodal("qwen3_vl"), tmp_path / "model")
    config = stated(folder)
    for part in (config, config["text_config"], config["vision_config"]):
        del part["model_type"]
    config["text_config"] |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    transformers.Qwen3VLMoeForConditionalGeneration(transformers.Qwen3VLMoeConfig(**config)).save_pretrained(folder)
    rewrite_weights(folder, lambda ws: {k: w.mT.contiguous() if ".experts." in k else w for k, w in ws.items()})
    trainer, out = train_and_export(inspect(folder))
    assert {k: w.shape for k, w in tensors_in(out).items()} == {k: w.shape for k, w in tensors_in(folder).items()}
    torch.testing.assert_close(dict(published(out).named_parameters()), dict(trainer.weights()), atol=0, rtol=0)


def tied_under_both_names(folder):
    rewrite_weights(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})


def body_without_prefix(folder):
    rewrite_weights(folder, lambda tensors: {name.removeprefix("model."): each for name, each in tensors.items()})


def sharded(folder):
    model = published(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="20KB")


def pickled(folder):
    torch.save(published(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("arrange", [tied_under_both_names, body_without_prefix, sharded, pickled])
def test_export_leaves_no_old_weight_however_the_files_hold_them(folder, train_and_export, sample, arrange):
    arrange(folder)
    trainer, out = train_and_export(inspect(folder))
    assert_scores_as(published(out), trainer, sample)
    trained = list(dict(trainer.weights()).values())
    assert all(any(tensor.equal(each) for each in trained) for tensor in tensors_in(out).values())


@pytest.mark.parametrize(
    ("computed", "lora", "chosen", "expected"),
    [
        ("bfloat16", None, None, "bfloat16"),
        ("bfloat16", None, torch.float32, "float32"),
        ("float32", None, None, "float32"),
        ("float32", None, torch.bfloat16, "bfloat16"),
        ("bfloat16", LoraConfig(lora_rank=2, lora_export="merged"), None, "float32"),
    ],
)
def test_export_has_the_models_type_unless_that_loses_what_was_learned(
    folder, train_and_export, computed, lora, chosen, expected
):
    published(folder).bfloat16().save_pretrained(folder)
    _, out = train_and_export(spec := inspect(folder, lora, dtype=computed), dtype=chosen)
    assert stated(out)["dtype"] == expected
    assert {tensor.dtype for tensor in tensors_in(out).values()} == {getattr(torch, expected)}
    assert export_bytes(spec, chosen) == pytest.approx((out / "model.safetensors").stat().st_size, rel=0.06)


@pytest.mark.parametrize("lora", [None, LoraConfig(lora_rank=2)], ids=["full", "adapter"])
def test_export_has_the_runs_stop_tokens_and_template_wherever_tools_look(folder, tmp_path, train_and_export, lora):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 0], "top_k": 20, "do_sample": true}')
    legacy = stated(folder, "tokenizer_config.json") | {"chat_template": "old"}
    (folder / "tokenizer_config.json").write_text(json.dumps(legacy))
    (tmp_path / "mine.jinja").write_text("mine")
    _, out = train_and_export(inspect(folder, lora, chat_template=str(tmp_path / "mine.jinja")), stop_token_ids=[3])
    assert stated(out, "generation_config.json") == {"eos_token_id": [7, 0, 3], "top_k": 20, "do_sample": True}
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "mine"
    assert stated(out, "tokenizer_config.json")["chat_template"] == "mine"


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("lora", [None, LoraConfig(lora_rank=4)], ids=["full", "lora"])
def test_disk_estimate_is_what_a_checkpoint_with_a_critic_holds(spec_of, sample, tmp_path, lora, optimizer):
    spec, config = replace(spec_of(), lora=lora), TrainerConfig(optimizer=optimizer)
    trainers = {"actor": TorchTrainer(Policy(spec, trainable=True), config), "critic": TorchCritic(spec, config)}
    for name, trainer in trainers.items():
        trainer.step([sample], Likelihood())
        trainer.save(tmp_path / name)
    held = [tensor for name in trainers for tensor in tensors_in(tmp_path / name).values() if tensor.ndim]
    assert checkpoint_bytes(spec, config, spec) == sum(tensor.nbytes for tensor in held)


@pytest.mark.parametrize("lora", [None, LoraConfig(lora_rank=2, lora_export="merged")])
def test_checkpoint_of_qwen3_5_without_its_wrapper_resumes_and_exports(tmp_path, sample_of, lora):
    """Release 0.1 trained the text-only class, as a folder that names that class still does."""
    folder, sample = save_tiny_wrapper(tmp_path / "model", "qwen3_5"), sample_of([5, 6, 7], [8, 9])
    text_only = shutil.copytree(folder, tmp_path / "text")
    (text_only / "config.json").write_text(json.dumps(stated(folder) | {"architectures": ["Qwen3_5ForCausalLM"]}))
    old, new = (TorchTrainer(Policy(inspect(own, lora), trainable=True), CONFIG) for own in (text_only, folder))
    assert all(name.startswith(("model.layers", "model.embed", "model.norm", "lm_head")) for name, _ in old.weights())
    old.step([sample], Likelihood())
    old.save(tmp_path / "old")
    export_model(inspect(folder, lora), tmp_path / "old", tmp_path / "out")
    assert_scores_as(published(tmp_path / "out"), old, sample)
    for name, weight in tensors_in(folder).items():
        assert "visual" not in name or torch.equal(tensors_in(tmp_path / "out")[name], weight)

    new.load(tmp_path / "old")
    for trainer in (old, new):
        trainer.step([sample], Likelihood())
    np.testing.assert_allclose(new.log_probs([sample], 1.0), old.log_probs([sample], 1.0), atol=1e-5)


def test_gemma_4_encoders_are_not_trained_and_a_checkpoint_with_them_resumes(tmp_path, sample_of):
    spec, sample = inspect(save_tiny_wrapper(tmp_path / "model", "gemma4")), sample_of([5, 6, 7], [8, 9])
    old, new = (
        TorchTrainer(Policy(own, trainable=True), CONFIG) for own in (replace(spec, freeze_encoders=False), spec)
    )
    assert [any("vision" in name for name, _ in own.weights()) for own in (old, new)] == [True, False]
    old.step([sample], Likelihood())
    old.save(tmp_path / "old")
    new.load(tmp_path / "old")
    for trainer in (old, new):
        trainer.step([sample], Likelihood())
    np.testing.assert_array_equal(new.log_probs([sample], 1.0), old.log_probs([sample], 1.0))
    export_model(spec, tmp_path / "old", tmp_path / "out")
