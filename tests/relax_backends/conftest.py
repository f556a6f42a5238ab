import asyncio
from functools import cache

import numpy as np
import pytest

from relax_backends import ModelConfig, inspect_model
from relax_backends.engine.decoder import Decoder
from relax_backends.engine.plain_probe import PlainProbe
from relax_backends.kernels.tables import KvCache, StateCache
from relax_core import Prompt, Sample


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def spec_of(tiny_model):
    @cache
    def spec(family="llama", *, device="cpu", dtype="float32", **overrides):
        folder = tiny_model(family, **overrides)
        return inspect_model(ModelConfig(hf_checkpoint=str(folder), device=device, dtype=dtype))

    return spec


@pytest.fixture
def poisoned_caches(monkeypatch):
    """What is read before it is written gives NaN, whatever the allocator left there."""

    def poison(kind, tensors):
        allocate = kind.allocate

        def poisoned(cache, size):
            allocate(cache, size)
            for tensor in tensors(cache):
                tensor.fill_(np.nan)

        monkeypatch.setattr(kind, "allocate", poisoned)

    poison(KvCache, lambda cache: [states for layer in cache.layers for states in layer])
    poison(StateCache, lambda cache: [cache.rows])


@pytest.fixture
def sample_of():
    def sample(prompt, response, *, holes=(), **fields):
        made = Sample.from_prompt(Prompt(tokens=prompt), **fields)
        made.append_sampled(response, np.zeros(len(response)), np.zeros(len(response)))
        made.loss_mask[list(holes)] = False
        return made

    return sample


@pytest.fixture
def generate():
    def run(engine, requests):
        async def main():
            return await asyncio.wait_for(asyncio.gather(*map(engine.generate, requests)), 120)

        return asyncio.run(main())

    return run


@pytest.fixture
def before_each_pass(monkeypatch):
    """`before_each_pass(policy, action)` calls `action` with the number of tokens in each forward pass.

    The passes with which the plain path probes a model are left out.
    """
    probing, fault = [], PlainProbe._fault

    def probe(*arguments):
        probing.append(True)
        try:
            return fault(*arguments)
        finally:
            probing.pop()

    monkeypatch.setattr(PlainProbe, "_fault", probe)

    def install(policy, action):
        if not policy.is_fast:
            embeddings = policy.module.get_input_embeddings()
            embeddings.register_forward_pre_hook(lambda _, given: None if probing else action(given[0].numel()))
            return
        # A replayed decode step runs no hook of the model's.
        step, hidden_states = Decoder.step, policy.backbone.hidden_states

        def decode(decoder, jobs):
            if decoder._policy is policy:
                action(len({job.slots[-1] for job in jobs}))  # Jobs with the same tokens share a row.
            return step(decoder, jobs)

        def other(keys, *rest):
            action(len(keys))
            return hidden_states(keys, *rest)

        monkeypatch.setattr(Decoder, "step", decode)
        monkeypatch.setattr(policy.backbone, "hidden_states", other)

    return install


@pytest.fixture
def watch_tokens(before_each_pass):
    """`watch_tokens(policy)` is a list that gains the number of tokens in each forward pass."""

    def watch(policy):
        before_each_pass(policy, (passes := []).append)
        return passes

    return watch
