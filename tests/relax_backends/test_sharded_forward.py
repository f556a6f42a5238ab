"""A reference or a teacher that is split over the torch trainer's ranks, against the same model on one device."""

import gc
import shutil
import sys
import weakref
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import distributed
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from relax_backends import BackendConfig, ModelConfig, Policy, TrainerConfig, inspect_model
from relax_backends.loader import Loader
from relax_backends.memory import Workload
from relax_backends.model.sharded_policy import ShardedPolicy
from relax_backends.trainer.forward import TorchForward
from relax_backends.trainer.sharded_forward import ShardedForward
from relax_core import RunError
from tiny_models import LONGROPE, load_reference, save_tiny_model
from trainer_ranks import RankedForward, host_as_accelerator, peak_growth, workers

CONFIG = TrainerConfig(micro_batch_size=2)
SHARED_LAYERS = {
    "num_hidden_layers": 3,
    "layers_block_type": ["hybrid", "mamba", "hybrid"],
    "chunk_size": 8,
    "mamba_d_state": 4,
    "use_mamba_kernels": False,
}


def inspect(folder, dtype="float32"):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu", dtype=dtype))


@pytest.fixture
def samples(sample_of):
    random = np.random.default_rng(0)
    return [sample_of([5, 6, 7 + i // 2], random.integers(2, 90, n)) for i, n in enumerate([1, 3, 50, 7, 4])]


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_scores_as_one_device(spec, samples, ranks=2):
    sharded, single = RankedForward(spec, CONFIG, ranks=ranks), TorchForward(Policy(spec), CONFIG)
    for first, second in ([[], samples], [samples[:2], samples[2:]], [[], []]):
        shares = [first, second, []][:ranks]
        plain, tops = sharded.by_share("log_probs", shares, 0.8), sharded.by_share("top_log_probs", shares, 1.0, 3)
        for share, log_probs, (at_one, top) in zip(shares, plain, tops, strict=True):
            expected, expected_top = single.top_log_probs(share, 1.0, 3)
            assert_close([log_probs, at_one], [single.log_probs(share, 0.8), expected])
            assert_close(*([(each.tokens, each.log_probs) for each in found] for found in (top, expected_top)))


@pytest.mark.parametrize(
    ("family", "ranks", "overrides"),
    [
        ("llama", 2, {"tie_word_embeddings": True}),
        ("qwen3_moe", 3, {}),  # The last rank has no expert.
        ("gemma3_text", 2, {}),
        ("gpt2", 2, {}),
        ("mamba", 2, {}),
        ("phi3", 2, LONGROPE),
        ("zamba2", 2, SHARED_LAYERS),
    ],
)
def test_sharded_forward_gives_each_rank_its_own_shares_scores(samples, tmp_path, family, ranks, overrides):
    assert_scores_as_one_device(inspect(save_tiny_model(tmp_path, family, **deepcopy(overrides))), samples, ranks)


def test_sharded_forward_merges_a_given_adapter(tiny_model, samples, tmp_path):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", target_modules=["q_proj"])
    peft.get_peft_model(load_reference(tiny_model()), config).save_pretrained(tmp_path)
    assert_scores_as_one_device(inspect(tmp_path), samples)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_sharded_forward_computes_in_bfloat16_as_one_device(tiny_model, samples, family):
    spec, shares = inspect(tiny_model(family), "bfloat16"), [samples[2:3], samples[3:4]]
    single = TorchForward(Policy(spec), CONFIG)
    actual = RankedForward(spec, CONFIG).by_share("log_probs", shares, 1.0)
    assert_close(actual, [single.log_probs(share, 1.0) for share in shares])


def test_sharded_forward_keeps_scalar_weights_on_every_rank(tiny_model, samples, tmp_path):
    folder = shutil.copytree(tiny_model("gpt2"), tmp_path / "model")
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    gains = {name.replace("c_fc.bias", "gain"): torch.tensor(30.0) for name in stored if name.endswith("c_fc.bias")}
    save_file(stored | gains, folder / "model.safetensors", {"format": "pt"})

    def score(_):
        build = GPT2MLP.__init__

        def with_gain(self, *args):
            build(self, *args)
            self.gain = torch.nn.Parameter(torch.ones(()))
            self.register_forward_hook(lambda module, _, output: output * module.gain)

        with patch.object(GPT2MLP, "__init__", with_gain):
            spec = inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu"))
            models = ShardedForward(ShardedPolicy(spec), CONFIG), TorchForward(Policy(spec), CONFIG)
        return [model.log_probs(samples, 1.0) for model in models]

    for actual, expected in workers(2, "gloo").each(score):
        assert_close(actual, expected)


def test_sharded_forward_fails_on_every_rank_for_one_ranks_bad_sample(spec_of, samples):
    sharded, bad = RankedForward(spec_of(), CONFIG), deepcopy(samples[0])
    bad.loss_mask[0] = True
    told, failed = sharded.each(lambda model: model.log_probs([samples, [bad]][distributed.get_rank()], 1.0))
    assert (type(failed), type(told), str(told)) == (ValueError, RunError, f"Trainer rank 1: ValueError: {failed}")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
def test_sharded_forward_never_holds_half_of_the_model(spec_of, samples, tmp_path, record_property):
    folder = save_tiny_model(tmp_path, "llama", hidden_size=256, num_hidden_layers=12, intermediate_size=4096)
    load_reference(folder).bfloat16().save_pretrained(folder)
    small, spec = spec_of(dtype="bfloat16"), inspect(folder, "bfloat16")

    def measure(_):
        ShardedPolicy(small)  # The first one also imports modules.
        policy, loading = peak_growth(lambda: ShardedPolicy(spec))
        ShardedForward(policy, CONFIG).log_probs(samples[:1], 1.0)
        return loading, sum(tensor.untyped_storage().nbytes() for tensor in policy.tensors())

    loading, kept = (torch.tensor(workers(4, "gloo").each(measure)).amax(0) / (2 * spec.parameter_count)).tolist()
    record_property("loading, kept", [loading, kept])
    assert loading < 0.5
    assert kept == pytest.approx(0.25, rel=0.01)


def job(tiny_model, ranks=2, **settings):
    """The arguments of a trainer rank's loader."""
    config = BackendConfig(
        hf_checkpoint=str(tiny_model()),
        device="cpu",
        resource={"actor": [ranks, 0], "rollout": [1, 0]},
        kl_loss_coef=0.1,
        ref_load=str(tiny_model(seed=1)),
        opd_teacher_load=str(tiny_model("gpt2")),
        **settings,
    )
    return config, Workload(longest_trained=64, longest_generated=64, samples_per_step=4, ranks=ranks), 1


@pytest.mark.parametrize(
    ("settings", "is_sharded"),
    [({}, True), ({"hybrid": True}, True), ({"fully_async": True}, False), ({"ranks": 1}, False)],
)
def test_loader_shards_frozen_models_only_among_several_trainer_ranks(tiny_model, settings, is_sharded):
    loader = Loader(*job(tiny_model, **settings))
    assert [loader.is_sharded(role) for role in ("reference", "teacher")] == [is_sharded] * 2
    if not is_sharded:
        assert type(loader.frozen("teacher")) is TorchForward


def test_loader_offloads_the_shards_and_frees_a_moving_references_first_model(tiny_model, samples):
    arguments = job(tiny_model, offload_train=True, ref_update_interval=2)
    shares = [samples[:1], samples[1:]]

    def score(_):
        loader, share, found = Loader(*arguments), shares[distributed.get_rank()], []
        teacher, reference = loader.frozen("teacher"), loader.moving_reference()
        assert type(reference._initial) is ShardedForward
        shards = [weakref.ref(tensor.untyped_storage()) for tensor in reference._initial._policy.tensors()]
        for _ in range(2):  # Before any forward pass, and after one.
            with host_as_accelerator():
                loader.sleep()
            assert not any(shard().nbytes() for shard in shards)
            assert not any(tensor.untyped_storage().nbytes() for tensor in teacher._policy.tensors())
            loader.wake()
            found += [teacher.log_probs(share, 1.0), reference.log_probs(share, 1.0)]
        gc.disable()
        try:
            reference.update()
            assert not any(shard() is not None for shard in shards)
        finally:
            gc.enable()
        return [*found, reference.log_probs(share, 1.0)]

    folders = [*[tiny_model("gpt2"), tiny_model(seed=1)] * 2, tiny_model()]
    singles = [TorchForward(Policy(inspect(folder)), CONFIG) for folder in folders]
    for share, actual in zip(shares, workers(2, "gloo").each(score), strict=True):
        if isinstance(actual, Exception):
            raise actual
        assert_close(actual, [single.log_probs(share, 1.0) for single in singles])
