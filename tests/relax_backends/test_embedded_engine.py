"""What the embedded engine promises beyond the `Engine` contract, and how it works with the trainer."""

import asyncio
import random
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from relax_backends import EmbeddedEngine, EngineConfig, Policy, TorchTrainer, TrainerConfig
from relax_backends.engine.requests import finish_status, new_job
from relax_backends.hardware import GIB
from relax_core import InputError, Request, RunError, SamplingParams, Status
from tiny_models import FAMILIES, VOCAB_SIZE, reference_log_probs, shared_reference

pytestmark = pytest.mark.usefixtures("poisoned_caches")

PROMPT = [5, 17, 40, 8, 61, 33, 12]


class Likelihood:
    temperature = 1.0

    def __call__(self, samples, log_probs, entropy):
        return -log_probs.sum(), {}


def ask(seed=0, tokens=PROMPT, new=12, **sampling):
    return Request(id=str(seed), tokens=tokens, seed=seed, sampling=SamplingParams(max_new_tokens=new, **sampling))


def engine_of(policy, cache_tokens=4096, **settings):
    budget = cache_tokens * policy.spec.cache_bytes_per_token / GIB
    return EmbeddedEngine(policy, EngineConfig(kv_cache_gib=budget, **settings))


def largest_gap(trainer, sample_of, requests, results):
    samples = [sample_of(request.tokens, result.tokens) for request, result in zip(requests, results, strict=True)]
    scored = trainer.log_probs(samples, requests[0].sampling.temperature)
    trained = np.concatenate([values[sample.loss_mask] for sample, values in zip(samples, scored, strict=True)])
    return np.abs(trained - np.concatenate([result.log_probs for result in results])).max()


@pytest.fixture
def during_pass(before_each_pass):
    def install(policy, number, action):
        """Await `action()` on the running loop while the model's forward pass of that number is held open."""
        loop, passes = asyncio.get_running_loop(), []

        def hook(tokens):
            passes.append(tokens)
            if len(passes) == number:
                asyncio.run_coroutine_threadsafe(action(), loop).result(60)

        before_each_pass(policy, hook)

    return install


@pytest.fixture
def spec_of(spec_of):
    """With no end token, so that every response runs to its limit."""
    return lambda *args, **settings: replace(spec_of(*args, **settings), stop_token_ids=frozenset())


@pytest.mark.parametrize("family", [*FAMILIES, "gemma2", "mamba"])
def test_engine_temperature_and_top_p_leave_the_importance_ratio_at_1(spec_of, device, generate, sample_of, family):
    policy = Policy(spec_of(family, device=device), trainable=True)
    requests = [ask(seed, PROMPT[: 4 + seed], temperature=0.6, top_p=[1, 0.8][seed % 2]) for seed in range(4)]
    results = generate(engine_of(policy), requests)
    assert largest_gap(TorchTrainer(policy, TrainerConfig()), sample_of, requests, results) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_engine_bfloat16_stays_near_the_trainer(spec_of, device, generate, sample_of, family):
    policy = Policy(spec_of(family, device=device, dtype="bfloat16"), trainable=True)
    requests = [ask(seed, new=6) for seed in range(3)]
    results = generate(engine_of(policy), requests)
    assert largest_gap(TorchTrainer(policy, TrainerConfig()), sample_of, requests, results) < 0.3


@pytest.mark.parametrize("tied", [True, False])
def test_engine_tied_embeddings_follow_the_trainer_after_a_sync(spec_of, generate, sample_of, tied):
    spec = spec_of(tie_word_embeddings=tied)
    trainer, engine = TorchTrainer(Policy(spec, trainable=True), TrainerConfig(lr=0.01)), engine_of(Policy(spec))
    trainer.step([sample_of(PROMPT, [3, 4, 5])], Likelihood())
    assert largest_gap(trainer, sample_of, [ask()], generate(engine, [ask()])) > 0.01
    asyncio.run(engine.update_weights(1, trainer.weights()))
    assert largest_gap(trainer, sample_of, [ask()], generate(engine, [ask()])) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_engine_offload_keeps_every_parameter_and_buffer(spec_of, device, sample_of, dtype):
    source, served = Policy(spec := spec_of(device=device, dtype=dtype), trainable=True), Policy(spec)
    trainer, engine = TorchTrainer(source, TrainerConfig(lr=0.01)), engine_of(served)

    def tensors(policy):
        return dict(policy.module.named_parameters()) | dict(policy.module.named_buffers())

    async def scenario():
        for version in (1, 2, 3):
            result = await engine.generate(ask(new=3))
            assert set(result.versions) == {version - 1}
            await engine.sleep()
            trainer.step([sample_of(PROMPT, result.tokens)], Likelihood())
            await engine.wake()
            await engine.update_weights(version, trainer.weights())
            torch.testing.assert_close(tensors(served), tensors(source), atol=0, rtol=0)

    asyncio.run(scenario())


@pytest.mark.parametrize("elements", [1, 1000])
def test_engine_reference_kernels_read_the_cache_in_chunks(
    spec_of, device, generate, sample_of, monkeypatch, elements
):
    monkeypatch.setattr("relax_backends.kernels.reference._GATHERED_ELEMENTS", elements)
    policy = Policy(replace(spec_of("qwen3", device=device), kernels="reference"), trainable=True)
    requests = [ask(seed, PROMPT[: 5 + seed % 2]) for seed in range(5)]
    results = generate(engine_of(policy), requests)
    assert largest_gap(TorchTrainer(policy, TrainerConfig()), sample_of, requests, results) < 1e-4


def test_engine_prefills_a_long_prompt_in_chunks_between_decode_steps(spec_of, device, generate, watch_tokens):
    policy, rng = Policy(spec := spec_of(device=device)), random.Random(0)
    passes, long = watch_tokens(policy), rng.choices(range(VOCAB_SIZE), k=50)
    requests = [ask(0, new=5), ask(1, long, new=2), ask(2, long, new=2)]
    for request, result in zip(requests, generate(engine_of(policy, max_prefill_tokens=20), requests), strict=True):
        expected, _ = reference_log_probs(shared_reference(Path(spec.name)), request.tokens + result.tokens)
        assert result.log_probs == pytest.approx(expected[len(request.tokens) - 1 :].tolist(), abs=1e-4)
    assert passes == [20, 1, 20, 1, 17, 3, 1]


def test_engine_sleep_frees_the_cache(spec_of, generate):
    engine = engine_of(Policy(spec_of()))
    generate(engine, [ask(new=2)])
    pool = weakref.ref(engine._runner._cache.layers[0][0])
    asyncio.run(engine.sleep())
    assert pool() is None


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_engine_partial_rollout_continues_to_the_unbroken_result(spec_of, family, during_pass):
    policy = Policy(spec_of(family))
    engine = engine_of(policy)

    async def scenario():
        during_pass(policy, 11, lambda: engine.abort("0"))
        first = await engine.generate(ask(new=16))
        rest = await engine.generate(ask(tokens=PROMPT + first.tokens, new=6))
        return first, rest, await engine.generate(ask(new=16))

    first, rest, unbroken = asyncio.run(scenario())
    assert (first.status, len(first.tokens), rest.status) == (Status.ABORTED, 10, Status.TRUNCATED)
    assert first.tokens + rest.tokens == unbroken.tokens
    assert first.log_probs + rest.log_probs == pytest.approx(unbroken.log_probs, abs=1e-4)


def test_engine_computes_each_prefix_once(spec_of, generate, watch_tokens):
    policy = Policy(spec_of())
    passes = watch_tokens(policy)
    requests = [ask(seed, [*PROMPT, 20 + seed % 2], new=3, temperature=0) for seed in range(8)]
    generate(engine_of(policy), requests)
    assert passes == [len(PROMPT) + 2, 2, 2]


@pytest.mark.parametrize("family", ["gpt2", "mistral", "mamba"])
def test_engine_plain_path_uses_the_models_cache(spec_of, generate, watch_tokens, family):
    policy = Policy(spec_of(family))
    passes = watch_tokens(policy)
    generate(engine_of(policy), [ask(new=3)])
    assert passes == [len(PROMPT), 1, 1]


def test_engine_stops_computing_for_a_cancelled_request(spec_of, watch_tokens, during_pass):
    policy = Policy(spec_of())
    engine, passes = engine_of(policy), watch_tokens(policy)

    async def scenario():
        async def cancel():
            doomed.cancel()

        during_pass(policy, 2, cancel)
        doomed = asyncio.create_task(engine.generate(ask(1, [9], new=50)))
        await engine.generate(ask(new=5))

    asyncio.run(scenario())
    assert passes == [len(PROMPT) + 1, 2, 1, 1, 1]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_engine_small_cache_preempts_and_gives_the_same_outputs(spec_of, device, generate, watch_tokens, family):
    policy = Policy(spec_of(family, device=device))
    passes = watch_tokens(policy)
    requests = [ask(seed, PROMPT[: 3 + seed], new=24) for seed in range(4)]
    roomy = generate(engine_of(policy), requests)
    passes.clear()
    tight = generate(engine_of(policy, cache_tokens=40), requests)
    # Only a pre-empted response makes more tokens pass than the requests hold.
    assert sum(passes) > sum(len(a.tokens) + len(b.tokens) for a, b in zip(requests, roomy, strict=True))
    for actual, expected in zip(tight, roomy, strict=True):
        assert actual.tokens == expected.tokens
        assert actual.log_probs == pytest.approx(expected.log_probs, abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_engine_requests_join_mid_decode(spec_of, device, generate, seed, during_pass):
    """Prompts are cut from a running request's own sequence, so they meet its slots behind, at and ahead of it."""
    spec, rng = spec_of(device=device), random.Random(seed)
    policy, prompt = Policy(spec), rng.choices(range(2, VOCAB_SIZE), k=150 if seed == 0 else 6)
    engine = engine_of(policy, max_running_requests=6, max_prefill_tokens=16)
    sequence = prompt + generate(engine, [ask(0, prompt, temperature=0)])[0].tokens
    requests = [ask(0, prompt, temperature=0)]
    for index in range(1, 12):
        tokens = sequence[: len(prompt) + rng.randint(-4, 8)] + [3] * rng.choice([0, 0, 2])
        requests.append(ask(index, tokens, new=rng.randint(1, 8), temperature=rng.choice([0, 1])))

    async def scenario():
        async def join(request, arrival):
            await arrival.wait()
            return await engine.generate(request)

        async def arrive(arrival):
            arrival.set()

        arrivals = [asyncio.Event() for _ in requests[1:]]
        for arrival in arrivals:
            during_pass(policy, rng.randint(1, len(sequence) - len(prompt)), partial(arrive, arrival))
        return await asyncio.gather(engine.generate(requests[0]), *map(join, requests[1:], arrivals))

    for request, result in zip(requests, asyncio.run(scenario()), strict=True):
        expected, _ = reference_log_probs(shared_reference(Path(spec.name)), request.tokens + result.tokens)
        assert result.log_probs == pytest.approx(expected[len(request.tokens) - 1 :].tolist(), abs=1e-4)


def test_engine_refuses_a_request_larger_than_the_cache(spec_of, generate):
    engine = engine_of(Policy(spec_of()), cache_tokens=len(PROMPT) + 12)
    assert len(generate(engine, [ask(new=12)])[0].tokens) == 12
    with pytest.raises(InputError, match="--kv-cache-gib"):
        generate(engine, [ask(new=13)])


def test_engine_reports_non_finite_logits_and_recovers(spec_of, generate):
    policy = Policy(spec_of())
    engine, norm = engine_of(policy), policy.parameters["model.norm.weight"].clone()
    (expected,) = generate(engine, [ask()])
    asyncio.run(engine.update_weights(1, [("model.norm.weight", norm * torch.nan)]))
    with pytest.raises(RunError, match="not finite"):
        generate(engine, [ask()])
    asyncio.run(engine.update_weights(2, [("model.norm.weight", norm)]))
    assert generate(engine, [ask()])[0].tokens == expected.tokens


@pytest.mark.parametrize("name", ["model.norm.weight", "model.nothing"])
def test_engine_refuses_weights_of_another_model(spec_of, name):
    with pytest.raises(ValueError, match=name):
        asyncio.run(engine_of(Policy(spec_of())).update_weights(1, [(name, torch.ones(1))]))


def test_engine_serves_nothing_between_a_broken_stream_and_a_whole_one(spec_of, generate, watch_tokens):
    policy, newer = Policy(spec_of()), Policy(spec_of(seed=1))
    engine, passes = engine_of(policy), watch_tokens(policy)

    def broken():
        yield from list(newer.weights())[:3]
        raise ConnectionError

    async def scenario():
        with pytest.raises(ConnectionError):
            await engine.update_weights(1, broken())
        task = asyncio.create_task(engine.generate(ask()))
        await asyncio.wait([task], timeout=0.05)
        assert not passes
        await engine.update_weights(2, newer.weights())
        return await asyncio.wait_for(task, 60)

    result = asyncio.run(scenario())
    assert (result.tokens, set(result.versions)) == (generate(engine_of(newer), [ask()])[0].tokens, {2})


def test_engine_cancelled_update_still_labels_tokens_with_its_version(spec_of):
    policy = Policy(spec_of())
    engine = engine_of(policy)

    async def scenario():
        def stream():
            loop.call_soon_threadsafe(update.cancel)
            yield from policy.weights()

        loop = asyncio.get_running_loop()
        update = asyncio.create_task(engine.update_weights(1, stream()))
        await asyncio.wait([update])
        return await engine.generate(ask(new=2))

    assert asyncio.run(scenario()).versions == [1, 1]


def test_requests_stop_string_is_found_after_a_character_of_several_bytes(spec_of):
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    spec = replace(spec_of(), tokenizer=tokenizer)
    job = new_job(ask(stop=("\n",)), spec, cache_tokens=100, root=-1)
    job.tokens += "\N{GRINNING FACE}".encode()
    assert finish_status(job, spec) is None
    job.tokens += b"\n"
    assert finish_status(job, spec) == Status.COMPLETED


@pytest.mark.parametrize("questions", [(3, 9, 1), (0, 4)])
def test_engine_prompts_with_a_long_shared_prefix(spec_of, device, generate, questions):
    spec, rng = spec_of(device=device), random.Random(0)
    prefix = rng.choices(range(VOCAB_SIZE), k=80)
    prompts = [prefix + rng.choices(range(VOCAB_SIZE), k=size) for size in questions]
    requests = [ask(seed, prompts[seed % len(prompts)], new=4 + seed) for seed in range(7)]
    for request, result in zip(requests, generate(engine_of(Policy(spec)), requests), strict=True):
        expected, _ = reference_log_probs(shared_reference(Path(spec.name)), request.tokens + result.tokens)
        assert result.log_probs == pytest.approx(expected[len(request.tokens) - 1 :].tolist(), abs=1e-4)
