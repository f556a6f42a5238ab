"""What large models need of the Megatron trainer, against the torch trainer: LoRA, offloading and saving."""

import numpy as np
import pytest
import torch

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
    worst_error,
)
from relax_backends import LoraConfig, ModelConfig, Policy, TorchTrainer, inspect_model
from relax_backends.megatron.config import MegatronConfig
from relax_backends.trainer.checkpoint import Checkpoint
from tiny_models import save_tiny_model
from trainer_ranks import Likelihood, RankedMegatron, host_as_accelerator, peak_growth, saved_weights

pytestmark = pytest.mark.backends

AWARE = SPLIT | {"use_precision_aware_optimizer": True}
OFFLOAD = AWARE | {"optimizer_cpu_offload": True}
HALF = OFFLOAD | {"optimizer_offload_fraction": 0.5, "overlap_cpu_optimizer_d2h_h2d": True}
EVERY = ["all-linear", "experts"]


def adapted(folder, targets, dtype="float32"):
    lora = LoraConfig(lora_rank=2, lora_alpha=6, lora_target_modules=targets)
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu", dtype=dtype), lora=lora)


@pytest.mark.parametrize(
    ("family", "targets", "layout"),
    [
        ("qwen2", ["all-linear"], TP),
        ("qwen3_moe", EVERY, TP | SPLIT),
        ("qwen3_5_moe_text", EVERY, TP | {"recompute_granularity": "full"}),
        ("qwen3", ["all-linear"], PP | {"recompute_granularity": "full"}),
        ("qwen3", ["layers.1.self_attn.v_proj"], PP),
        ("qwen3_moe", EVERY, EP | OFFLOAD),
        ("qwen3_moe", EVERY, {"expert_tensor_parallel_size": 2}),
        ("qwen3", ["k_proj", "up_proj"], FOUR | SP | {"tensor_model_parallel_size": 4}),
        ("qwen3", ["all-linear"], CP),
    ],
)
def test_megatron_lora_matches_the_torch_trainer(tiny_model, tmp_path, family, targets, layout):
    folder = tiny_model(family, tie_word_embeddings=True)
    spec = adapted(folder, targets)
    ours, theirs = RankedMegatron(spec, ADAM, **layout), TorchTrainer(Policy(spec, trainable=True), ADAM)
    assert_identical(weights_of(ours), weights_of(theirs))
    # Until the up matrices have moved, the down matrices get no gradient.
    for _ in range(2):
        theirs.step(SAMPLES, Likelihood())
    theirs.save(tmp_path / "theirs")
    ours.load(tmp_path / "theirs")
    compare(ours, theirs)

    merged = ours.call(lambda trainer: dict(trainer.merged_weights()))
    torch.testing.assert_close(merged, dict(theirs.merged_weights()), atol=1e-5, rtol=0)
    base = ours.call(lambda trainer: trainer.base().log_probs(SAMPLES, 0.8))
    np.testing.assert_allclose(*map(np.concatenate, (base, single(folder).log_probs(SAMPLES, 0.8))), atol=1e-4)
    assert log_prob_error(ours, single(folder)) > 1e-2

    ours.save(tmp_path / "ours")
    resumed = TorchTrainer(Policy(spec, trainable=True), ADAM)
    resumed.load(tmp_path / "ours")
    assert_identical(weights_of(resumed), weights_of(ours))
    for trainer in (resumed, theirs):
        trainer.step(SAMPLES, GRPO)
    assert worst_error(weights_of(resumed), weights_of(theirs)) < 1e-3


@pytest.mark.parametrize(("family", "layout"), [("qwen3", OFFLOAD | PP), ("qwen3_moe", HALF | EP)])
def test_megatron_offloaded_optimizer_matches_the_torch_trainer(tiny_model, family, layout):
    folder = tiny_model(family, tie_word_embeddings=True)
    ours, theirs = megatron(folder, **layout), single(folder)
    for _ in range(2):
        compare(ours, theirs)


@pytest.mark.parametrize(
    "settings",
    [
        OFFLOAD | EP,
        HALF | EP,
        *(
            pytest.param(each | {"ranks": 1, "device": "cuda"}, marks=pytest.mark.gpu)
            for each in (HALF, AWARE, AWARE | {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"})
        ),
    ],
)
def test_megatron_precision_aware_optimizer_keeps_float32_masters_and_resumes(tiny_model, tmp_path, settings):
    def trainer(names):
        return megatron(folder, dtype="bfloat16", **{k: v for k, v in settings.items() if k in names})

    def nap(trainer):
        with host_as_accelerator():
            trainer.sleep()
        trainer.save(tmp_path / "one")
        trainer.wake()

    folder = tiny_model("qwen3_moe")
    ours, resumed, usual = trainer(settings), trainer(settings), trainer({*SPLIT, *EP, "ranks", "device"})
    ours.save(tmp_path / "start")
    start = weights_of(single(folder))
    assert_identical(saved_weights(tmp_path / "start"), start)
    for each in (ours, usual, resumed, resumed):
        each.step(SAMPLES, GRPO)
    ours.call(nap)
    usual.save(tmp_path / "usual")
    changes = [{k: v - start[k] for k, v in saved_weights(tmp_path / name).items()} for name in ("one", "usual")]
    assert worst_error(*changes) < (2e-2 if "device" in settings else 1e-3)
    resumed.load(tmp_path / "one")
    for name, each in {"unbroken": ours, "resumed": resumed}.items():
        each.step(SAMPLES, GRPO)
        each.save(tmp_path / name)
    ends = (saved_weights(tmp_path / name) for name in ("resumed", "unbroken"))
    torch.testing.assert_close(*ends, atol=1e-3 if "device" in settings else 0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (SPLIT | {"optimizer_cpu_offload": True}, "needs --use-precision-aware-optimizer"),
        ({"use_precision_aware_optimizer": True}, "needs --use-distributed-optimizer"),
        (AWARE | {"optimizer_offload_fraction": 0.5}, "needs --optimizer-cpu-offload"),
        (OFFLOAD | {"exp_avg_dtype": "bf16"}, "exp_avg_dtype: .* float32"),
    ],
)
def test_megatron_refuses_optimizer_settings_that_would_do_nothing(settings, message):
    with pytest.raises(ValueError, match=message):
        MegatronConfig(train_backend="megatron", **settings)


def test_megatron_snapshot_keeps_its_step_and_each_weight_once(tiny_model, tmp_path):
    folder = tiny_model("qwen3", tie_word_embeddings=True)
    ours = megatron(folder, **PP | SPLIT | FOUR)
    ours.step(SAMPLES, GRPO)
    expected = weights_of(ours)

    def save_late(trainer):
        snapshot = trainer.snapshot().on_host()
        trainer.step(SAMPLES, GRPO)
        snapshot.write(tmp_path)
        return sum(block.numel() for block in snapshot.state.weights.values())

    assert sum(ours.each(save_late)) == spec_in(folder).parameter_count
    assert_identical(saved_weights(tmp_path), expected)
    assert Checkpoint(tmp_path).updates == 1


def test_megatron_rank_holds_only_its_part_as_it_loads_and_saves(tiny_model, tmp_path, record_property):
    folder = save_tiny_model(
        tmp_path / "model", "qwen3", hidden_size=256, num_hidden_layers=12, intermediate_size=4096
    )
    spec, layout = spec_in(folder), {"tensor_model_parallel_size": 4}

    def measure(small):
        config = MegatronConfig(train_backend="megatron", **layout)
        trainer, loading = peak_growth(lambda: type(small)(spec, SGD, config))
        gradients = sum(buffer.nbytes for buffer in trainer._optimizer.gradient_buffers())
        return loading - gradients, peak_growth(lambda: trainer.snapshot().on_host().write(tmp_path / "saved"))[1]

    peaks = megatron(tiny_model("qwen3"), SGD, **layout | FOUR).each(measure)
    shares = torch.tensor(peaks).amax(0) / (4 * spec.parameter_count)
    record_property("loading, saving", shares.tolist())
    assert shares.max() < 0.5, shares
