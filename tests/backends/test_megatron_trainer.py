"""The Megatron trainer against the torch trainer, under each kind of parallelism."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from backends.megatron_checks import (
    ADAM,
    CP,
    EP,
    FOUR,
    GRPO,
    PP,
    SAMPLES,
    SGD,
    SP,
    SPLIT,
    TP,
    assert_identical,
    compare,
    log_prob_error,
    megatron,
    single,
    spec_in,
    weights_of,
)
from relax_backends import TrainerConfig
from relax_backends.trainer.checkpoint import Checkpoint
from relax_backends.trainer.export import export_model
from relax_core import InputError, RunError
from tiny_models import VOCAB_SIZE, load_reference
from trainer_ranks import Likelihood, host_as_accelerator, saved_weights

pytestmark = pytest.mark.backends

ON_GPU = {"ranks": 1, "device": "cuda"}
# An odd vocabulary, which two ranks must pad.
PADDED = {"vocab_size": VOCAB_SIZE + 1}
TIED = {"tie_word_embeddings": True}

LAYOUTS = {
    "dp": {},
    "tp": TP,
    "tp-sp": TP | SP,
    "pp": PP,
    "cp": CP,
    "ep": EP,
    "tp-ep": TP | EP | {"expert_tensor_parallel_size": 1},
    "etp": {"expert_tensor_parallel_size": 2},
    "tp-pp": TP | PP | FOUR,
    "tp-sp-cp": TP | SP | CP | FOUR,
    "cp-ep-dp": CP | EP | FOUR,
    "tp4": {"tensor_model_parallel_size": 4} | FOUR,
    "alone": {"ranks": 1},
    "gpu": ON_GPU,
}


def marks_of(layout):
    return [pytest.mark.gpu] if layout.get("device") == "cuda" else []


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(family, layout, id=f"{family}-{name}", marks=marks_of(layout))
        for name, layout in LAYOUTS.items()
        for family in ("qwen3", "qwen3_moe")
        if family == "qwen3_moe" or not any("expert" in key for key in layout)
        # Experts turn sequence parallelism on by themselves.
        if (family, name) != ("qwen3_moe", "tp-sp")
    ],
)
def test_megatron_matches_the_torch_trainer(tiny_model, family, layout, record_property):
    folder = tiny_model(family, **PADDED, tie_word_embeddings=family == "qwen3")
    record_property("errors", compare(megatron(folder, SGD, **layout), single(folder, SGD)))


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **parameters}}


@pytest.mark.parametrize(
    ("family", "architecture", "layout"),
    [
        ("llama", rope("llama3", low_freq_factor=2, high_freq_factor=3, original_max_position_embeddings=64), TP),
        ("llama", {"attention_bias": True, **rope("linear")}, TP),
        ("llama", {"mlp_bias": True}, TP | SP),
        ("qwen2", rope("yarn", original_max_position_embeddings=256), TP),
        ("qwen3_moe", {"attention_bias": True, "norm_topk_prob": True, "decoder_sparse_step": 2}, TP),
        ("qwen3_moe", {"mlp_only_layers": [1]}, PP | EP | FOUR),
    ],
)
def test_megatron_maps_each_variant_of_the_families(tiny_model, family, architecture, layout):
    folder = tiny_model(family, **architecture)
    compare(megatron(folder, SGD, **layout), single(folder, SGD))


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("qwen3", {"micro_batch_size": 1}, SPLIT | {"megatron_options": {"overlap_grad_reduce": True}}),
        ("qwen3_moe", {"gradient_checkpointing": True}, SPLIT | EP),
        ("qwen3", {}, SPLIT | CP | {"recompute_granularity": "selective"}),
        ("qwen3", {}, SPLIT | PP | FOUR | {"recompute_granularity": "full", "recompute_method": "block"}),
        ("qwen3_moe", {"gradient_checkpointing": True}, SPLIT | TP | FOUR),
        pytest.param("qwen3_moe", {"gradient_checkpointing": True}, SPLIT | ON_GPU, marks=pytest.mark.gpu),
    ],
)
def test_megatron_distributed_optimizer_and_recomputation_change_nothing(tiny_model, family, settings, layout):
    folder, config = tiny_model(family, **PADDED, **TIED), ADAM.model_copy(update=settings)
    compare(megatron(folder, config, **layout), single(folder, config))


@pytest.mark.parametrize(("checkpointing", "passes"), [(False, 1), (True, 2)])
def test_megatron_gradient_checkpointing_runs_each_layer_again(tiny_model, checkpointing, passes):
    def count(trainer):
        calls = []
        trainer._model.module.decoder.layers[0].mlp.register_forward_hook(lambda *_: calls.append(None))
        trainer.step(SAMPLES[:1], GRPO)
        return len(calls)

    assert megatron(tiny_model(), TrainerConfig(gradient_checkpointing=checkpointing)).call(count) == passes


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_megatron_conversion_there_and_back_is_exact(tiny_model, tmp_path, family, tied):
    folder = tiny_model(family, **PADDED, tie_word_embeddings=tied)
    trainer, expected = megatron(folder, **TP, **PP, **FOUR), dict(load_reference(folder).named_parameters())
    assert [name for name, _ in trainer.weights()] == list(expected)
    assert_identical(weights_of(trainer), expected)
    trainer.save(tmp_path / "saved")
    export_model(spec_in(folder), tmp_path / "saved", tmp_path / "exported")
    assert_identical(*(load_file(each / "model.safetensors") for each in (tmp_path / "exported", folder)))


@pytest.mark.parametrize("files", [{"max_shard_size": "20KB"}, {"save_original_format": False}])
def test_megatron_loads_sharded_files_and_fused_experts(tiny_model, tmp_path, files):
    shutil.copytree(tiny_model("qwen3_moe"), tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["model.safetensors"])
    model = load_reference(tiny_model("qwen3_moe")).bfloat16()
    model.save_pretrained(tmp_path, **files)
    assert_identical(weights_of(megatron(tmp_path, dtype="bfloat16", **EP)), dict(model.named_parameters()))


def test_megatron_names_a_weight_that_only_one_stage_misses(tiny_model, tmp_path):
    shutil.copytree(tiny_model(), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tiny_model() / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks model\.norm\.weight"):
        megatron(tmp_path, **PP)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", PP),
        ("qwen3", TP | SP),
        ("qwen3_moe", CP | EP | SPLIT),
        pytest.param("qwen3", ON_GPU, marks=pytest.mark.gpu),
        pytest.param("qwen3_moe", ON_GPU | SPLIT, marks=pytest.mark.gpu),
    ],
)
def test_megatron_bfloat16_computes_narrow_and_keeps_float32_masters(tiny_model, tmp_path, family, layout):
    folder, config = tiny_model(family, **TIED), TrainerConfig(lr=1e-4)
    trainer, exact = megatron(folder, config, dtype="bfloat16", **layout), single(folder, config)
    trainer.save(tmp_path)
    start = weights_of(exact)
    assert_identical(saved_weights(tmp_path), start)
    actual, expected = (np.concatenate(each.log_probs(SAMPLES, 1.0)) for each in (trainer, exact))
    assert 1e-4 < np.abs(actual - expected).mean() < 0.05
    assert trainer.step(SAMPLES, Likelihood()) == pytest.approx(exact.step(SAMPLES, Likelihood()), rel=0.05)
    trainer.save(tmp_path)
    masters = saved_weights(tmp_path)
    moved = (masters["model.norm.weight"] - start["model.norm.weight"]).abs().median().item()
    assert moved == pytest.approx(1e-4, rel=0.01)
    resumed = megatron(folder, config, dtype="bfloat16", **layout)
    resumed.load(tmp_path)
    resumed.save(tmp_path / "again")
    assert_identical(saved_weights(tmp_path / "again"), masters)
    for each in (trainer, resumed):
        assert_identical(weights_of(each), {name: master.bfloat16() for name, master in masters.items()})
    assert Checkpoint(tmp_path).computed_dtype is torch.bfloat16


def test_megatron_checkpoint_continues_under_other_layouts_and_in_the_torch_trainer(tiny_model, tmp_path):
    folder = tiny_model("qwen3_moe", **PADDED, **TIED)
    unbroken, saved = single(folder), None
    for index, layout in enumerate([EP | SPLIT, TP | PP | FOUR, None, TP | EP | SPLIT | FOUR, CP, {"ranks": 1}]):
        trainer = single(folder) if layout is None else megatron(folder, **layout)
        if saved:
            trainer.load(saved)
            assert_identical(weights_of(trainer), saved_weights(saved))
        assert trainer.step(SAMPLES, GRPO) == pytest.approx(unbroken.step(SAMPLES, GRPO), rel=1e-4)
        torch.testing.assert_close(weights_of(trainer), weights_of(unbroken), atol=1e-5, rtol=0)
        trainer.save(saved := tmp_path / str(index))
        assert json.loads((saved / "trainer.json").read_text())["updates"] == index + 1
    sizes = [path.stat().st_size for path in (tmp_path / "1").glob("optimizer-*.safetensors")]
    assert len(sizes) == 4
    assert max(sizes) < 1.5 * min(sizes)
    export_model(spec_in(folder), tmp_path / "1", tmp_path / "exported")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert_identical(dict(exported.named_parameters()), saved_weights(tmp_path / "1"))


def test_megatron_checkpoint_from_before_any_step_clears_the_optimizer_state(tiny_model, tmp_path):
    trainer = megatron(tiny_model(), **SPLIT)
    trainer.save(tmp_path)
    first = trainer.step(SAMPLES, GRPO), weights_of(trainer)
    trainer.load(tmp_path)
    assert_identical((trainer.step(SAMPLES, GRPO), weights_of(trainer)), first)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_megatron_distributed_optimizer_continues_exactly(tiny_model, tmp_path, dtype):
    unbroken, resumed = (megatron(tiny_model("qwen3_moe"), dtype=dtype, **SPLIT) for _ in range(2))
    # The second step has nothing to train, so Adam counts fewer steps than the schedule.
    for samples in (SAMPLES, []):
        unbroken.step(samples, GRPO)
    unbroken.save(tmp_path)
    resumed.load(tmp_path)
    for _ in range(2):
        assert resumed.step(SAMPLES, GRPO) == unbroken.step(SAMPLES, GRPO)
    assert_identical(weights_of(resumed), weights_of(unbroken))


def test_megatron_refuses_a_bad_checkpoint_untouched(tiny_model, tmp_path):
    trainer = megatron(tiny_model())
    trainer.save(tmp_path / "own")
    single(tiny_model("qwen2")).save(tmp_path / "other")
    trainer.step(SAMPLES, GRPO)
    before = weights_of(trainer)
    with pytest.raises(InputError, match="another model"):
        trainer.load(tmp_path / "other")
    folders = [tmp_path / "own", tmp_path / "elsewhere"]
    with pytest.raises(InputError, match="elsewhere"):
        trainer.call(lambda trainer: trainer.load(folders[torch.distributed.get_rank()]))
    assert_identical(weights_of(trainer), before)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        ("float32", EP),
        ("bfloat16", EP | SPLIT),
        pytest.param("bfloat16", ON_GPU | SPLIT, marks=pytest.mark.gpu),
    ],
)
def test_megatron_sleep_frees_every_tensor_and_still_saves(tiny_model, tmp_path, dtype, layout):
    def rest(trainer):
        parameters = list(trainer._model.module.parameters())
        tensors = [*parameters, *(parameter.main_grad for parameter in parameters), *trainer._optimizer.tensors()]
        with host_as_accelerator():
            trainer.sleep()
            trainer.sleep()
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
        with pytest.raises(RunError, match="asleep"):
            trainer.step(SAMPLES, GRPO)
        trainer.save(tmp_path / "asleep")
        trainer.wake()
        trainer.save(tmp_path / "awake")

    rested, unbroken = (megatron(tiny_model("qwen3_moe"), dtype=dtype, **layout) for _ in range(2))
    for _ in range(3):
        rested.call(rest)
        for path in (tmp_path / "awake").iterdir():
            assert path.read_bytes() == (tmp_path / "asleep" / path.name).read_bytes()
        tolerance = 2e-2 if "device" in layout else 0
        assert rested.step(SAMPLES, GRPO) == pytest.approx(unbroken.step(SAMPLES, GRPO), rel=tolerance)


@pytest.mark.parametrize("layout", [{}, TP, PP, CP], ids=["dp", "tp", "pp", "cp"])
def test_megatron_failures_reach_all_ranks_and_leave_no_trace(tiny_model, layout):
    trainer, untouched = megatron(tiny_model(), **layout), single(tiny_model())
    scales = [1.0, None]
    told, failed = trainer.each(lambda each: each.step(SAMPLES, Likelihood(scales[torch.distributed.get_rank()])))
    assert (type(failed), type(told), str(told)) == (TypeError, RunError, f"Trainer rank 1: TypeError: {failed}")
    with pytest.raises(RunError, match="not finite"):
        trainer.step(SAMPLES, Likelihood(torch.inf))
    compare(trainer, untouched)


def test_megatron_forward_is_frozen_beside_a_trainer_of_another_model(tiny_model):
    def rest(model):
        parameters = list(model._model.module.parameters())
        assert not any(parameter.requires_grad or hasattr(parameter, "main_grad") for parameter in parameters)
        with host_as_accelerator():
            model.sleep()
        assert not any(parameter.untyped_storage().nbytes() for parameter in parameters)
        model.wake()

    layout = TP | PP | FOUR
    trainer, reference = megatron(tiny_model("qwen3_moe"), **layout), megatron(tiny_model(), frozen=True, **layout)
    expected = single(tiny_model())
    for samples in (SAMPLES, [SAMPLES[2], SAMPLES[0], SAMPLES[2]]):
        trainer.step(SAMPLES, GRPO)
        reference.call(rest)
        assert log_prob_error(reference, expected, samples, 0) < 1e-4
    assert reference.log_probs([], 1.0) == []


def test_megatron_options_reach_its_configs(tiny_model):
    def read(trainer):
        optimizer = trainer._optimizer
        layers = trainer._model.module.decoder.layers
        return len(layers), optimizer.ddp.ddp_config.bucket_size, optimizer._chained.config.apply_wd_to_qk_layernorm

    options = {
        "num_layers_in_first_pipeline_stage": 1,
        "overlap_grad_reduce": True,
        "bucket_size": 1000,
        "apply_wd_to_qk_layernorm": True,
    }
    folder = tiny_model("qwen3", num_hidden_layers=3)
    config = SGD.model_copy(update={"weight_decay": 0})
    trainer = megatron(folder, config, **PP, megatron_options=options)
    assert trainer.each(read) == [(1, 1000, True), (2, 1000, True)]
    compare(trainer, single(folder, config))


@pytest.mark.parametrize(
    ("family", "config", "layout", "message"),
    [
        ("gpt2", ADAM, {}, "gpt2 is not one of"),
        ("llama", SGD, SPLIT, "needs --optimizer adam"),
        ("llama", ADAM, {"megatron_options": {"hidden_dropout": 0.1}}, "cannot be set"),
        ("llama", ADAM, {"megatron_options": {"apply_rope_fusion": True}}, "Megatron refuses"),
        ("llama", ADAM, {"megatron_options": {"transformer_impl": "transformer_engine"}}, "can only be local"),
    ],
)
def test_megatron_refuses_what_it_cannot_run(tiny_model, family, config, layout, message):
    with pytest.raises(InputError, match=message):
        megatron(tiny_model(family), config, **layout)


ON_THE_DEVICE_THREAD = """
import asyncio, sys
from torch import distributed
from relax_backends import ModelConfig, TrainerConfig, inspect_model
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.trainer import MegatronTrainer
from relax_core import Prompt, Sample
from relax_core.device import on_device
from trainer_ranks import saved_weights, Likelihood

def train():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    spec = inspect_model(ModelConfig(hf_checkpoint=sys.argv[1], device="cpu"))
    settings = MegatronConfig(train_backend="megatron", use_distributed_optimizer=True)
    sample = Sample.from_prompt(Prompt(tokens=[3, 4]))
    sample.append_sampled([5], [0], [0])
    assert MegatronTrainer(spec, TrainerConfig(), settings).step([sample], Likelihood())["grad_norm"] > 0
    distributed.destroy_process_group()

asyncio.run(on_device(train))
"""


def test_megatron_trains_on_the_device_thread_and_says_nothing(tiny_model):
    command = [sys.executable, "-c", ON_THE_DEVICE_THREAD, tiny_model("qwen3_moe")]
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=250)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
