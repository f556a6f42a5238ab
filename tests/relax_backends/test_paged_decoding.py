"""`cuda_graphs`. Without a GPU, Triton's interpreter runs the kernel, and all but the capture itself is tested."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from relax_backends import EmbeddedEngine, EngineConfig, Policy
from relax_backends.engine import engine as engine_module
from relax_backends.hardware import GIB
from relax_core import Request, SamplingParams
from tiny_models import VOCAB_SIZE, reference_log_probs, shared_reference

triton = pytest.importorskip("triton")
paged = pytest.importorskip("relax_backends.engine.paged_attention")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(engine_module, "has_kernels", lambda _: True)
    if INTERPRETED:  # It is slow for each row. Three running requests are still padded to four.
        monkeypatch.setattr("relax_backends.engine.graph_decoder._MIN_BATCH_SIZE", 1)
    return request.param


def test_kernel_passes_under_the_interpreter():
    # Triton chooses between compiling and interpreting as it is imported.
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_paged_attention or test_paged_engine"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert "5 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_kernel_compiles_for_an_h100(dtype, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = paged.sizes(16, 8, 128)
    types = [f"*{dtype}", f"*{dtype}", "*i32", "*i64", "*i64", f"*{dtype}", "i32", "i32"]
    signature = dict(zip(paged.attend_kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(paged.attend_kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.parametrize(("heads", "key_heads", "size"), [(9, 3, 24), (2, 2, 8)])
def test_paged_attention_equals_attention_over_gathered_slots(device, heads, key_heads, size):
    torch.manual_seed(0)
    query, cache = torch.randn(4, heads, size), torch.randn(2, key_heads, 300, size)
    table, rows, lengths = torch.randint(1, 300, (5, 150)), torch.tensor([4, 0, 2, 2]), torch.tensor([1, 64, 65, 150])
    cache[:, :, 0] = torch.nan
    actual = paged.paged_attention(*(tensor.to(device) for tensor in (query, cache, table.int(), rows, lengths)))
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        key, value = cache[:, :, table[row, :length]].repeat_interleave(heads // key_heads, dim=1)
        expected = (query[index, :, None] @ key.mT / size**0.5).softmax(-1) @ value
        torch.testing.assert_close(actual[index].cpu(), expected[:, 0])


@pytest.mark.parametrize(("family", "cache_tokens"), [("qwen3", 512), ("llama", 40), ("qwen3_moe", 512)])
def test_paged_engine_follows_transformers_as_rows_come_and_go(spec_of, device, generate, family, cache_tokens):
    """Twins share slots, late requests take the rows of finished ones, and the small cache pre-empts."""
    spec, rng = replace(spec_of(family, device=device), stop_token_ids=frozenset()), random.Random(0)
    prompts = [rng.choices(range(VOCAB_SIZE), k=size) for size in (7, 3, 5)]
    requests = [
        Request(id=str(seed), tokens=prompt, seed=seed // 2, sampling=SamplingParams(max_new_tokens=new))
        for seed, (prompt, new) in enumerate(zip([prompts[0], *prompts, prompts[1]], (5, 20, 22, 3, 6), strict=True))
    ]
    budget = cache_tokens * spec.cache_bytes_per_token / GIB
    engine = EmbeddedEngine(Policy(spec), EngineConfig(cuda_graphs=True, kv_cache_gib=budget, max_running_requests=3))
    results = generate(engine, requests)
    assert engine._runner._graphs._steps
    for request, result in zip(requests, results, strict=True):
        expected, _ = reference_log_probs(shared_reference(Path(spec.name)), request.tokens + result.tokens)
        assert result.log_probs == pytest.approx(expected[len(request.tokens) - 1 :].tolist(), abs=1e-4)
