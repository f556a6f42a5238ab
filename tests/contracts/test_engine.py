"""What every `Engine` must do. An implementation joins by an entry in `IMPLEMENTATIONS`."""

import asyncio
import inspect
from collections import Counter
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig, TopKLogitsWarper, TopPLogitsWarper

from relax_backends import EmbeddedEngine, EngineConfig, ModelConfig, Policy, inspect_model
from relax_backends.model import spec as model_spec
from relax_core import InputError, Request, RunError, SamplingParams, Status
from relax_rollout.engines.router import Membership, Router
from relax_rollout.engines.served import ServedEngine
from sglang_servers import SPLIT, shared_engine
from tiny_models import EOS_ID, FAMILIES, VOCAB_SIZE, reference_log_probs, save_tiny_model, shared_reference

PROMPT = [5, 17, 40, 8, 61, 33, 12]
LONG = 900
MEDIUM = 200
"""Enough tokens for a request to be interrupted, though a server generates on while the test does its part."""
SHARED_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")


@cache
def _spec(folder, device):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device=device, dtype="float32"))


def embedded(folder, max_running, device="cpu"):
    return EmbeddedEngine(
        Policy(_spec(folder, device)), EngineConfig(max_running_requests=max_running, kv_cache_gib=0.01)
    )


def embedded_plain(folder, max_running):
    with patch.dict(model_spec.FAMILIES, clear=True):
        return embedded(folder, max_running)


async def routed(folder, max_running):
    engines = {name: ServedEngine(embedded(folder, max_running)) for name in ("engine-0", "engine-1")}
    router = Router(lambda name, method, *args: getattr(engines[name], method)(*args))
    await router.route(Membership(0, tuple(engines)))
    return router


def sglang(folder, _max_running):
    return shared_engine(folder)


def sglang_split(folder, _max_running):
    return shared_engine(folder, SPLIT)


ON_TRANSFORMERS = [
    pytest.param(embedded, id="embedded"),
    pytest.param(embedded_plain, id="embedded-plain"),
    pytest.param(routed, id="router"),
    pytest.param(lambda *args: embedded(*args, "cuda"), id="embedded-cuda", marks=pytest.mark.gpu),
]
SGLANG = pytest.param(sglang, id="sglang", marks=pytest.mark.backends)
IMPLEMENTATIONS = [*ON_TRANSFORMERS, SGLANG, pytest.param(sglang_split, id="sglang-split", marks=pytest.mark.backends)]


@pytest.fixture(params=IMPLEMENTATIONS)
def serve(request, tiny_model):
    """`serve(scenario)` awaits `scenario(engine)` on a new engine, and closes it."""

    def run(scenario, folder=None, max_running=64):
        async def main():
            engine = request.param(folder or tiny_model(), max_running)
            engine = await engine if inspect.isawaitable(engine) else engine
            try:
                return await asyncio.wait_for(scenario(engine), 120)
            finally:
                await engine.close()

        return asyncio.run(main())

    return run


def ask(name="a", tokens=PROMPT, new=12, seed=3, **sampling):
    return Request(id=str(name), tokens=tokens, seed=seed, sampling=SamplingParams(max_new_tokens=new, **sampling))


def endless(name="a"):
    """Top-k 2 at this seed meets no end token for far longer than any test lets it run."""
    return ask(name, new=LONG, seed=0, top_k=2)


def together(*requests):
    async def scenario(engine):
        return await asyncio.gather(*map(engine.generate, requests))

    return scenario


async def under_way(engine, request):
    """Start a request, and return its task once a later, short one has been served."""
    task = asyncio.create_task(engine.generate(request))
    await asyncio.sleep(0)
    await engine.generate(ask("pace", new=3, temperature=0))
    return task


@torch.no_grad()
def expected_log_probs(folder, prompt, tokens, temperature=1.0):
    log_probs, _ = reference_log_probs(shared_reference(folder), [*prompt, *tokens], temperature)
    return log_probs[len(prompt) - 1 :].tolist()


def assert_scored_by(folder, request, result):
    expected = expected_log_probs(folder, request.tokens, result.tokens, request.sampling.temperature or 1)
    assert result.log_probs == pytest.approx(expected, abs=1e-4)


def weights_of(folder):
    return [(name, tensor.detach()) for name, tensor in shared_reference(folder).named_parameters()]


def test_engine_greedy_output_equals_transformers(serve, tiny_model):
    assert_greedy_equals_transformers(serve, tiny_model())


@pytest.mark.parametrize("serve", [*ON_TRANSFORMERS, SGLANG], indirect=True)
@pytest.mark.parametrize("family", SHARED_FAMILIES[1:])
def test_engine_runs_the_main_families(serve, tiny_model, family):
    assert_greedy_equals_transformers(serve, tiny_model(family))


@pytest.mark.parametrize("serve", ON_TRANSFORMERS, indirect=True)
@pytest.mark.parametrize("family", [*(name for name in FAMILIES if name not in SHARED_FAMILIES), "gemma2", "mamba"])
def test_engine_on_transformers_runs_any_family(serve, tiny_model, family):
    """SGLang has no Mamba, fails on this Gemma 2 config, and ignores Mistral's sliding window."""
    assert_greedy_equals_transformers(serve, tiny_model(family))


def assert_greedy_equals_transformers(serve, folder):
    prompts = [PROMPT, PROMPT[:3], [*PROMPT[:4], EOS_ID, 9], [7]]
    requests = [ask(index, prompt, new=8, temperature=0) for index, prompt in enumerate(prompts)]
    for request, result in zip(requests, serve(together(*requests), folder), strict=True):
        ids = torch.tensor([request.tokens])
        expected = shared_reference(folder).generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=False
        )
        assert result.tokens == expected[0, ids.shape[1] :].tolist()
        assert_scored_by(folder, request, result)


def test_engine_log_probs_follow_temperature_and_precede_top_p_and_top_k(serve, tiny_model):
    settings = [{}, {"temperature": 0.6}, {"temperature": 0.6, "top_p": 0.8}, {"temperature": 1.7, "top_k": 3}]
    requests = [ask(index, seed=index, **sampling) for index, sampling in enumerate(settings)]
    for request, result in zip(requests, serve(together(*requests)), strict=True):
        assert_scored_by(tiny_model(), request, result)
        assert result.versions == [0] * len(result.tokens)


def test_engine_top_k_of_one_is_greedy_but_keeps_its_temperature(serve, tiny_model):
    request = ask(temperature=0.5, top_k=1)
    (result,), (greedy,) = serve(together(request)), serve(together(ask(temperature=0)))
    assert result.tokens == greedy.tokens
    assert_scored_by(tiny_model(), request, result)


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1.0), (3, 1.0), (-1, 0.6), (6, 0.7)])
def test_engine_samples_at_the_truncated_distributions_frequencies(serve, tiny_model, top_k, top_p):
    draws = 250
    requests = [ask(seed, [5], new=1, seed=seed, temperature=0.7, top_k=top_k, top_p=top_p) for seed in range(draws)]
    counts = Counter(result.tokens[0] for result in serve(together(*requests)))
    scores = reference_log_probs(shared_reference(tiny_model()), [5, 0], 0.7)[1].detach()
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k > 0 else scores
    probs = TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1)
    if top_k > 0 or top_p < 1:
        assert set(counts) == set(probs.nonzero()[:, 0].tolist())
    seen = torch.tensor([counts[token] for token in range(VOCAB_SIZE)])
    assert ((seen - draws * probs).abs() <= 4 * (draws * probs * (1 - probs)).sqrt() + 2).all()


@pytest.mark.backends
@pytest.mark.parametrize("serve", [sglang_split], indirect=True)
def test_engine_whose_router_drops_sampling_masks_says_so(serve):
    with pytest.raises(RunError, match="--no-keep-sampling-mask"):
        serve(together(replace(ask(top_k=3), return_sampling_mask=True)))


@pytest.mark.parametrize("serve", [*ON_TRANSFORMERS, SGLANG], indirect=True)
def test_engine_returns_the_sets_that_it_drew_from(serve, tiny_model):
    settings = [(3, 1.0), (20, 0.6), (512, 0.9), (512, 1.0)]
    plain = [ask(seed, seed=seed, temperature=0.7, top_k=k, top_p=p) for seed, (k, p) in enumerate(settings)]
    masked = [replace(each, id=f"masked {each.id}", return_sampling_mask=True) for each in plain]
    results = serve(together(*masked, *plain, ask("unbounded", top_p=0.9)))
    for (top_k, top_p), result, without in zip(settings, results, results[len(masked) :], strict=False):
        assert (result.tokens, without.sampling_mask) == (without.tokens, None)
        whole = reference_log_probs(shared_reference(tiny_model()), [*PROMPT, *result.tokens], 0.7)[1]
        whole, mask = whole[len(PROMPT) - 1 :].detach(), result.sampling_mask
        kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, whole))
        sets = [sorted(each.tolist()) for each in torch.tensor(mask.tokens).split(mask.sizes.tolist())]
        assert [each or list(range(VOCAB_SIZE)) for each in sets] == [
            row.isfinite().nonzero()[:, 0].tolist() for row in kept
        ]
        assert mask.log_mass.tolist() == pytest.approx(kept.logsumexp(1).tolist(), abs=1e-4)
    with pytest.raises(InputError, match="sampling mask, which needs"):
        serve(together(replace(ask(top_p=0.9), return_sampling_mask=True)))


@pytest.mark.parametrize("serve", [*ON_TRANSFORMERS, SGLANG], indirect=True)
def test_engine_sampling_masks_stay_aligned_across_an_update_and_an_abort(serve, tiny_model):
    async def scenario(engine):
        task = await under_way(engine, replace(endless(), return_sampling_mask=True))
        if not isinstance(engine, Router):
            await engine.update_weights(1, weights_of(tiny_model()))
        await engine.generate(ask("pace", new=3, temperature=0))
        await engine.abort("a")
        return await task

    result = serve(scenario)
    whole = reference_log_probs(shared_reference(tiny_model()), [*PROMPT, *result.tokens])[1][len(PROMPT) - 1 :]
    assert result.sampling_mask.tokens.reshape(-1, 2).tolist() == whole.topk(2).indices.tolist()


def test_engine_seed_gives_the_same_tokens_in_any_batch(serve):
    others = [ask(length, PROMPT[:length], seed=10 + length) for length in range(3, 8)]
    (alone,) = serve(together(ask()))
    *rest, in_company = serve(together(*others, ask("another id")))
    assert in_company.tokens == alone.tokens
    assert rest[-1].tokens != alone.tokens


def test_engine_stops_at_a_string_across_tokens_and_at_an_id(serve, tiny_model):
    (free,) = serve(together(ask()))
    assert (free.status, len(free.tokens)) == (Status.TRUNCATED, 12)
    decode = AutoTokenizer.from_pretrained(tiny_model()).decode
    in_prompt = decode([PROMPT[-1], free.tokens[0]])
    by_string, by_id, at_limit, unstopped = serve(
        together(
            ask(0, stop=("never said", decode(free.tokens[3:6]))),
            ask(1, stop_token_ids=(free.tokens[4],)),
            ask(2, new=6, stop=(decode(free.tokens[3:6]),)),
            ask(3, stop=(in_prompt,)),
        )
    )
    assert by_string.tokens == at_limit.tokens == free.tokens[:6]
    assert by_string.text == decode(free.tokens[:6], skip_special_tokens=True)
    assert by_id.tokens == free.tokens[: free.tokens.index(free.tokens[4]) + 1]
    assert by_string.status == by_id.status == at_limit.status == Status.COMPLETED
    assert unstopped.tokens == free.tokens


def test_engine_several_eos_ids_each_complete(serve, tmp_path):
    (free,) = serve(together(ask()))
    folder = save_tiny_model(tmp_path)
    GenerationConfig(eos_token_id=[EOS_ID, free.tokens[3]]).save_pretrained(folder)
    (result,) = serve(together(ask()), folder)
    assert result.status == Status.COMPLETED
    assert result.tokens == free.tokens[: free.tokens.index(free.tokens[3]) + 1]


def test_engine_abort_returns_what_a_running_request_has(serve, tiny_model):
    async def scenario(engine):
        task = await under_way(engine, endless())
        await engine.abort("a")
        await engine.abort("a")
        await engine.abort("unknown")
        return await task, await engine.generate(ask())

    result, later = serve(scenario)
    assert result.status == Status.ABORTED
    assert 0 < len(result.tokens) == len(result.versions) < LONG
    assert_scored_by(tiny_model(), endless(), result)
    assert_scored_by(tiny_model(), ask(), later)


def test_engine_resumed_response_equals_an_unbroken_one(serve, tiny_model):
    request = ask(new=MEDIUM, seed=0, top_k=2)

    def resume(start, **changes):
        sampling = replace(request.sampling, max_new_tokens=MEDIUM - len(start), **changes)
        return replace(request, tokens=PROMPT + start, resumed=len(start), sampling=sampling)

    async def scenario(engine):
        task = await under_way(engine, request)
        await engine.abort("a")
        first = await task
        rest, unbroken = await engine.generate(resume(first.tokens)), await engine.generate(request)
        across = AutoTokenizer.from_pretrained(tiny_model()).decode(unbroken.tokens[2:6])
        return first, rest, unbroken, await engine.generate(resume(unbroken.tokens[:5], stop=(across,)))

    first, rest, unbroken, stopped = serve(scenario)
    assert first.status == Status.ABORTED
    assert 0 < len(rest.tokens) == len(rest.versions) < MEDIUM
    assert (first.tokens + rest.tokens, rest.text, rest.status) == (unbroken.tokens, unbroken.text, unbroken.status)
    assert first.log_probs + rest.log_probs == pytest.approx(unbroken.log_probs, abs=1e-4)
    assert (stopped.tokens, stopped.status) == (unbroken.tokens[5:6], Status.COMPLETED)


def test_engine_abort_returns_a_waiting_request_empty(serve):
    async def scenario(engine):
        tasks = [asyncio.create_task(engine.generate(endless(name))) for name in "ab"]
        await asyncio.sleep(0)
        await engine.abort("b")
        result = await tasks[1]
        assert not tasks[0].done()
        return result

    result = serve(scenario, max_running=1)
    assert (result.status, result.tokens, result.log_probs, result.text) == (Status.ABORTED, [], [], "")


def test_engine_cancellation_frees_the_requests_id(serve, tiny_model):
    async def scenario(engine):
        task = await under_way(engine, endless())
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await engine.generate(ask())

    assert_scored_by(tiny_model(), ask(), serve(scenario))


def test_engine_requests_wait_through_sleep_and_end_unchanged(serve):
    request = ask(new=MEDIUM, seed=0, top_k=2)

    async def scenario(engine):
        running = await under_way(engine, request)
        await engine.sleep()
        waiting = asyncio.create_task(engine.generate(ask("b", new=1)))
        done, _ = await asyncio.wait([running, waiting], timeout=0.1)
        assert not done
        await engine.wake()
        await waiting
        return await running, await engine.generate(request)

    interrupted, unbroken = serve(scenario)
    assert interrupted.tokens == unbroken.tokens


def test_engine_each_token_names_the_weights_that_sampled_it(serve, tiny_model):
    old, new = tiny_model(), tiny_model(seed=1)

    async def scenario(engine):
        task = await under_way(engine, ask(new=MEDIUM, seed=0, top_k=2))
        await engine.update_weights(7, weights_of(new))
        return await task

    result = serve(scenario)
    change = result.versions.index(7)
    assert change > 0
    assert result.versions == [0] * change + [7] * (len(result.tokens) - change)
    before, after = (expected_log_probs(folder, PROMPT, result.tokens) for folder in (old, new))
    assert result.log_probs == pytest.approx(before[:change] + after[change:], abs=1e-4)


def test_engine_stale_cache_is_not_used_after_new_weights(serve, tiny_model):
    async def scenario(engine):
        await engine.generate(ask())
        await under_way(engine, endless("holds the prompt in the cache"))
        await engine.update_weights(1, weights_of(tiny_model(seed=1)))
        return await engine.generate(ask())

    result, (fresh,) = serve(scenario), serve(together(ask()), tiny_model(seed=1))
    assert result.tokens == fresh.tokens
    assert result.log_probs == pytest.approx(fresh.log_probs, abs=1e-4)


def test_engine_update_during_sleep_leaves_it_asleep(serve, tiny_model):
    async def scenario(engine):
        await engine.sleep()
        waiting = asyncio.create_task(engine.generate(ask(new=2)))
        await engine.update_weights(1, weights_of(tiny_model(seed=1)))
        done, _ = await asyncio.wait([waiting], timeout=0.2)
        assert not done
        await engine.wake()
        return await waiting

    result = serve(scenario)
    assert result.versions == [1, 1]
    assert_scored_by(tiny_model(seed=1), ask(), result)


def test_engine_truncates_at_the_context_limit(serve, tiny_model):
    async def scenario(engine):
        with pytest.raises(InputError, match="context of 10"):
            await engine.generate(ask(tokens=[5] * 10))
        return await engine.generate(ask())

    result = serve(scenario, tiny_model(max_position_embeddings=10))
    assert (result.status, len(result.tokens)) == (Status.TRUNCATED, 10 - len(PROMPT))


def test_engine_refuses_a_bad_request_and_serves_the_others(serve, tiny_model):
    bad = [
        ask("good"),
        ask(0, tokens=[]),
        ask(1, new=0),
        ask(2, tokens=[5, VOCAB_SIZE]),
        ask(3, tokens=[-1]),
        ask(4, temperature=-1),
        ask(5, temperature=float("nan")),
        ask(6, top_p=0),
        ask(7, stop=("",)),
        replace(ask(8), resumed=len(PROMPT)),
        replace(ask(9), resumed=-1),
    ]

    async def scenario(engine):
        return await asyncio.gather(*map(engine.generate, [ask("good"), *bad]), return_exceptions=True)

    good, *errors = serve(scenario)
    assert_scored_by(tiny_model(), ask(), good)
    for request, error in zip(bad, errors, strict=True):
        assert isinstance(error, InputError)
        assert f"Request {request.id} " in str(error)


def test_engine_close_aborts_open_requests_and_refuses_new_ones(serve):
    async def scenario(engine):
        task = await under_way(engine, endless())
        await engine.close()
        with pytest.raises(RunError, match="closed"):
            await engine.generate(ask())
        return await task

    assert serve(scenario).status == Status.ABORTED
