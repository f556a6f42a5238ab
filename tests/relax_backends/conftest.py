import asyncio
from functools import cache

import numpy as np
import pytest

from relax_backends import ModelConfig, inspect_model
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
def watch_tokens():
    """`watch_tokens(policy)` is a list that gains the number of tokens in each forward pass."""

    def watch(policy):
        passes = []
        embedding = policy.module.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))
        return passes

    return watch
