"""Each family on the fast path, against transformers, on tiny models with random weights."""

import asyncio
import random
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from gradients import Weighted, assert_same_gradient, packed_gradient, reference_gradient
from relax_backends import (
    Attention,
    EmbeddedEngine,
    EngineConfig,
    Family,
    GatedMlp,
    LoraConfig,
    Policy,
    RMSNorm,
    TorchTrainer,
    TrainerConfig,
    ZeroCenteredRMSNorm,
    export_model,
    register_family,
)
from relax_backends.families.registry import FAMILIES
from relax_backends.hardware import GIB
from relax_backends.kernels.shapes import ExpertsShape
from relax_core import InputError, Request, SamplingParams
from tiny_models import FAST_FAMILIES, VOCAB_SIZE, load_reference, reference_log_probs, shared_reference

pytestmark = pytest.mark.usefixtures("poisoned_caches")

EACH_KIND = ["qwen3_5_moe_text", "gemma2", "gemma4_text", "gpt_oss", "deepseek_v3", "lfm2"]
every_family = pytest.mark.parametrize("family", FAST_FAMILIES)


@pytest.fixture
def spec_of(spec_of):
    """With no end token, so that every response runs to its limit."""
    return lambda *args, **settings: replace(spec_of(*args, **settings), stop_token_ids=frozenset())


def draw(rng, size):
    return rng.choices(range(2, VOCAB_SIZE), k=size)


def engine_of(policy, cache_tokens=4096, **settings):
    budget = cache_tokens * policy.spec.cache_bytes_per_token / GIB
    return EmbeddedEngine(policy, EngineConfig(kv_cache_gib=budget, **{"max_running_requests": 8} | settings))


def requests_of(*rows, **sampling):
    return [
        Request(id=str(index), tokens=prompt, seed=seed, sampling=SamplingParams(max_new_tokens=new, **sampling))
        for index, (prompt, seed, new) in enumerate(rows)
    ]


def assert_follows(model, requests, results):
    for request, result in zip(requests, results, strict=True):
        with torch.no_grad():
            expected, _ = reference_log_probs(model, request.tokens + result.tokens)
        assert result.log_probs == pytest.approx(expected[len(request.tokens) - 1 :].tolist(), abs=1e-4)


@pytest.fixture
def forking(sample_of):
    """Two prompts continue one instruction, and responses fork early, late and not at all. One is over a chunk."""
    rng = random.Random(0)
    instruction, opening = draw(rng, 21), draw(rng, 5)
    first, second = instruction + draw(rng, 9), instruction + draw(rng, 2)
    responses = [opening + draw(rng, 3), opening + draw(rng, 1), opening[:2], draw(rng, 1), draw(rng, 70)]
    pairs = [*((first, response) for response in responses), (second, opening), (second, draw(rng, 6)), ([7], opening)]
    return [sample_of(*pair) for pair in pairs]


def test_family_list_here_is_complete():
    """The language models of Qwen3-VL and Qwen3-Omni exist only inside them, and `test_multimodal` has those."""
    assert set(FAMILIES) - set(FAST_FAMILIES) == {"qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_omni_moe_text"}


@every_family
def test_family_greedy_output_equals_transformers_past_the_window(spec_of, device, generate, family):
    spec, rng = spec_of(family, device=device), random.Random(0)
    assert spec.plain_path_reason is None
    prompt = draw(rng, 9)
    requests = requests_of((prompt, 0, 12), (prompt, 1, 12), (prompt[:2], 0, 12), temperature=0)
    results = generate(engine_of(Policy(spec)), requests)
    assert results[0].tokens == results[1].tokens
    for request, result in zip(requests[1:], results[1:], strict=True):
        tokens = torch.tensor([request.tokens])
        expected = shared_reference(Path(spec.name)).generate(
            tokens, attention_mask=torch.ones_like(tokens), do_sample=False, max_new_tokens=12, eos_token_id=None
        )
        assert request.tokens + result.tokens == expected[0].tolist()


@every_family
def test_family_tree_gradients_equal_those_of_one_sequence_at_a_time(spec_of, device, forking, family):
    spec, loss = spec_of(family, device=device), Weighted(forking)
    policy, expected = Policy(spec, trainable=True), reference_gradient(spec, forking, loss)
    assert_same_gradient(packed_gradient(policy, forking, loss), expected)
    # This budget gives the instruction and each prompt a pass of their own.
    settings = {"max_tokens_per_gpu": 16, "gradient_checkpointing": True}
    assert_same_gradient(packed_gradient(policy, forking, loss, **settings), expected)


@pytest.mark.parametrize("family", EACH_KIND)
def test_family_reference_kernels_give_the_same_results(spec_of, device, generate, forking, family):
    spec, loss = replace(spec_of(family, device=device), kernels="reference"), Weighted(forking)
    policy, expected = Policy(spec, trainable=True), reference_gradient(spec, forking, loss)
    for budget in (16, 512):
        assert_same_gradient(packed_gradient(policy, forking, loss, max_tokens_per_gpu=budget), expected)
    requests = requests_of(([5, 6, 7], 0, 8), ([5, 6, 7], 1, 8), ([5], 2, 8))
    assert_follows(shared_reference(Path(spec.name)), requests, generate(engine_of(policy), requests))


@pytest.mark.parametrize("family", EACH_KIND)
def test_family_bfloat16_stays_near_float32(spec_of, device, generate, sample_of, family):
    policy = Policy(spec_of(family, device=device, dtype="bfloat16"), trainable=True)
    requests = requests_of(*(([5, 17, 40, 8, 61], seed, 8) for seed in range(4)))
    results = generate(engine_of(policy), requests)
    samples = [sample_of(request.tokens, result.tokens) for request, result in zip(requests, results, strict=True)]
    exact = TorchTrainer(Policy(spec_of(family), trainable=True), TrainerConfig()).log_probs(samples, 1.0)
    trained = TorchTrainer(policy, TrainerConfig()).log_probs(samples, 1.0)
    for rounded in ([result.log_probs for result in results], np.array(trained)[:, 5:]):
        assert np.median(np.abs(np.array(exact)[:, 5:] - rounded)) < 0.05
    assert all(grad.isfinite().all() for grad in packed_gradient(policy, samples, Weighted(samples)).values())


@every_family
def test_family_changing_one_sample_changes_no_other(spec_of, sample_of, forking, family):
    trainer = TorchTrainer(Policy(spec_of(family), trainable=True), TrainerConfig())
    before = trainer.log_probs(forking, 1.0)
    for index in (1, 5):
        changed = sample_of(forking[index].tokens[:-2].tolist(), draw(random.Random(1), 9))
        after = trainer.log_probs([*forking[:index], changed, *forking[index + 1 :]], 1.0)
        for other in set(range(len(forking))) - {index}:
            np.testing.assert_allclose(after[other], before[other], atol=2e-5)


@every_family
def test_family_preemption_and_new_weights_leave_no_stale_state(spec_of, device, generate, watch_tokens, family):
    """Twins fork, prompts come in chunks, late requests find their prompt in the cache, and the cache is too small."""
    spec, newer, rng = spec_of(family, device=device), spec_of(family, device=device, seed=1), random.Random(0)
    long, short = draw(rng, 50), draw(rng, 3)
    rows = [(long, 0, 3), (long, 0, 20), (long, 1, 20), (long, 2, 4), ([*long[:45], 9], 3, 20), (short, 4, 9)]
    requests, policy = requests_of(*rows), Policy(spec)
    engine = engine_of(policy, cache_tokens=84, max_running_requests=3, max_prefill_tokens=16)
    preempt, preempted = engine._scheduler._preempt_newest, []
    engine._scheduler._preempt_newest = lambda: preempted.append(preempt())
    assert_follows(shared_reference(Path(spec.name)), requests, generate(engine, requests))
    assert preempted
    asyncio.run(engine.update_weights(1, Policy(newer).weights()))
    assert_follows(shared_reference(Path(newer.name)), requests, generate(engine, requests))


@every_family
@pytest.mark.parametrize("rank", [0, 4])
def test_family_engine_trainer_and_export_agree_after_training(
    spec_of, generate, sample_of, forking, tmp_path, family, rank
):
    spec = spec_of(family)
    if rank:
        targets = ("all-linear", "experts") if spec.layout.of(ExpertsShape) else ()
        spec = replace(spec, lora=LoraConfig(lora_rank=rank, lora_target_modules=targets, lora_export="merged"))
    policy = Policy(spec, trainable=True)
    trainer, engine = TorchTrainer(policy, TrainerConfig(lr=0.01)), engine_of(Policy(spec))
    before = {name: weight.clone() for name, weight in trainer.weights()}
    for _ in range(2):
        trainer.step(forking, Weighted(forking))
    assert not [name for name, weight in trainer.weights() if torch.equal(weight, before[name])]
    asyncio.run(engine.update_weights(1, trainer.weights()))
    requests = requests_of(*(([5, 17, 40, 8, 61], seed, 10) for seed in range(3)))
    results = generate(engine, requests)
    samples = [sample_of(request.tokens, result.tokens) for request, result in zip(requests, results, strict=True)]
    trained = np.array(trainer.log_probs(samples, 1.0))[:, 5:]
    assert np.abs(trained - [result.log_probs for result in results]).max() < 1e-4

    trainer.save(tmp_path / "step")
    export_model(spec, tmp_path / "step", tmp_path / "export")
    exported = load_reference(tmp_path / "export")
    assert type(exported) is type(shared_reference(Path(spec.name)))
    assert_follows(exported, requests, results)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_family_recurrent_state_of_a_prompt_is_computed_once_for_a_group(spec_of, generate, watch_tokens, family):
    policy, prompt = Policy(spec := spec_of(family)), draw(random.Random(0), 100)
    passes, requests = watch_tokens(policy), requests_of(*((prompt, seed, 3 + seed) for seed in range(8)))
    generate(engine_of(policy, max_prefill_tokens=40), requests)
    assert passes[:3] == [40, 40, 20]
    assert max(passes[3:]) <= 8

    # Those that start late need the state again. The first of them computes it, in passes within the budget.
    passes.clear()
    results = generate(engine_of(policy, max_prefill_tokens=40, max_running_requests=2), requests)
    assert [tokens for tokens in passes if tokens > 2] == [40, 40, 20, 40, 40, 19]
    assert_follows(shared_reference(Path(spec.name)), requests, results)


@pytest.mark.parametrize("seed", range(4))
def test_family_recurrent_states_are_right_in_any_schedule(spec_of, generate, seed):
    """More prompts are in the cache than there are snapshots, and they continue each other."""
    spec, rng = spec_of("qwen3_5_text"), random.Random(seed)
    prompts = [draw(rng, 40) for _ in range(6)]
    prompts += [rng.choice(prompts)[: rng.randint(30, 40)] + draw(rng, rng.randint(0, 40)) for _ in range(6)]
    rows = [(rng.choice(prompts), rng.randrange(3), rng.choice([1, 2, 5, 30])) for _ in range(60)]
    settings = {"max_running_requests": rng.choice([5, 16]), "max_prefill_tokens": rng.choice([7, 300])}
    results = generate(engine_of(Policy(spec), [200, 900][seed % 2], **settings), requests := requests_of(*rows))
    assert_follows(shared_reference(Path(spec.name)), requests, results)


def test_family_prefill_goes_on_from_a_snapshot_in_a_full_engine(spec_of):
    """The snapshot of the first 40 tokens lies where a later prefill of the prompt is cut."""
    spec, prompt = spec_of("qwen3_5_text"), draw(random.Random(0), 41)
    engine = engine_of(Policy(spec), max_running_requests=2, max_prefill_tokens=40)
    requests = requests_of((prompt, 0, 2), (prompt, 1, 6), (prompt, 2, 2), ([5], 3, 60), (prompt, 4, 3))

    async def scenario():
        results = await asyncio.gather(*map(engine.generate, requests[:3]))
        return results + await asyncio.gather(*map(engine.generate, requests[3:]))

    assert_follows(shared_reference(Path(spec.name)), requests, asyncio.run(scenario()))


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_family_engine_rounds_its_routers_as_the_trainer_does(spec_of, family):
    spec = spec_of(family, dtype="bfloat16")
    torch.testing.assert_close(
        dict(Policy(spec).weights()), dict(Policy(spec, trainable=True).weights()), atol=0, rtol=0
    )


def test_family_declared_outside_is_checked_against_the_model(spec_of, forking):
    spec, parts = spec_of("olmo2"), {"Olmo2MLP": GatedMlp, "Olmo2RMSNorm": RMSNorm}
    wide = type("Wide", (Attention,), {"norm_span": "all heads"})
    assert "no family is declared for olmo2" in spec.plain_path_reason
    with patch.dict(FAMILIES):
        register_family(Family("olmo2", parts | {"Olmo2Attention": wide}))
        policy, loss = Policy(replace(spec), trainable=True), Weighted(forking)
        assert policy.is_fast
        assert_same_gradient(packed_gradient(policy, forking, loss), reference_gradient(spec, forking, loss))

        register_family(Family("olmo2", parts | {"Olmo2Attention": wide, "Olmo2RMSNorm": ZeroCenteredRMSNorm}))
        with pytest.raises(InputError, match="declared for olmo2 does not compute what"):
            Policy(replace(spec))
        register_family(Family("olmo2", parts | {"Olmo2Attention": GatedMlp}))
        with pytest.raises(InputError, match=r"declares Olmo2Attention as GatedMlp, but .* no attribute 'gate_proj'"):
            Policy(replace(spec))
        register_family(Family("olmo2", parts | {"Olmo2Attention": Attention}))
        with pytest.raises(InputError, match=r"declared for olmo2 cannot run .*norm_span"):
            Policy(replace(spec))
        register_family(Family("olmo2", parts | {"Attention": wide}))
        with pytest.raises(InputError, match=r"no attention or recurrent part for layer 0, which has Olmo2Attention"):
            Policy(replace(spec))


def test_family_declared_outside_must_apply_a_window_that_the_model_does(spec_of):
    """Llama's layers ignore that setting."""
    with patch.dict(FAMILIES):
        register_family(
            Family("mistral", {"MistralAttention": Attention}), Family("llama", {"LlamaAttention": Attention})
        )
        with pytest.raises(InputError, match="declared for mistral ignores the sliding_window"):
            Policy(spec_of("mistral", sliding_window=500))
        assert Policy(spec_of("llama", sliding_window=500)).is_fast
