"""The GPU path's values. Without a GPU, Triton's interpreter runs the kernels and a tape stands in for CUDA graphs."""

import asyncio
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from gradients import Weighted, assert_same_gradient, packed_gradient, reference_gradient
from layer_shapes import KERNEL_COUNT, small_shapes
from relax_backends import EmbeddedEngine, EngineConfig, Policy
from relax_backends.hardware import GIB
from relax_backends.kernels import loading
from relax_backends.kernels.check import kernel_errors
from relax_backends.kernels.graphs import Graphs
from relax_core import Request, SamplingParams
from routed_models import routed
from tiny_models import VOCAB_SIZE, reference_log_probs, shared_reference

pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if INTERPRETED:
        from simulated_gpu import Tape

        Tape.install(monkeypatch)
        # The interpreter takes milliseconds for each program, so launch few.
        monkeypatch.setattr(loading, "_checked", lambda name, *_: loading.kernels_named(name))
        monkeypatch.setattr("relax_backends.kernels.cuda.kernels._ROW_MULTIPLE", 64)
        monkeypatch.setattr("relax_backends.kernels.cuda.paged_attention._MOST_SPLITS", 2)
        monkeypatch.setattr("relax_backends.engine.decode_graphs.batch_sizes", lambda most: [2, most])
    monkeypatch.setattr("relax_backends.kernels.cuda.block_lists._SHORTEST_PIECE", 2)  # Small trees are then cut too.
    return request.param


@pytest.fixture
def spec_of(spec_of, device):
    return lambda *args, **settings: replace(
        spec_of(*args, device=device, **settings), kernels="cuda", stop_token_ids=frozenset()
    )


@pytest.mark.skipif(INTERPRETED, reason="It starts the interpreter.")
def test_triton_kernels_pass_under_the_interpreter():
    # Triton chooses between compiling and interpreting as it is imported.
    command = [sys.executable, "-m", "pytest", "-q", "--numprocesses", "2", __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert "6 passed, 2 skipped" in done.stdout, done.stdout


def test_triton_kernels_each_match_their_reference(device):
    errors = list(kernel_errors(loading.kernels_named("cuda"), small_shapes(device)))
    assert len(dict(errors)) == KERNEL_COUNT
    assert all(error < 1e-5 for _, error in errors), errors


@pytest.mark.parametrize(("family", "checkpointing"), [("qwen3_5_text", False), ("gpt_oss", True)])
def test_triton_kernels_give_the_unpacked_gradient(spec_of, sample_of, family, checkpointing):
    """Two prompts continue one instruction, and the budget gives both kinds of prefix a pass of their own."""
    draw = lambda size, rng=np.random.default_rng(0): rng.integers(VOCAB_SIZE, size=size).tolist()  # noqa: B008, E731
    instruction = draw(70)
    prompts = [[*instruction, question, *draw(size)] for question, size in enumerate((15, 2))]
    samples = [sample_of(prompt, draw(size)) for prompt in prompts for size in (12, 1, 14)]
    spec, loss = spec_of(family), Weighted(samples)
    settings = {"max_tokens_per_gpu": 48, "gradient_checkpointing": checkpointing}
    actual = packed_gradient(Policy(spec, trainable=True), samples, loss, **settings)
    assert_same_gradient(actual, reference_gradient(spec, samples, loss))


@pytest.mark.parametrize(("family", "cache_tokens"), [("qwen3_5_moe_text", 512), ("llama", 33)])
def test_triton_engine_follows_transformers_through_sleep_and_new_weights(spec_of, generate, family, cache_tokens):
    """Twins share slots, prompts come in chunks, a late request takes a freed row, and the small cache pre-empts."""
    spec, newer, rng = spec_of(family), spec_of(family, seed=1), random.Random(0)
    first, second = (rng.choices(range(VOCAB_SIZE), k=size) for size in (14, 3))
    requests = [
        Request(id=str(index), tokens=prompt, seed=seed, sampling=SamplingParams(max_new_tokens=new))
        for index, (prompt, seed, new) in enumerate([(first, 0, 3), (first, 0, 12), (first, 1, 12), (second, 2, 3)])
    ]
    budget = cache_tokens * spec.cache_bytes_per_token / GIB
    config = EngineConfig(kv_cache_gib=budget, max_running_requests=3, max_prefill_tokens=10)
    engine = EmbeddedEngine(Policy(spec), config)

    def assert_follows(model, asked):
        for request, result in zip(asked, generate(engine, asked), strict=True):
            expected, _ = reference_log_probs(shared_reference(Path(model.name)), request.tokens + result.tokens)
            assert result.log_probs == pytest.approx(expected[len(request.tokens) - 1 :].tolist(), abs=1e-4)

    async def train():
        await engine.sleep()
        await engine.update_weights(1, Policy(newer).weights())
        await engine.wake()

    assert_follows(spec, requests)
    graphs, old_cache = engine._runner._decoder._graphs._graphs[0, 0], engine._runner._cache.layers
    asyncio.run(train())
    for states in (states for layer in old_cache for states in layer):  # Holding these moves the new cache elsewhere.
        states.fill_(torch.nan)
    assert_follows(newer, requests[::3])
    assert engine._runner._decoder._graphs._graphs[0, 0] is graphs
    assert all(states.isnan().all() for layer in old_cache for states in layer)


def test_triton_engine_returns_the_experts_that_its_graphs_chose(spec_of, generate):
    spec, sampling = spec_of("qwen3_moe"), SamplingParams(max_new_tokens=4)
    engine = EmbeddedEngine(Policy(spec), EngineConfig(kv_cache_gib=0.001, max_running_requests=3))
    requests = [
        Request(id=str(i), tokens=[5, 9, 7], seed=i, sampling=sampling, return_routed_experts=True) for i in (0, 1)
    ]
    for result in generate(engine, requests):
        _, expected = routed(shared_reference(Path(spec.name)), [5, 9, 7, *result.tokens])
        np.testing.assert_array_equal(result.routed_experts[:-1], expected[:-1])
    assert engine._runner._decoder._graphs._graphs


@pytest.mark.gpu
@pytest.mark.skipif(INTERPRETED, reason="It needs a real graph.")
def test_triton_graph_capture_survives_an_older_graph_that_is_garbage():
    ones = torch.ones(4, device="cuda")
    older = [Graphs().capture(lambda: ones + 1)]

    def run():
        if torch.cuda.is_current_stream_capturing():
            cycle = [older.pop()]
            cycle.append(cycle)
            del cycle
            assert [[] for _ in range(100_000)]  # Enough to start a collection.
        return ones * 3

    assert Graphs().capture(run)().tolist() == [3] * 4
