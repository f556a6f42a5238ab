from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, Qwen3Config

from relax_backends import EngineConfig, TrainerConfig, memory
from relax_backends.doctor.random_model import QWEN3_1_7B
from relax_backends.engine.scheduler import Job, Scheduler
from relax_backends.hardware import GIB
from relax_backends.memory import Workload, cache_tokens, cache_tokens_now, check_memory, trainer_estimate
from relax_backends.memory_plan import fit_cache, fit_trainer
from relax_core import Request, SamplingParams

H100 = 81_559 * 2**20
WORK = Workload(longest_trained=8292, longest_generated=8292, longest_prompt=100, samples_per_step=256)


@pytest.fixture(scope="module")
def spec(spec_of):
    architecture = Qwen3Config(**QWEN3_1_7B, max_position_embeddings=40_960)
    return replace(
        spec_of(), architecture=architecture, device=torch.device("cuda"), dtype=torch.bfloat16, kernels="cuda"
    )


@pytest.fixture
def planned(spec, monkeypatch):
    def plan(available, work=WORK, trainer=None, engine=None):
        monkeypatch.setattr(memory, "total_memory", lambda _: available)
        trainer = fit_trainer(spec, trainer or TrainerConfig(), work, available)
        engine = fit_cache(
            spec, engine or EngineConfig(), work, trainer_estimate(spec, trainer, work).resident, available
        )
        assert check_memory(spec, trainer, engine, work).peak < 0.95 * available
        return trainer, engine

    return plan


@pytest.mark.parametrize(
    ("gib", "longest", "budget", "checkpointing"),
    [(80, 8292, 16_384, False), (56, 2048, 8192, False), (80, 32_768, 16_384, True), (44, 8292, 16_384, True)],
)
def test_memory_plan_takes_the_fastest_settings_that_fit(planned, gib, longest, budget, checkpointing):
    trainer, _ = planned(gib * GIB, replace(WORK, longest_trained=longest, longest_generated=longest))
    assert (trainer.max_tokens_per_gpu, trainer.gradient_checkpointing) == (budget, checkpointing)
    assert not trainer.model_fields_set


def test_memory_plan_keeps_what_the_user_chose(planned):
    trainer, engine = planned(H100, WORK, TrainerConfig(max_tokens_per_gpu=60_000), EngineConfig(kv_cache_gib=2))
    assert (trainer.max_tokens_per_gpu, trainer.gradient_checkpointing, engine.kv_cache_gib) == (60_000, True, 2)
    trainer, _ = planned(H100, WORK, TrainerConfig(gradient_checkpointing=True))
    assert trainer.gradient_checkpointing


def test_memory_plan_gives_the_cache_no_more_than_the_job_can_use(spec, planned):
    _, engine = planned(H100, replace(WORK, longest_trained=120, longest_generated=120))
    assert cache_tokens(spec, engine) == 256 * 128


def preempts(capacity):
    """Whether any of 32 x 8 responses of about 3,000 tokens, and at most 8,192, is computed twice."""
    lengths = np.random.default_rng(0).lognormal(7.95, 0.38, 256).astype(int)
    lengths[0] = 8192
    assert 2900 < lengths.mean() < 3150
    scheduler, prefilled = Scheduler(capacity, 256, 2048), 0
    for index, length in enumerate(lengths):
        request = Request(
            id=str(index), tokens=[index // 8] * 100, seed=index, sampling=SamplingParams(max_new_tokens=1)
        )
        scheduler.add(Job(request, list(request.tokens), 100 + length))
    while scheduler.busy and prefilled <= 32 * 100:
        batch = scheduler.schedule()
        prefilled += sum(len(job.slots) - job.cached for job in batch.prefill)
        for job in batch.jobs:
            job.tokens.append(job.request.seed)
            if len(job.tokens) == job.max_length:
                scheduler.remove(job)
    return prefilled > 32 * 100


def test_memory_plan_leaves_no_preemption_for_256_long_responses_on_80_gb(spec, planned):
    assert not preempts(cache_tokens(spec, planned(H100)[1]))
    assert preempts(int(0.55 * H100) // spec.cache_bytes_per_token)


def test_memory_cache_shrinks_to_what_is_free_but_holds_any_request(spec, planned, monkeypatch):
    _, engine = planned(H100)
    sizes = []
    for free in (79, 20, 1):
        monkeypatch.setattr(memory, "free_gpu_memory", lambda _, free=free: free * GIB)
        sizes.append(cache_tokens_now(spec, engine))
    assert sizes[0] == cache_tokens(spec, engine)
    assert 16 * GIB < sizes[1] * spec.cache_bytes_per_token < 18 * GIB
    assert sizes[2] == 40_960


def test_memory_plan_runs_fewer_requests_when_recurrent_states_would_not_fit(spec):
    """Qwen3.5-27B has 48 recurrent layers of 48 heads."""
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=64, linear_num_value_heads=48)
    spec, resident = replace(spec, architecture=config), 55 * GIB
    assert spec.state_bytes == 48 * 4 * (48 * 128 * 128 + 3 * (48 + 2 * 16) * 128)
    assert spec.cache_bytes_per_token == 16 * 2 * 4 * 256 * 2
    engine = fit_cache(spec, EngineConfig(), WORK, resident, H100)
    assert 32 <= engine.max_running_requests < 64
    assert cache_tokens(spec, engine) >= engine.max_running_requests * WORK.longest_generated // 2
    assert resident + engine.kv_cache_gib * GIB + memory.engine_workspace(spec, engine) < 0.95 * H100
    assert fit_cache(spec, EngineConfig(max_running_requests=99), WORK, resident, H100).max_running_requests == 99


def test_memory_plan_counts_all_that_fsdp_gathers_outside_the_layers(spec):
    spec = replace(spec, architecture=(config := AutoConfig.for_model("gemma4_text")))
    per_layer_embeddings = (
        config.vocab_size_per_layer_input * config.num_hidden_layers * config.hidden_size_per_layer_input
    )
    assert trainer_estimate(spec, TrainerConfig(), replace(WORK, ranks=64)).gradients > 8 * per_layer_embeddings
