"""What the sharded trainer promises beyond the `Trainer` contract."""

import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DTensor, Shard
from transformers import AutoModelForCausalLM

from relax_backends import ModelConfig, Policy, ShardedTrainer, TorchTrainer, TrainerConfig, inspect_model
from relax_backends.trainer.export import export_model
from relax_backends.trainer.packing import pack_for_ranks
from relax_core import InputError, RunError
from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.objective import StepLoss
from tiny_models import LONGROPE, save_tiny_model
from trainer_ranks import Likelihood, RankedTrainer, gradient, host_as_accelerator, saved_weights

# With a large epsilon, rounding in a gradient near zero does not become a whole step.
CONFIG = TrainerConfig(lr=1e-2, adam_eps=1e-2, lr_warmup_iters=4)


def trainer_of(spec, ranks, config=CONFIG):
    """0 ranks is the trainer for one device."""
    return RankedTrainer(spec, config, ranks=ranks) if ranks else TorchTrainer(Policy(spec, trainable=True), config)


@pytest.fixture
def samples(sample_of):
    random = np.random.default_rng(0)
    made = []
    for index, length in enumerate([1, 3, 50, 7]):
        sample = sample_of([5, 6, 7 + index // 2], random.integers(2, 90, length), trajectory_id=index)
        sample.reward = 1.0
        for field, mean in (("advantages", 0), ("rollout_log_probs", -5), ("log_probs", -5), ("ref_log_probs", -5)):
            setattr(sample, field, (random.normal(mean, 1, len(sample.tokens)) * sample.loss_mask).astype(np.float32))
        made.append(sample)
    return made


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    actual, expected = (torch.cat([found[name].flatten() for name in expected]) for found in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def assert_one_gradient(sharded, single, samples, loss, tolerance=1e-5):
    pieces = sharded.each(lambda trainer: gradient(trainer, samples, loss))
    expected, totals = gradient(single, samples, loss)
    joined = {name: torch.cat([rows[name] for rows, _ in pieces]) for name in expected}
    assert relative_error(joined, expected) < tolerance
    assert [found for _, found in pieces] == [pytest.approx(totals, rel=10 * tolerance, abs=1e-6)] * len(pieces)


@pytest.mark.parametrize(
    ("family", "tied", "settings"),
    [
        ("llama", True, {"micro_batch_size": 1}),
        ("llama", False, {"micro_batch_size": 2, "gradient_checkpointing": True}),
        ("qwen3_moe", False, {"micro_batch_size": 4}),
        ("gpt2", True, {"gradient_checkpointing": True}),
    ],
)
def test_sharded_gradient_equals_the_single_trainers(spec_of, samples, family, tied, settings):
    spec = spec_of(family, tie_word_embeddings=tied)
    sharded, single = trainer_of(spec, 2, TrainerConfig(**settings)), trainer_of(spec, 0)
    for batch, algorithm in [
        (samples, {}),
        (samples, {"advantage_estimator": "gspo"}),
        (samples[1:], {"advantage_estimator": "sapo", "calculate_per_token_loss": True}),
        (samples[2:3], {"kl_loss_coef": 0.1, "entropy_coef": 0.1, "use_tis": True}),
    ]:
        assert_one_gradient(sharded, single, batch, StepLoss(batch, AlgorithmConfig(**algorithm), 0.8))


def test_sharded_gradient_when_only_one_rank_reaches_longropes_long_frequencies(samples, tmp_path):
    folder = save_tiny_model(tmp_path, "phi3", **deepcopy(LONGROPE))
    spec = inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu"))
    sharded = trainer_of(spec, 2, TrainerConfig(micro_batch_size=2))
    assert_one_gradient(sharded, trainer_of(spec, 0), samples, Likelihood())


def test_sharded_bfloat16_computes_narrow_and_keeps_float32_masters(spec_of, samples, device, tmp_path):
    spec, ranks = spec_of(device=device, dtype="bfloat16"), 2 if device == "cpu" else 1
    config = TrainerConfig(lr=1e-4, micro_batch_size=1)
    sharded = trainer_of(spec, ranks, config)
    assert_one_gradient(sharded, trainer_of(spec, 0, config), samples, Likelihood(), 1e-5 if device == "cpu" else 2e-2)
    sharded.step(samples, Likelihood())
    sharded.save(tmp_path)
    masters, start = saved_weights(tmp_path), Policy(spec_of()).parameters["model.norm.weight"]
    assert (masters["model.norm.weight"] - start).abs().median().item() == pytest.approx(1e-4, rel=0.01)
    expected = {name: master.bfloat16() for name, master in masters.items()}
    torch.testing.assert_close(dict(sharded.weights()), expected, atol=0, rtol=0)


def test_sharded_weights_are_row_shards_that_give_an_engine_the_same_log_probs(spec_of, samples):
    spec = spec_of(tie_word_embeddings=True)
    sharded, receiver = trainer_of(spec, 2), trainer_of(spec, 0)
    sharded.log_probs(samples, 1.0)
    sharded.step(samples, Likelihood())
    layouts = sharded.call(lambda trainer: {(type(shard), shard.placements) for _, shard in trainer.weights()})
    assert layouts == {(DTensor, (Shard(0),))}
    receiver._policy.load_weights(sharded.weights())
    for batch in ([], samples[:1], [samples[2], samples[0], samples[2]]):
        for actual, expected in zip(sharded.log_probs(batch, 1.0), receiver.log_probs(batch, 1.0), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("saving", "loading"), [(2, 0), (0, 2), (2, 3), (3, 1)])
def test_sharded_checkpoint_continues_at_another_world_size(spec_of, samples, tmp_path, saving, loading):
    # Three ranks split the four experts 2, 2 and 0.
    unbroken, resumed = (trainer_of(spec_of("qwen3_moe"), ranks) for ranks in (saving, loading))
    unbroken.step(samples, Likelihood())
    unbroken.save(tmp_path)
    resumed.log_probs(samples, 1.0)
    resumed.load(tmp_path)
    torch.testing.assert_close(dict(resumed.weights()), dict(unbroken.weights()), atol=0, rtol=0)
    for _ in range(2):
        assert resumed.step(samples, Likelihood()) == pytest.approx(unbroken.step(samples, Likelihood()), rel=1e-4)
    torch.testing.assert_close(dict(resumed.weights()), dict(unbroken.weights()), atol=1e-5, rtol=0)


def test_sharded_checkpoint_exports(spec_of, samples, tmp_path):
    spec = spec_of(tie_word_embeddings=True)
    sharded = trainer_of(spec, 2)
    sharded.step(samples, Likelihood())
    sharded.save(tmp_path)
    export_model(spec, tmp_path, tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(exported.named_parameters()), dict(sharded.weights()), atol=0, rtol=0)


def test_sharded_refuses_an_incomplete_checkpoint_untouched(spec_of, samples, tmp_path):
    sharded = trainer_of(spec_of(), 2)
    for name in ("old", "new"):
        sharded.save(tmp_path / name)
        sharded.step(samples, Likelihood())
    before = dict(sharded.weights())
    with pytest.raises(InputError, match="another model"):
        trainer_of(spec_of("qwen2"), 2).load(tmp_path / "new")
    # Only the second rank is given a folder that it cannot read.
    folders = [tmp_path / "new", tmp_path / "elsewhere"]
    with pytest.raises(InputError, match="elsewhere"):
        sharded.call(lambda trainer: trainer.load(folders[torch.distributed.get_rank()]))
    # Only the second rank verifies this one.
    shutil.copy(tmp_path / "old" / "model-00002-of-00002.safetensors", tmp_path / "new")
    with pytest.raises(InputError, match=r"model-00002-of-00002.*damaged"):
        sharded.load(tmp_path / "new")
    shutil.copy(tmp_path / "old" / "trainer-00002-of-00002.json", tmp_path / "new")
    with pytest.raises(InputError, match="another save"):
        sharded.load(tmp_path / "new")
    (tmp_path / "old" / "optimizer-00002-of-00002.safetensors").unlink()
    for read in (sharded.load, saved_weights):
        with pytest.raises(InputError, match="lacks the shard optimizer-00002-of-00002"):
            read(tmp_path / "old")
    torch.testing.assert_close(dict(sharded.weights()), before, atol=0, rtol=0)


def test_sharded_loss_that_fails_on_one_rank_fails_on_all_and_leaves_no_trace(spec_of, samples):
    sharded = trainer_of(spec_of(), 2)
    failed, told = sharded.each(lambda trainer: trainer.step(samples[:1], Likelihood(None)))
    assert (type(failed), type(told), str(told)) == (TypeError, RunError, f"Trainer rank 0: TypeError: {failed}")
    expected = trainer_of(spec_of(), 0).step(samples, Likelihood())
    assert sharded.step(samples, Likelihood()) == pytest.approx(expected, rel=1e-4)


def test_sharded_sleep_frees_every_tensor_and_wake_restores_it(spec_of, samples, device, tmp_path):
    def rest(trainer):
        tensors = [*trainer._policy.masters.values(), *trainer._optimizer.state().values()]
        tensors += trainer._policy.module.buffers()
        before = [tensor.cpu().clone() for tensor in tensors]
        with host_as_accelerator():
            trainer.sleep()
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
        trainer.save(tmp_path)
        trainer.wake()
        torch.testing.assert_close([tensor.cpu() for tensor in tensors], before, atol=0, rtol=0)

    spec, ranks = spec_of("qwen3_moe", device=device), 3 if device == "cpu" else 1
    rested, unbroken = trainer_of(spec, ranks), trainer_of(spec, 0)
    for _ in range(3):
        rested.call(rest)
        torch.testing.assert_close(saved_weights(tmp_path), dict(rested.weights()), atol=0, rtol=0)
        assert rested.step(samples, Likelihood()) == pytest.approx(unbroken.step(samples, Likelihood()), rel=1e-3)


def test_sharded_needs_a_process_group(spec_of):
    with pytest.raises(RunError, match="init_process_group"):
        ShardedTrainer(spec_of(), CONFIG)


def test_packing_deals_even_shares_and_keeps_groups_together(sample_of):
    groups = [[sample_of([first] * 40, [last, 2], group_id=first) for last in range(4)] for first in range(4)]
    mixed = [sample for same_place in zip(*groups, strict=True) for sample in same_place]
    assert pack_for_ranks(mixed, 2, 1000) == [[groups[0] + groups[1]], [groups[2] + groups[3]]]
    assert pack_for_ranks(mixed, 2, 50) == [[groups[0], groups[2]], [groups[1], groups[3]]]


def test_packing_evens_out_the_counts_with_empty_micro_batches(samples):
    assert pack_for_ranks([], 2, 100) == [[], []]
    assert pack_for_ranks(samples[:1], 3, 100) == [[samples[:1]], [[]], [[]]]
    assert pack_for_ranks(samples[:3], 2, 100, 1) == [[[samples[2]], [samples[0]]], [[samples[1]], []]]
