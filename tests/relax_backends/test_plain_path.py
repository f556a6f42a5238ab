"""Batches on the plain path, against transformers run on one sequence at a time."""

import asyncio
import random
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from gradients import Weighted, assert_same_gradient, packed_gradient, reference_gradient
from relax_backends import (
    EmbeddedEngine,
    EngineConfig,
    ModelConfig,
    Policy,
    TorchTrainer,
    TrainerConfig,
    inspect_model,
    plain_memory,
)
from relax_backends.engine.plain_probe import PlainProbe
from relax_backends.trainer import head, plain, plain_head
from relax_backends.trainer.packing import model_input
from relax_core import InputError, Request, RunError, SamplingParams
from tiny_models import LONGROPE, VOCAB_SIZE, load_reference, reference_log_probs, save_tiny_model, shared_reference

MODELS = {
    "gpt2": {},  # Learned positions.
    "bloom": {},  # ALiBi, and no position ids.
    "starcoder2": {"sliding_window": 4},
    "granite": {"logits_scaling": 3.0},
    "nanochat": {"final_logit_softcapping": 2.0},
    "phi": {},  # A bias in the head.
    "mamba": {},
    "rwkv": {"rescale_every": 0},  # It ignores masks.
    # A hybrid, which does not take positions from its cache.
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 8},
    # A hybrid whose layers keep its state.
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 4},
    "trocr": {"decoder_ffn_dim": 32},  # Its positions are columns, so padding changes its logits.
    "openai-gpt": {},  # No cache.
}


@pytest.fixture
def policy_of(tmp_path_factory):
    def policy(family, dtype="float32", **settings):
        folder = save_tiny_model(
            tmp_path_factory.mktemp(family), family, **deepcopy(MODELS.get(family, {}) | settings)
        )
        spec = inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu", dtype=dtype))
        assert spec.plain_path_reason
        return Policy(replace(spec, stop_token_ids=frozenset()), trainable=True)

    return policy


@pytest.fixture
def samples(sample_of):
    rng = random.Random(0)
    prompts = [rng.choices(range(2, VOCAB_SIZE), k=length) for length in (9, 1, 14, 9)]
    return [
        sample_of(prompt, rng.choices(range(2, VOCAB_SIZE), k=new), holes=holes)
        for prompt, new, holes in zip(prompts, (8, 3, 5, 2), ([10, 11], [], [-1], []), strict=True)
    ]


def requests_of(lengths, new, copies=2):
    """`copies` requests for a prompt of each length. `new` gives each request's limit from its number."""
    prompts = [random.Random(length).choices(range(2, VOCAB_SIZE), k=length) for length in lengths]
    return [
        Request(id=str(n), tokens=prompts[n // copies], seed=n, sampling=SamplingParams(max_new_tokens=new(n)))
        for n in range(copies * len(prompts))
    ]


def assert_as_transformers(policy, requests, results):
    model = shared_reference(Path(policy.spec.name))
    for request, result in zip(requests, results, strict=True):
        expected, _ = reference_log_probs(model, request.tokens + result.tokens)
        assert result.log_probs == pytest.approx(expected[len(request.tokens) - 1 :].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", MODELS)
def test_plain_engine_is_exact_as_requests_come_and_go(policy_of, generate, family):
    policy, requests = policy_of(family), requests_of([5, 1, 14, 9], lambda n: 2 + 5 * n % 7)
    results = generate(EmbeddedEngine(policy, EngineConfig(max_running_requests=5)), requests)
    assert_as_transformers(policy, requests, results)
    alone = generate(EmbeddedEngine(policy, EngineConfig(max_running_requests=1)), requests[-3:])
    assert [result.tokens for result in alone] == [result.tokens for result in results[-3:]]


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        *((family, {}, [2 * 9, 6, 3]) for family in ("gpt2", "bloom", "starcoder2", "mamba", "bamba")),
        ("gpt2", {"max_prefill_tokens": 10}, [9, 5, 6, 3]),
        ("rwkv", {}, [9, 5, 6, 3]),
        ("recurrent_gemma", {}, [9, 5, 6, 3]),
        ("trocr", {}, [9, 5, 3, 3, 2, 1]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_plain_engine_prefills_a_prompt_once_and_decodes_together(
    policy_of, generate, watch_tokens, family, settings, expected, dtype
):
    passes = watch_tokens(policy := policy_of(family, dtype=dtype))
    generate(EmbeddedEngine(policy, EngineConfig(**settings)), requests_of([9, 5], lambda n: 3 - n % 2, copies=3))
    assert passes == expected


def test_plain_engine_bounds_its_padding(policy_of, generate, watch_tokens):
    passes = watch_tokens(policy := policy_of("gpt2"))
    requests = requests_of([60, 3, 2, 1], lambda n: 2 if n == 0 else 4, copies=1)
    assert_as_transformers(policy, requests, generate(EmbeddedEngine(policy, EngineConfig()), requests))
    # One short row may join the long one, and is prefilled again once it would be all padding.
    assert passes[:6] == [2 * 60, 2 * 2, 2, 2, 2, 5]


def test_plain_engine_runs_rows_of_any_length_to_the_end_of_the_context(policy_of, generate):
    policy, requests = policy_of("gpt2", n_positions=20), requests_of([15, 6], lambda _: 30)
    results = generate(EmbeddedEngine(policy, EngineConfig()), requests)
    assert [len(result.tokens) for result in results] == [5, 5, 14, 14]
    assert_as_transformers(policy, requests, results)


def test_plain_engine_stops_padding_at_the_width_where_it_changes_the_logits(policy_of, generate):
    """Llama 4 scales its queries by their columns, from `floor_scale` on."""
    shape = {"intermediate_size_mlp": 32, "moe_layers": [], "no_rope_layers": [1, 0]}
    policy = policy_of("llama4_text", **shape, floor_scale=70, attn_scale=1.0)
    with torch.inference_mode():
        assert [PlainProbe(policy).joins(width) for width in (64, 65)] == [True, False]
    requests = requests_of([60, 50], lambda _: 14, copies=1)
    assert_as_transformers(policy, requests, generate(EmbeddedEngine(policy, EngineConfig()), requests))


@pytest.mark.parametrize("family", ["gpt2", "bamba"])
def test_plain_engine_keeps_no_state_from_before_a_weight_update(policy_of, before_each_pass, family):
    policy, newer, requests = policy_of(family), policy_of(family, seed=1), requests_of([5, 9], lambda _: 8)
    engine, passes, updates = EmbeddedEngine(policy, EngineConfig()), [], []

    async def scenario():
        async def start_update():
            updates.append(asyncio.create_task(engine.update_weights(1, newer.weights())))

        def hook(tokens):
            passes.append(tokens)
            if len(passes) == 3:
                asyncio.run_coroutine_threadsafe(start_update(), loop).result(60)

        loop = asyncio.get_running_loop()
        before_each_pass(policy, hook)
        return await asyncio.gather(*map(engine.generate, requests))

    for request, result in zip(requests, asyncio.run(scenario()), strict=True):
        old = result.versions.count(0)
        expected, _ = reference_log_probs(shared_reference(Path(newer.spec.name)), request.tokens + result.tokens)
        assert 0 < old < 8
        assert result.log_probs[old:] == pytest.approx(expected[old - 8 :].tolist(), abs=1e-4)


def test_plain_engine_concludes_nothing_from_logits_that_are_not_finite(policy_of, generate, watch_tokens):
    passes = watch_tokens(policy := policy_of("gpt2"))
    engine, name = EmbeddedEngine(policy, EngineConfig()), "transformer.ln_f.weight"
    norm, requests = policy.parameters[name].detach().clone(), requests_of([5], lambda _: 2)
    asyncio.run(engine.update_weights(1, [(name, norm * torch.nan)]))
    with pytest.raises(RunError, match="not finite"):
        generate(engine, requests)
    asyncio.run(engine.update_weights(2, [(name, norm)]))
    generate(engine, requests)
    assert passes == [5, 2]


@pytest.mark.parametrize(("settings", "expected"), [({}, [1, 3, 1, 3]), ({"max_running_requests": 6}, [1, 6])])
def test_plain_engine_runs_no_more_requests_than_their_states_have_room_for(
    policy_of, generate, watch_tokens, monkeypatch, settings, expected
):
    passes = watch_tokens(policy := policy_of("mamba", state_size=64))
    state = 2 * 64 * (64 + 4) * 4
    monkeypatch.setattr(plain_memory, "total_memory", lambda _: 3.5 * state / 0.15)
    generate(EmbeddedEngine(policy, EngineConfig(**settings)), requests_of([1], lambda _: 2, copies=6))
    assert passes == expected


def test_plain_longrope_predicts_each_token_from_its_own_prefix(policy_of, generate, sample_of):
    policy = policy_of("phi3", **LONGROPE)
    requests = requests_of([3, 8, 10, 14], lambda _: 7, copies=1)
    results = generate(EmbeddedEngine(policy, EngineConfig()), requests)
    samples = [sample_of(request.tokens, result.tokens) for request, result in zip(requests, results, strict=True)]
    model, loss = load_reference(Path(policy.spec.name)), Weighted(samples, temperature=1.0, on_entropy=0)
    for sample, result in zip(samples, results, strict=True):
        tokens, ends = torch.tensor(sample.tokens), np.flatnonzero(sample.loss_mask)
        expected = torch.stack([model(tokens[None, :end]).logits[0, -1].log_softmax(-1)[tokens[end]] for end in ends])
        assert result.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
        loss([sample], expected, None)[0].backward()
    gradient = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_same_gradient(packed_gradient(policy, samples, loss, gradient_checkpointing=True), gradient)


@pytest.mark.parametrize("family", [family for family in MODELS if family != "trocr"])  # It has unused weights.
def test_plain_trainer_gradient_equals_the_unbatched_one(policy_of, samples, watch_tokens, monkeypatch, family):
    for module in (head, plain_head):
        monkeypatch.setattr(module, "chunk_rows", lambda *_: 4)
    passes, loss = watch_tokens(policy := policy_of(family)), Weighted(samples)
    actual, expected = packed_gradient(policy, samples, loss), reference_gradient(policy.spec, samples, loss)
    assert passes == [4 * 17]
    # A key's bias has no gradient but rounding, so compare all the weights as one.
    actual, expected = (torch.cat([found[name].flatten() for name in expected]) for found in (actual, expected))
    assert_same_gradient({"all": actual}, {"all": expected})


def test_plain_trainer_leaves_the_logits_to_a_model_that_does_more_than_scale_them(policy_of, samples):
    def shift(module, inputs, output):
        output.logits = output.logits + torch.arange(VOCAB_SIZE) % 3

    policy = policy_of("gpt2")
    model = load_reference(Path(policy.spec.name))
    for module in (model, policy.module):
        module.register_forward_hook(shift)
    for sample, found in zip(samples, TorchTrainer(policy, TrainerConfig()).log_probs(samples, 0.7), strict=True):
        expected = reference_log_probs(model, sample.tokens, 0.7)[0][sample.loss_mask[1:]]
        assert found[sample.loss_mask] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("ranks", "budget", "most"), [(1, 100, None), (1, 400, 3), (3, 200, None)])
def test_plain_micro_batches_fit_the_budget_with_their_padding(spec_of, sample_of, ranks, budget, most):
    samples = [sample_of([3], [4] * length) for length in [120, *random.Random(0).choices(range(1, 60), k=30)]]
    by_rank = plain.pack_for_ranks(spec_of("gpt2"), samples, ranks, budget, most)
    batches = [batch for own in by_rank for batch in own if batch]
    assert len({len(own) for own in by_rank}) == 1
    assert sorted(id(sample) for batch in batches for sample in batch) == sorted(map(id, samples))
    assert len(batches) < 0.6 * len(samples)
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(len(model_input(sample)) for sample in batch) <= budget
        assert len(batch) <= (most or len(samples))


@pytest.mark.parametrize("family", ["gpt2", "bloom", "mamba", "bamba"])
def test_plain_memory_estimate_covers_what_a_pass_keeps(policy_of, sample_of, family):
    policy, kept = policy_of(family), {}
    samples = [sample_of([3], [4 + row] * 41) for row in range(4)]
    weights = {weight.untyped_storage().data_ptr() for weight in policy.tensors()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        plain.score(policy, samples, 1.0)
    measured = sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
    tokens = 4 * plain_memory.row_tokens(policy.spec, 41)
    assert measured < plain_memory.training_bytes(policy.spec, tokens, 41, checkpointing=False) < 4 * measured


def test_plain_rwkv_keeps_its_weights_as_they_were_loaded(policy_of, generate):
    policy = policy_of("rwkv", rescale_every=1)
    before = {name: weight.clone() for name, weight in policy.weights()}
    generate(EmbeddedEngine(policy, EngineConfig()), requests_of([3], lambda _: 1))
    torch.testing.assert_close(dict(policy.weights()), before, atol=0, rtol=0)


def test_plain_path_refuses_a_model_that_sees_later_tokens(tmp_path):
    AutoConfig.for_model("xlnet").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match="not a causal language model"):
        inspect_model(ModelConfig(hf_checkpoint=str(tmp_path)))
