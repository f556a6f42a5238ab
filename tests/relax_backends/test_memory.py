from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig

from relax_backends import EngineConfig, TrainerConfig, memory
from relax_backends.hardware import GIB
from relax_backends.memory import (
    Workload,
    cache_tokens,
    check_engine_memory,
    check_memory,
    check_trainer_memory,
    estimate_memory,
    trainer_estimate,
)
from relax_core import InputError

WORK = Workload(longest_trained=1024, longest_generated=1024, samples_per_step=256)


@pytest.fixture(scope="module")
def spec(spec_of):
    """About a billion parameters, in bfloat16 on a GPU. No weights exist."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    architecture = LlamaConfig(max_position_embeddings=2**17, **shape)
    return replace(spec_of(), architecture=architecture, device=torch.device("cuda"), dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def _device_of_40_gib(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda _: 40 * GIB)


def test_memory_cache_holds_what_its_budget_pays_for(spec):
    assert cache_tokens(spec, EngineConfig(kv_cache_gib=1)) == GIB // (2 * 16 * 8 * 64 * 2)
    assert cache_tokens(spec, EngineConfig()) == 6 * GIB // (2 * 16 * 8 * 64 * 2)


@pytest.mark.parametrize(("longest_trained", "bytes_per_parameter"), [(1024, 14), (0, 2)])
def test_memory_counts_master_weights_only_in_training(spec, longest_trained, bytes_per_parameter):
    estimate = check_memory(spec, TrainerConfig(), EngineConfig(), replace(WORK, longest_trained=longest_trained))
    assert estimate.resident == GIB + bytes_per_parameter * spec.parameter_count


@pytest.mark.parametrize(
    ("trainer", "engine", "longest", "advice"),
    [
        ({}, {"kv_cache_gib": 0.01}, 1024, "Raise --kv-cache-gib"),
        ({}, {"kv_cache_gib": 39}, 1024, "Lower --kv-cache-gib"),
        ({"max_tokens_per_gpu": 100_000}, {}, 1024, "Lower --max-tokens-per-gpu, or set --gradient-checkpointing"),
        ({}, {}, 100_000, "Lower --rollout-max-response-len"),
    ],
)
def test_memory_refusal_names_the_setting(spec, trainer, engine, longest, advice):
    with pytest.raises(InputError, match=advice):
        check_memory(spec, TrainerConfig(**trainer), EngineConfig(**engine), replace(WORK, longest_trained=longest))


def test_memory_refusal_of_large_weights_names_both_models(spec, monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda _: 8 * GIB)
    with pytest.raises(InputError, match=r"smaller --hf-checkpoint.*reference model"):
        check_memory(spec, TrainerConfig(), EngineConfig(), replace(WORK, reference=spec))


def test_memory_checkpointing_lowers_the_estimate(spec):
    kept, recomputed = (
        estimate_memory(spec, TrainerConfig(gradient_checkpointing=on), EngineConfig(), WORK) for on in (False, True)
    )
    assert recomputed.activations < kept.activations / 2


def test_memory_more_ranks_fit_what_one_cannot(spec, monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda _: 12 * GIB)
    config = TrainerConfig(gradient_checkpointing=True)
    with pytest.raises(InputError, match=r"Each trainer rank.*more GPUs"):
        check_trainer_memory(spec, config, WORK, trainer_estimate(spec, config, WORK))
    sharded = replace(WORK, ranks=4)
    estimate = trainer_estimate(spec, config, sharded)
    check_trainer_memory(spec, config, sharded, estimate)
    assert (estimate.resident, estimate.cache) == (GIB + 3 * spec.parameter_count, 0)
    assert estimate.gradients > spec.parameter_count


def test_memory_engine_alone_holds_its_weights_and_cache(spec):
    estimate = check_engine_memory(spec, EngineConfig(kv_cache_gib=1), replace(WORK, reference=spec, ranks=4))
    assert estimate.peak == GIB + 2 * spec.parameter_count + GIB + memory.engine_workspace(spec, EngineConfig())
    for cache_gib, advice in ((0.01, "Raise --kv-cache-gib"), (39, "Each engine.*Lower --kv-cache-gib")):
        with pytest.raises(InputError, match=advice):
            check_engine_memory(spec, EngineConfig(kv_cache_gib=cache_gib), WORK)


def test_memory_of_a_rank_has_its_shard_of_the_frozen_models(spec):
    def added(**frozen):
        alone, work = replace(WORK, ranks=8), replace(WORK, ranks=8, **frozen)
        with_them, without = (trainer_estimate(spec, TrainerConfig(), each).resident for each in (work, alone))
        return (with_them - without) / spec.parameter_count

    assert added(reference=spec, beside=(spec,)) == pytest.approx(2 + 2)
    assert added(reference=spec, beside=(spec,), shards_frozen=True) == pytest.approx((2 + 2) / 8)
    assert added(reference=spec, shards_frozen=True, copies_weights=True) == pytest.approx(4 / 8)


def test_memory_of_a_rank_has_room_to_gather_a_large_teachers_layers(spec, spec_of):
    small = replace(spec_of(), device=spec.device, dtype=spec.dtype)
    work = replace(WORK, longest_trained=8, samples_per_step=1, ranks=8, beside=(spec,), shards_frozen=True)
    estimate = trainer_estimate(small, TrainerConfig(), work)
    # The embeddings and the head, and two layers with their attention and feed-forward matrices.
    gathered = 2 * 32000 * 2048 + 2 * 2048 * (2 * 2048 + 2 * 512 + 3 * 8192)
    assert 2 * gathered < estimate.peak - estimate.resident < 2 * spec.parameter_count / 2
