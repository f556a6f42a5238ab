"""Routing replay in the torch trainer and from the embedded engine, against transformers."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from relax_backends import EmbeddedEngine, EngineConfig, LoraConfig, Policy, TorchTrainer, TrainerConfig
from relax_backends.hardware import GIB
from relax_backends.layers.routers import Router
from relax_backends.model.prefix_tree import shared_length
from relax_backends.trainer.critic import TorchCritic
from relax_backends.trainer.forward import TorchForward
from relax_backends.trainer.routing_replay import RoutingReplay
from relax_core import InputError, Media, Prompt, Request, Sample, SamplingParams
from routed_models import (
    SPARSE,
    TEMPERATURE,
    assert_records_its_experts,
    replayed,
    routed,
    samples_with_experts,
    trained,
)
from tiny_models import load_reference, reference_log_probs, shared_reference
from trainer_ranks import Likelihood, RankedTrainer, gradient

WITH_EXPERTS = [
    *("qwen3_moe", "qwen3_5_moe_text", "qwen3_next", "mixtral", "gpt_oss"),
    *("gemma4_text", "glm4_moe", "deepseek_v3", "lfm2_moe"),
]
PROMPT = list(range(5, 45))


def sampled(generate, engine, prompts, new=10):
    requests = [
        Request(
            id=str(i), tokens=prompt, seed=i, sampling=SamplingParams(max_new_tokens=new), return_routed_experts=True
        )
        for i, prompt in enumerate(prompts)
    ]
    samples = [Sample.from_prompt(Prompt(tokens=prompt)) for prompt in prompts]
    for sample, reply in zip(samples, generate(engine, requests), strict=True):
        sample.append_sampled(reply.tokens, reply.log_probs, reply.versions, reply.routed_experts)
    return samples


def freed(samples):
    return [replace(sample, routed_experts=None) for sample in samples]


def assert_same(found, expected):
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= 1e-3 * tensor.norm(), name


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("budget", [512, 16])
def test_replay_gives_each_sample_its_own_experts_with_live_scores(spec_of, tiny_model, device, budget, checkpointing):
    """With the small budget, the shared prefixes get passes of their own."""
    folder, config = (
        tiny_model("qwen3_moe", **SPARSE),
        TrainerConfig(max_tokens_per_gpu=budget, gradient_checkpointing=checkpointing),
    )
    trainer = TorchTrainer(Policy(spec_of("qwen3_moe", device=device, **SPARSE), trainable=True), config)
    log_probs, expected, mismatch = replayed(folder, samples := samples_with_experts(folder))
    np.testing.assert_allclose(trained(trainer.log_probs(samples, TEMPERATURE), samples), log_probs, atol=1e-4)
    found, totals = gradient(trainer, samples, Likelihood())
    assert_same(found, expected)
    assert 0 < mismatch < 1
    assert totals["routing_mismatch"] == pytest.approx(mismatch)
    assert "routing_mismatch" not in gradient(trainer, freed(samples), Likelihood())[1]
    assert_records_its_experts(trainer, folder, samples)


@pytest.mark.parametrize("count", [6, 1])
def test_replay_on_two_ranks_even_if_one_has_no_sample(spec_of, tiny_model, count):
    folder, config = (
        tiny_model("qwen3_moe", **SPARSE),
        TrainerConfig(max_tokens_per_gpu=48, gradient_checkpointing=True),
    )
    trainer, samples = RankedTrainer(spec_of("qwen3_moe", **SPARSE), config), samples_with_experts(folder)[:count]
    log_probs, expected, mismatch = replayed(folder, samples)
    np.testing.assert_allclose(trained(trainer.log_probs(samples, TEMPERATURE), samples), log_probs, atol=1e-4)
    shards, totals = zip(*trainer.each(lambda rank: gradient(rank, samples, Likelihood())), strict=True)
    assert_same({name: torch.cat([shard[name] for shard in shards]) for name in expected}, expected)
    assert [own["routing_mismatch"] for own in totals] == pytest.approx([mismatch] * 2)
    assert_records_its_experts(trainer, folder, samples)


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_replay_keeps_the_engines_experts_when_the_router_is_disturbed(spec_of, tiny_model, device, generate, family):
    policy = Policy(spec_of(family, device=device), trainable=True)
    engine = EmbeddedEngine(policy, EngineConfig(kv_cache_gib=0.01, max_running_requests=8, max_prefill_tokens=16))
    samples = sampled(generate, engine, [PROMPT, PROMPT, PROMPT[:35], [9]])
    trainer = TorchTrainer(policy, TrainerConfig(gradient_checkpointing=True))

    # Before any change, replay gives transformers' own log-probs and gradient.
    reference = load_reference(tiny_model(family))
    scores = [reference_log_probs(reference, s.tokens, TEMPERATURE)[0][s.loss_mask[1:]] for s in samples]
    torch.cat(scores).sum().neg().backward()
    found, totals = gradient(trainer, samples, Likelihood())
    assert totals["routing_mismatch"] == 0
    assert totals["loss"] == pytest.approx(-torch.cat(scores).sum().item(), abs=1e-3)
    routers = tuple(f"{name}." for name, module in policy.module.named_modules() if isinstance(module, Router))
    of_routers = {name: weight for name, weight in reference.named_parameters() if name.startswith(routers)}
    assert_same(found, {name: weight.grad for name, weight in of_routers.items()})

    matrices = [name for name, weight in of_routers.items() if weight.ndim == 2]
    policy.load_weights([(name, of_routers[name].detach().flip(0)) for name in matrices])
    used = []
    for module in policy.module.modules():
        if hasattr(module, "shape") and hasattr(module.shape, "top_k"):
            module.register_forward_pre_hook(lambda _, inputs: used.append(inputs[1].cpu().numpy()))
    found, totals = gradient(trainer, samples[:1], Likelihood())
    expected = samples[0].routed_experts[:-1]
    layers = range(expected.shape[1])
    # The backward pass recomputes the layers in reverse.
    for experts, layer in zip(used, [*layers, *reversed(layers)], strict=True):
        np.testing.assert_array_equal(experts[: len(expected)], expected[:, layer])
    assert totals["routing_mismatch"] > 0.5
    assert all(found[name].norm() > 0 for name in matrices)


def test_replay_leaves_other_models_to_route_freely(spec_of, tiny_model):
    spec, config = spec_of("qwen3_moe", **SPARSE), TrainerConfig()
    samples, critic = samples_with_experts(tiny_model("qwen3_moe", **SPARSE)), TorchCritic(spec, config)
    critic._value_head.weight.data.fill_(1)
    adapted = TorchTrainer(Policy(replace(spec, lora=LoraConfig(lora_rank=2)), trainable=True), config)
    models = {TorchForward(Policy(spec), config): True, critic: True, adapted.base(): True, adapted: False}
    for model, is_free in models.items():
        named, free = (trained(model.log_probs(own, 1.0), own) for own in (samples, freed(samples)))
        assert np.allclose(named, free, atol=1e-4) == is_free


def test_replay_still_shares_a_prefix_whose_experts_agree(spec_of, generate, watch_tokens):
    policy = Policy(spec_of("qwen3_moe"), trainable=True)
    samples = sampled(generate, EmbeddedEngine(policy, EngineConfig(kv_cache_gib=0.01)), [PROMPT] * 4)
    trainer, passes = TorchTrainer(policy, TrainerConfig()), watch_tokens(policy)
    trainer.log_probs(samples, 1.0)
    trainer.log_probs(freed(samples), 1.0)
    assert passes[0] == passes[1] < 2 * len(PROMPT)


def test_replay_parts_samples_before_an_image_whose_tokens_see_each_other(spec_of, sample_of):
    routing = spec_of("qwen3_moe").routing
    samples = [sample_of(PROMPT[:9], [3, 4]) for _ in range(2)]
    for expert, sample in enumerate(samples):
        sample.media = (Media(kind="image", digest="cat", positions=np.arange(2, 7), inputs={}, file=b""),)
        sample.routed_experts = routing.unknown(11)
        sample.routed_experts[5, 1] = expert, 3
    for both_ways, shared in ((False, 5), (True, 2)):
        spec = SimpleNamespace(routing=routing, has_bidirectional_media=both_ways)
        assert shared_length(*map(RoutingReplay(spec, samples, None, records=False).keys, samples)) == shared


@pytest.mark.parametrize(
    ("family", "experts", "cause"),
    [
        ("qwen3_moe", np.zeros((3, 2, 2), np.int8), r"has shape \[3, 2, 2\], not \[4, 2, 2\]"),
        ("qwen3_moe", np.full((4, 2, 2), 4), "names an expert outside the model's 4"),
        ("llama", np.zeros((4, 2, 2), np.int8), "cannot replay routing, as it has no experts"),
    ],
)
def test_replay_refuses_experts_that_do_not_fit_the_model(spec_of, sample_of, family, experts, cause):
    sample = replace(sample_of([5, 6], [7, 8]), routed_experts=experts)
    with pytest.raises(InputError, match=cause):
        TorchTrainer(Policy(spec_of(family), trainable=True), TrainerConfig()).log_probs([sample], 1.0)


def test_engine_experts_survive_preemption_and_need_16_bits_past_128(spec_of, tiny_model, generate):
    many = {"num_experts": 200, "moe_intermediate_size": 8}
    spec = replace(spec_of("qwen3_moe", **many), stop_token_ids=frozenset())
    engine = EmbeddedEngine(Policy(spec), EngineConfig(kv_cache_gib=80 * spec.cache_bytes_per_token / GIB))
    samples = sampled(generate, engine, [PROMPT[:8]] * 4, new=40)
    assert max(sample.routed_experts.max() for sample in samples) > 127
    for sample in samples:
        expected = routed(shared_reference(tiny_model("qwen3_moe", **many)), sample.tokens)[1]
        np.testing.assert_array_equal(sample.routed_experts[:-1], expected[:-1])


def test_engine_has_the_experts_of_a_prefix_that_was_cached_before_any_were_asked_for(spec_of, tiny_model):
    spec = replace(spec_of("qwen3_moe"), stop_token_ids=frozenset())
    engine = EmbeddedEngine(Policy(spec), EngineConfig(kv_cache_gib=0.01))

    def ask(name, new, **fields):
        return engine.generate(Request(id=name, tokens=PROMPT, sampling=SamplingParams(max_new_tokens=new), **fields))

    async def main():
        running = asyncio.create_task(ask("long", 20))
        await ask("pace", 3)
        return await ask("asks", 5, return_routed_experts=True), await running

    reply, long = asyncio.run(main())
    assert long.tokens[:5] == reply.tokens
    expected = routed(shared_reference(tiny_model("qwen3_moe")), PROMPT + reply.tokens)[1]
    np.testing.assert_array_equal(reply.routed_experts[:-1], expected[:-1])
