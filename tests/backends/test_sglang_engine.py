"""What the contract leaves out, on shared servers: weights, the probe, and interruptions under load."""

import asyncio

import psutil
import pytest
import torch
import torch.distributed as dist

from listeners import beyond_loopback
from relax_backends import Policy, TorchTrainer, TrainerConfig
from relax_backends.probe import with_probe
from relax_backends.sglang import messages, weight_update
from relax_backends.sglang.api import call_blocking
from relax_backends.sglang.engine import SglangEngine
from relax_core import Request, RunError, SamplingParams, Status
from sglang_servers import SPLIT, TIMEOUT, shared_deployment, shared_engine, shared_url, spec_of
from tiny_models import CONTEXT, reference_log_probs, shared_reference

pytestmark = pytest.mark.backends

PROMPT = [5, 17, 40, 8, 61, 33, 12]


def serve(folder, scenario, kinds=("regular",)):
    async def main():
        engine = await shared_engine(folder, kinds)
        try:
            return await asyncio.wait_for(scenario(engine), 120)
        finally:
            await engine.close()

    return asyncio.run(main())


def ask(name="a", tokens=PROMPT, new=8, seed=0, **sampling):
    return Request(id=str(name), tokens=tokens, seed=seed, sampling=SamplingParams(max_new_tokens=new, **sampling))


@torch.no_grad()
def expected(folder, tokens):
    return reference_log_probs(shared_reference(folder), tokens)[0].tolist()


async def prompt_log_probs(engine):
    """The servers' log-probs of PROMPT, once the engine serves requests."""
    await engine.generate(ask("wait", new=1))
    servers = engine._servers
    return messages.scores(await servers._ask(*servers._pairs()[0], messages.scoring(PROMPT)))


def weights_of(folder):
    return list(shared_reference(folder).named_parameters())


async def publish(engine, folder, version=1, lost=None):
    """Send the folder's weights and a probe, but leave out the tensors whose names hold `lost`."""
    trainer = TorchTrainer(Policy(spec_of(folder), trainable=True), TrainerConfig())
    kept = [(name, tensor) for name, tensor in trainer.weights() if not (lost and lost in name)]
    await engine.update_weights(version, with_probe(kept, trainer, spec_of(folder)))


@pytest.mark.parametrize(
    ("family", "kinds"),
    [("llama", ("regular",)), ("qwen3", ("regular",)), ("qwen3_moe", ("regular",)), ("llama", SPLIT)],
)
def test_sglang_probe_passes_after_a_sync_and_fails_without_some_tensors(tiny_model, monkeypatch, family, kinds):
    monkeypatch.setattr(weight_update, "BUCKET_BYTES", 20_000)
    old, new = tiny_model(family), tiny_model(family, seed=1)

    async def scenario(engine):
        with pytest.raises(RunError, match=r"Weight version 1: .* gap between their log-probs of 47 tokens is \d"):
            await publish(engine, new, lost="layers.1.mlp")
        with pytest.raises(RunError, match="gap"):
            await engine.generate(ask())
        await publish(engine, new, 2)
        return await prompt_log_probs(engine), await engine.generate(ask())

    scores, result = serve(old, scenario, kinds)
    assert scores == pytest.approx(expected(new, PROMPT), abs=1e-4)
    assert result.log_probs == pytest.approx(expected(new, PROMPT + result.tokens)[len(PROMPT) - 1 :], abs=1e-4)
    assert set(result.versions) == {2}


def test_sglang_probe_finds_a_decode_server_with_other_weights(tiny_model):
    decode = shared_deployment(tiny_model(), SPLIT).servers[1]

    async def scenario(engine):
        await engine.sleep()
        await publish(engine, tiny_model(seed=1))
        call_blocking(decode.url, "/update_weights_from_disk", {"model_path": str(tiny_model())}, timeout=TIMEOUT)
        with pytest.raises(RunError, match=f"{decode.url} does not compute"):
            await engine.wake()

    serve(tiny_model(), scenario, SPLIT)


def test_sglang_probe_of_a_sleeping_engine_comes_before_any_request(tiny_model):
    async def scenario(engine):
        await engine.sleep()
        waiting = asyncio.create_task(engine.generate(ask()))
        await publish(engine, tiny_model(seed=1), lost="norm")
        for outcome in await asyncio.gather(engine.wake(), waiting, return_exceptions=True):
            assert isinstance(outcome, RunError)
            assert "gap" in str(outcome)

    serve(tiny_model(), scenario)


def test_sglang_refuses_unknown_tensors_and_serves_no_half_of_a_stream(tiny_model, monkeypatch):
    monkeypatch.setattr(weight_update, "BUCKET_BYTES", 1)
    new = tiny_model(seed=1)

    async def scenario(engine):
        for name, size in (("model.nrom.weight", 32), ("model.norm.weight", 31)):
            with pytest.raises(ValueError, match=f"no parameter {name}"):
                await engine.update_weights(1, [(name, torch.ones(size))])
        assert set((await engine.generate(ask())).versions) == {0}
        with pytest.raises(ValueError, match="no parameter"):
            await engine.update_weights(1, [*weights_of(new)[:3], ("misspelt", torch.ones(1))])
        waiting = asyncio.create_task(prompt_log_probs(engine))
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
        await engine.update_weights(1, weights_of(new))
        return await waiting

    assert serve(tiny_model(), scenario) == pytest.approx(expected(new, PROMPT), abs=1e-4)


def test_sglang_weights_arrive_beside_a_default_process_group(tiny_model):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        scores = serve(tiny_model(seed=1), prompt_log_probs)
    finally:
        dist.destroy_process_group()
    assert scores == pytest.approx(expected(tiny_model(seed=1), PROMPT), abs=1e-4)


@pytest.mark.parametrize("kinds", [("regular",), SPLIT])
def test_sglang_every_token_keeps_its_version_through_sleeps_updates_and_aborts(tiny_model, kinds):
    """There are more requests than a server runs at once, so some are interrupted while they wait there."""
    folders = [tiny_model(), tiny_model(seed=1)]

    async def scenario(engine):
        tasks = [asyncio.create_task(engine.generate(ask(seed, new=40, seed=seed))) for seed in range(80)]
        for version, delay in enumerate([0.01, 0.3, 0.1, 0.5, 0.03, 0.2], start=1):
            await asyncio.sleep(delay)
            await engine.abort(str(version))
            await engine.abort(str(80 - version))
            if version % 2:
                await engine.sleep()
            await engine.update_weights(version, weights_of(folders[version % 2]))
            await engine.wake()
        return await asyncio.gather(*tasks)

    results = serve(folders[0], scenario, kinds)
    assert any(len(set(result.versions)) > 1 for result in results)
    assert Status.ABORTED not in {result.status for result in results[7:74]}
    for result in results:
        scores = [expected(folder, PROMPT + result.tokens)[len(PROMPT) - 1 :] for folder in folders]
        assert result.versions == sorted(result.versions)
        own = [scores[version % 2][index] for index, version in enumerate(result.versions)]
        assert result.log_probs == pytest.approx(own, abs=1e-4)


def test_sglang_reaches_the_last_token_of_the_models_context(tiny_model):
    prompt = (PROMPT * CONTEXT)[: CONTEXT - 1]
    result = serve(tiny_model(), lambda engine: engine.generate(ask(tokens=prompt)))
    assert result.log_probs == pytest.approx(expected(tiny_model(), prompt + result.tokens)[-1:], abs=1e-4)


def test_sglang_attached_server_is_left_usable(tiny_model):
    url = shared_url(tiny_model())
    serve(tiny_model(), lambda engine: engine.sleep())
    reply = call_blocking(
        url, "/generate", {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1}}, timeout=20
    )
    assert len(reply["output_ids"]) == 1


def test_sglang_attach_takes_over_from_an_engine_that_died_during_an_update(tiny_model):
    url = shared_url(tiny_model())
    call_blocking(url, "/pause_generation", {"mode": "abort"}, timeout=20)
    call_blocking(url, "/begin_weight_update", {}, timeout=20)
    assert serve(tiny_model(), lambda engine: engine.generate(ask())).tokens


@pytest.mark.parametrize(("kinds", "mooncake_ports"), [(("regular",), 0), (SPLIT, 4)])
def test_sglang_listens_on_loopback_but_for_mooncake(tiny_model, kinds, mooncake_ports):
    serve(tiny_model(), lambda engine: engine.generate(ask()), kinds)
    leaders = [psutil.Process(process.pid) for process in shared_deployment(tiny_model(), kinds).processes]
    opened = beyond_loopback([psutil.Process(), *(p for top in leaders for p in (top, *top.children(recursive=True)))])
    assert [name[:13] for name, _, _ in opened] == ["sglang::sched"] * mooncake_ports


def test_sglang_attach_refuses_a_router_and_half_of_a_split(tiny_model):
    split = shared_deployment(tiny_model(), SPLIT)
    for url, cause in ((split.url, "sglang_urls"), (split.servers[0].url, "without --disaggregation-mode")):
        with pytest.raises(ValueError, match=cause):
            SglangEngine.attach(spec_of(tiny_model()), url, timeout=20)
