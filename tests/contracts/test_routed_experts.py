"""What an `Engine` that supports routing replay returns, against the experts that transformers chooses."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from contracts.test_engine import IMPLEMENTATIONS, LONG, PROMPT, ask, serve  # noqa: F401
from relax_core import InputError, Status
from routed_models import routed
from tiny_models import shared_reference

SUPPORTING = [each for each in IMPLEMENTATIONS if each.id not in ("embedded-plain", "sglang-split")]
pytestmark = pytest.mark.parametrize("serve", SUPPORTING, indirect=True)


def with_experts(request, start=0):
    return replace(request, return_routed_experts=True, routed_experts_start=start)


def experts_of(folder, tokens):
    return routed(shared_reference(folder), tokens)[1]


def test_engine_returns_the_experts_that_it_used(serve, tiny_model):  # noqa: F811
    folder = tiny_model("qwen3_moe")

    async def scenario(engine):
        # They share the prompt in the cache, and the first and the last sample the same tokens.
        requests = [with_experts(ask()), with_experts(ask("b", seed=1), start=3), with_experts(ask("c", new=1))]
        return await asyncio.gather(*map(engine.generate, [*requests, ask("d")]))

    *replies, unasked = serve(scenario, folder)
    assert unasked.routed_experts is None
    for reply, start in zip(replies, (0, 3, 0), strict=True):
        assert reply.routed_experts.dtype == np.int8
        np.testing.assert_array_equal(reply.routed_experts[:-1], experts_of(folder, PROMPT + reply.tokens)[start:-1])
        assert (reply.routed_experts[-1] == -1).all()


def test_engine_keeps_each_tokens_first_experts_across_an_update_and_an_abort(serve, tiny_model):  # noqa: F811
    old, new = tiny_model("qwen3_moe"), tiny_model("qwen3_moe", seed=1)

    async def scenario(engine):
        requests = [with_experts(ask(seed, new=LONG, seed=seed, top_k=2)) for seed in range(6)]
        tasks = [asyncio.create_task(engine.generate(request)) for request in requests]
        await asyncio.sleep(0)
        await engine.generate(ask("before", new=6, temperature=0))
        await engine.update_weights(1, shared_reference(new).named_parameters())
        await engine.generate(ask("after", new=6, temperature=0))
        await asyncio.gather(*(engine.abort(request.id) for request in requests))
        return await asyncio.gather(*tasks)

    replies = [reply for reply in serve(scenario, old) if reply.tokens]
    assert any(reply.status is Status.ABORTED and set(reply.versions) == {0, 1} for reply in replies)
    for reply in replies:
        tokens = PROMPT + reply.tokens
        change = len(PROMPT) + reply.versions.count(0) - 1 if 0 in reply.versions else 0
        expected = np.concatenate([experts_of(old, tokens)[:change], experts_of(new, tokens)[change:-1]])
        np.testing.assert_array_equal(reply.routed_experts[:-1], expected)


def test_engine_of_a_dense_model_refuses_to_return_experts(serve):  # noqa: F811
    with pytest.raises(InputError, match=r"asks for routed experts, .* it has no experts"):
        serve(lambda engine: engine.generate(with_experts(ask())))
