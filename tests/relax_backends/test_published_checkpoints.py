"""Checkpoints as their makers publish them: quantised, and with weights that transformers does not load."""

import json
import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from relax_backends import (
    LoraConfig,
    ModelConfig,
    Policy,
    TorchTrainer,
    TrainerConfig,
    export_dequantised,
    inspect_model,
)
from relax_backends.megatron.pretrained import Pretrained
from relax_backends.model.loading import load_module
from relax_backends.sglang.config import require_supported
from relax_backends.trainer.export import export_bytes, export_model
from relax_core import InputError
from tiny_models import WITH_EXPERTS, reference_log_probs
from tiny_quantised import save_quantised, tensors_in
from tiny_wrappers import save_tiny_wrapper
from trainer_ranks import Likelihood

KINDS = {"deepseek_v3": "blocks", "qwen3_5_moe": "blocks", "mistral3": "tensors", "gpt_oss": "mxfp4"}
LORA = LoraConfig(lora_rank=2, lora_target_modules=["all-linear", "experts"])


def inspect(folder, lora=None, dtype="float32"):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu", dtype=dtype), lora=lora)


def stated(folder):
    return json.loads((folder / "config.json").read_text())


def published(folder, **options):
    named = getattr(transformers, stated(folder)["architectures"][0])
    return named.from_pretrained(folder, dtype=torch.float32, **options).eval()


def assert_scores_as(model, trainer, sample):
    (expected,) = trainer.log_probs([sample], 1.0)
    actual = reference_log_probs(model, sample.tokens)[0].detach().numpy()
    np.testing.assert_allclose(actual[sample.loss_mask[1:]], expected[sample.loss_mask], atol=2e-4)


def renamed(tensors, layer, name):
    """Copies of one layer's tensors under another name, as a multi-token prediction layer has."""
    return {re.sub(rf".*layers\.{layer}", name, k): v.clone() for k, v in tensors.items() if f"layers.{layer}." in k}


def with_experts_fused(tensors):
    fused = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for stem in {name.partition(".experts.")[0] + ".experts" for name in tensors.keys() - fused.keys()}:
        gate, up, down = (
            torch.stack([tensors[f"{stem}.{expert}.{part}_proj.weight"] for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        fused |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    return fused


@pytest.fixture
def sample(sample_of):
    return sample_of([5, 6, 7], [8, 9, 10])


@pytest.fixture
def train_and_export(sample, tmp_path):
    def run(spec):
        trainer = TorchTrainer(Policy(spec, trainable=True), TrainerConfig(lr=1e-2))
        trainer.step([sample], Likelihood())
        trainer.save(tmp_path / "checkpoint")
        export_model(spec, tmp_path / "checkpoint", tmp_path / "out")
        return trainer, tmp_path / "out"

    return run


@pytest.fixture
def quantised(tiny_model, tmp_path):
    def save(family):
        if family in WITH_EXPERTS:
            # gpt-oss gets two blocks of inputs in down_proj.
            source = tiny_model(family, intermediate_size=64)
        else:
            source = save_tiny_wrapper(tmp_path / "source", family)
        dropped = {"deepseek_v3": "model.layers.61", "qwen3_5_moe": "mtp.layers.0"}.get(family)
        return save_quantised(source, tmp_path, KINDS[family], dropped and renamed(tensors_in(source), 1, dropped))

    return save


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantised_model_loads_as_its_dequantised_twin(quantised, family, dtype):
    ours, twin = (load_module(inspect(folder), dtype).state_dict() for folder in quantised(family))
    torch.testing.assert_close(ours, twin, atol=0, rtol=0)


def test_fp8_experts_that_are_stored_fused_load_with_each_experts_scales(tmp_path):
    source = save_tiny_wrapper(tmp_path / "source", "qwen3_5_moe")
    save_file({k: v.clone() for k, v in with_experts_fused(tensors_in(source)).items()}, source / "model.safetensors")
    folders = save_quantised(source, tmp_path, "blocks")
    torch.testing.assert_close(*(dict(Policy(inspect(folder)).weights()) for folder in folders), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "lora"),
    [*((family, None) for family in KINDS), ("gpt_oss", LORA.model_copy(update={"lora_export": "merged"}))],
)
def test_export_of_a_quantised_model_is_whole_and_unquantised(quantised, train_and_export, sample, family, lora):
    folder, twin = quantised(family)
    trainer, out = train_and_export(spec := inspect(folder, lora))
    before, after = tensors_in(twin), tensors_in(out)
    assert after.keys() == before.keys()
    assert {tensor.dtype for tensor in after.values()} == {torch.float32}
    assert all(after[name].equal(before[name]) for name in before if name.startswith(("mtp.", "model.layers.61.")))
    assert "quantization_config" not in (out / "config.json").read_text()
    assert export_bytes(spec) == sum(tensor.nbytes for tensor in after.values())
    assert_scores_as(published(out), trainer, sample)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_export_of_a_quantised_model_that_trained_in_bfloat16_is_bfloat16(quantised, train_and_export, family):
    trainer, out = train_and_export(spec := inspect(quantised(family)[0], dtype="bfloat16"))
    after = tensors_in(out).values()
    assert {tensor.dtype for tensor in after} == {torch.bfloat16}
    assert export_bytes(spec) == sum(tensor.nbytes for tensor in after)
    torch.testing.assert_close(dict(Policy(inspect(out)).weights()), dict(trainer.weights()), check_dtype=False)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
@pytest.mark.filterwarnings("error:.*adapter keys")
def test_adapter_of_a_quantised_model_fits_it_dequantised(quantised, train_and_export, sample, tmp_path, family):
    folder, twin = quantised(family)
    trainer, out = train_and_export(inspect(folder, LORA))
    export_dequantised(inspect(folder), tmp_path / "base", dtype=torch.float32)
    torch.testing.assert_close(tensors_in(tmp_path / "base"), tensors_in(twin), atol=0, rtol=0, check_dtype=False)
    bases = [published(tmp_path / "base")]
    if family == "gpt_oss":
        bases.append(published(folder, quantization_config=transformers.Mxfp4Config(dequantize=True)))
    for base in bases:
        assert_scores_as(peft.PeftModel.from_pretrained(base, out), trainer, sample)
    torch.testing.assert_close(dict(Policy(inspect(out, LORA)).weights()), dict(trainer.weights()), atol=0, rtol=0)


def test_export_dequantised_refuses_a_folder_in_use_and_a_model_that_is_not_quantised(quantised, tmp_path):
    folder, twin = quantised("gpt_oss")
    with pytest.raises(InputError, match="not empty"):
        export_dequantised(inspect(folder), folder)
    with pytest.raises(InputError, match="not a quantised model"):
        export_dequantised(inspect(twin), tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("deepseek_v3", lambda _: None, r"\.weight, whose type is torch\.float8_e4m3fn, has no scales"),
        ("deepseek_v3", lambda scales: scales[:, :-1], r"scales of .* do not fit"),
        ("deepseek_v3", lambda scales: scales.to(torch.uint8), r"scales of .* do not fit"),
        ("gpt_oss", lambda _: None, r"_blocks, whose type is torch\.uint8, has no scales"),
        ("gpt_oss", lambda scales: scales[:1], r"scales of .* do not fit"),
    ],
)
def test_quantised_model_with_missing_or_unfitting_scales_is_refused(quantised, family, change, message):
    folder, _ = quantised(family)
    scales = load_file(file := folder / "model-00003-of-00003.safetensors")
    changed = change(scales.pop(name := min(scales)))
    kept = scales if changed is None else scales | {name: changed}
    save_file({key: tensor.contiguous().clone() for key, tensor in kept.items()}, file)
    with pytest.raises(InputError, match=message):
        Policy(inspect(folder))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"quant_method": "compressed-tensors"}, "quantised with compressed-tensors"),
        ({"load_in_4bit": True}, "quantised with an unnamed method"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
    ],
)
def test_other_quantisation_is_refused_even_in_the_text_config(tmp_path, given, message):
    config = stated(save_tiny_wrapper(tmp_path, "mistral3"))
    config["text_config"]["quantization_config"] = given
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        inspect(tmp_path)


def test_sglang_refuses_a_quantised_model_before_it_starts(tiny_model, tmp_path):
    folder, _ = save_quantised(tiny_model("qwen3"), tmp_path, "blocks")
    with pytest.raises(InputError, match=r"keep the weights in fp8.*export_dequantised"):
        require_supported(inspect(folder))


def test_megatron_reads_blocks_of_the_dequantised_weights(tiny_model, tmp_path):
    ours, twin = (Pretrained(inspect(each)) for each in save_quantised(tiny_model("qwen3_moe"), tmp_path, "blocks"))
    for name, index in {
        "model.layers.0.self_attn.q_proj.weight": (slice(16, 32), slice(0, 32)),
        "model.layers.1.mlp.experts.gate_up_proj": (slice(3, 4), slice(24, 32), slice(8, 32)),
        "model.norm.weight": (slice(0, 32),),
    }.items():
        torch.testing.assert_close(ours.read(name, index), twin.read(name, index), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "fused"),
    [("qwen3_5", ""), *(("qwen3_5_moe", part) for part in ("", "model", "mtp")), ("qwen3_5_moe_text", "model")],
)
def test_export_keeps_qwen3_5s_mtp_layer_however_experts_are_stored(
    tiny_model, tmp_path, train_and_export, sample, family, fused
):
    """Qwen3.5's own files fuse the model's experts, and keep those of the MTP layer apart."""
    folder = tmp_path / "model"
    if family in WITH_EXPERTS:
        shutil.copytree(tiny_model(family), folder)
    else:
        save_tiny_wrapper(folder, family)
    parts = {"model": tensors_in(folder)}
    parts["mtp"] = renamed(parts["model"], 1, "mtp.layers.0") | {"mtp.fc.weight": torch.rand(32, 64)}
    if fused:
        parts[fused] = with_experts_fused(parts[fused])
    save_file({k: v.clone() for k, v in (parts["model"] | parts["mtp"]).items()}, folder / "model.safetensors")
    trainer, out = train_and_export(inspect(folder))
    after = tensors_in(out)
    assert after.keys() == tensors_in(folder).keys()
    assert all(after[name].equal(tensor) for name, tensor in parts["mtp"].items())
    assert_scores_as(published(out), trainer, sample)
