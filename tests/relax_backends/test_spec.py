import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, T5Config, ViTConfig

from relax_backends import ModelConfig, Policy, TorchTrainer, TrainerConfig, inspect_model
from relax_core import InputError
from tiny_models import reference_log_probs, shared_reference


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def inspect(folder, **settings):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), **{"device": "cpu", **settings}))


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0, **settings}}


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        *((family, {}, None) for family in ("llama", "qwen2", "qwen3", "qwen3_moe")),
        ("gpt2", {}, "gpt2"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, None),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 4}, None),
        ("llama", {"hidden_act": "relu"}, None),
        ("qwen3_moe", {"hidden_act": "relu", "use_sliding_window": True, "sliding_window": 4}, None),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}, None),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, None),
        ("qwen3_5_text", {"hidden_act": "relu"}, "activation"),
        ("llama", rope("dynamic"), "rotary"),
        ("llama", rope("yarn", original_max_position_embeddings=512), None),
        ("llama", {"head_dim": 16, "attention_bias": True, "num_key_value_heads": 4}, None),
    ],
)
def test_spec_chooses_a_path_that_is_right_for_the_model(tiny_model, sample_of, family, overrides, reason):
    folder = tiny_model(family, **overrides)
    spec, sample = inspect(folder), sample_of([5], range(10, 22))
    assert spec.plain_path_reason is None if reason is None else reason in spec.plain_path_reason
    (actual,) = TorchTrainer(Policy(spec, trainable=True), TrainerConfig()).log_probs([sample], 1.0)
    expected, _ = reference_log_probs(shared_reference(folder), sample.tokens)
    assert actual[1:].tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_spec_counts_parameters_without_weights(spec_of, tiny_model, family):
    assert spec_of(family).parameter_count == shared_reference(tiny_model(family)).num_parameters()


def test_spec_fingerprint_follows_the_weights_not_the_place(folder, spec_of):
    assert inspect(folder).fingerprint == spec_of().fingerprint != spec_of(seed=1).fingerprint


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("*.safetensors", "weights"), ("config.json", "neither a model's folder"), ("tokenizer*", "tokenizer")],
)
def test_spec_names_what_a_folder_lacks(folder, pattern, message):
    for path in folder.glob(pattern):
        path.unlink()
    with pytest.raises(InputError, match=f"^hf_checkpoint: .*{message}"):
        inspect(folder)


def test_spec_blames_the_setting_that_names_a_missing_folder(folder):
    config = ModelConfig(hf_checkpoint=str(folder / "absent"))
    with pytest.raises(InputError, match=r"^ref_load: .*absent"):
        inspect_model(config, setting="ref_load")


@pytest.mark.parametrize("config", [BertConfig(architectures=["BertModel"]), T5Config(), ViTConfig()])
def test_spec_refuses_a_model_that_is_not_causal(folder, config):
    config.save_pretrained(folder)
    with pytest.raises(InputError, match="not a causal language model"):
        inspect(folder)


def test_spec_refuses_a_quantised_model(folder):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="quantised"):
        inspect(folder)


def test_spec_reads_a_chat_template_file(folder):
    with pytest.raises(InputError, match=r"^chat_template: "):
        inspect(folder, chat_template=str(folder / "mine.jinja"))
    (folder / "mine.jinja").write_text("mine")
    assert inspect(folder, chat_template=str(folder / "mine.jinja")).tokenizer.chat_template == "mine"


def test_hardware_refuses_cuda_where_there_is_none(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="--device cpu"):
        inspect(folder, device="cuda")


def test_policy_refuses_a_folder_that_lacks_a_tensor(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        Policy(inspect(folder))


def test_config_imports_without_torch():
    script = "import sys; from relax_backends import EngineConfig; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_config_refuses_a_decay_that_rises():
    with pytest.raises(ValueError, match="min_lr"):
        TrainerConfig(lr=1e-6, min_lr=1e-5, lr_decay_style="cosine")
