"""The CPU's matmul, attention and recorded steps, on shapes that the check at start-up does not try."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import relax_backends
from layer_shapes import attention_shape
from relax_backends import EmbeddedEngine, EngineConfig, Policy
from relax_backends.engine import recorded_steps
from relax_backends.kernels.cpu.graph import CpuGraph
from relax_backends.kernels.cpu.kernels import CpuKernels
from relax_backends.kernels.cpu.matmul import matmul
from relax_backends.kernels.reference import Kernels
from relax_backends.model.prefix_tree import PrefixTree
from relax_core import Request, SamplingParams

SIZES = [1, 5, 6, 8, 17, 48, 64, 161, 333, 700]


def inside_a_border(random, rows, columns):
    """A strided matrix, and the larger one of NaN that holds it."""
    whole = torch.full(
        (rows + 2, columns + 9) if (plain := random.random() < 0.5) else (columns + 9, rows + 2), np.nan
    )
    part = (whole if plain else whole.T)[1:-1, 1:-8]
    return part.copy_(torch.from_numpy(random.normal(size=(rows, columns)))), whole


@pytest.mark.parametrize("seed", range(4))
def test_matmul_follows_numpy_and_stays_within_its_output(seed):
    random = np.random.default_rng(seed)
    for _ in range(40):
        rows, depth, columns = random.choice(SIZES), random.choice([*SIZES, 2500]), random.choice(SIZES)
        (left, _), (right, _) = inside_a_border(random, rows, depth), inside_a_border(random, columns, depth)
        (output, whole), adds = inside_a_border(random, rows, columns), bool(random.integers(2))
        expected = left.double().numpy() @ right.double().numpy().T + adds * output.numpy()
        np.testing.assert_allclose(matmul(output, left, right, adds=adds), expected, atol=1e-5 * depth**0.5, rtol=0)
        assert whole.isnan().sum() == whole.numel() - output.numel()


@pytest.mark.parametrize("rows", [8, 400])
def test_matmul_gives_the_same_bits_on_any_number_of_threads(rows):
    left, right, results, before = torch.randn(rows, 900), torch.randn(500, 900), [], torch.get_num_threads()
    try:
        for threads in (1, 2, 6):
            torch.set_num_threads(threads)
            results.append(matmul(torch.empty(rows, 500), left, right))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("right", [torch.ones(3, 5), torch.ones(2, 4), torch.ones(3, 4, dtype=torch.bfloat16)])
def test_matmul_refuses_operands_that_it_would_misread(right):
    with pytest.raises(ValueError, match=r"Cannot multiply|Expected float32"):
        matmul(torch.empty(2, 3), torch.ones(2, 4), right)


@pytest.mark.parametrize(
    ("seed", "size", "first", "window"), [(0, 8, 0, 0), (1, 20, 3, 0), (2, 64, 70, 0), (3, 128, 0, 0), (4, 8, 70, 75)]
)
def test_tree_attention_follows_dense_attention_in_float64(seed, size, first, window):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    tree = PrefixTree(
        [np.r_[[0] * first, random.integers(2, size=random.integers(1, 90))].astype(int) for _ in range(9)]
    )
    query, key, value = leaves = [torch.randn(len(tree), heads, size, requires_grad=True) for heads in (4, 2, 2)]
    visible = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for path in tree.paths:
        visible[np.ix_(path, path)] = (
            torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or 999))
        )
    scores = torch.einsum("qhd,khd->hqk", query.double(), key.double().repeat_interleave(2, 1)) / size**0.5
    weights = scores.masked_fill(~visible, -np.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, value.double().repeat_interleave(2, 1))[first:].float()

    mask, shape = tree.mask(np.arange(first, len(tree)), window), attention_shape(4, 2, size, window=window)
    attend = CpuKernels().tree_attention(mask, torch.device("cpu"), torch.float32)
    prefix = (key[:first], value[:first]) if first else None
    actual = attend(shape, query[first:], (key[first:], value[first:]), prefix, None)
    torch.testing.assert_close(actual, expected)
    grad = torch.randn_like(actual)
    torch.testing.assert_close(torch.autograd.grad(actual, leaves, grad), torch.autograd.grad(expected, leaves, grad))


HASH_EACH_KERNEL = """
import hashlib
from layer_shapes import small_shapes
from relax_backends.kernels.cases import Inputs, cases, matmuls
from relax_backends.kernels.cpu.kernels import CpuKernels

for name, case in [("matmuls", matmuls), *cases(small_shapes(), trains=True)]:
    results = case(CpuKernels(), Inputs(small_shapes(), for_reference=False))
    print(name, hashlib.sha256(b"".join(part.detach().numpy().tobytes() for part in results)).hexdigest())
"""


def test_kernels_give_the_same_bits_when_just_compiled_and_when_read_from_disk(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}

    def hashes():
        return subprocess.check_output([sys.executable, "-c", HASH_EACH_KERNEL], env=environment).splitlines()

    compiled = hashes()
    assert len(compiled) > 10
    assert len(list(tmp_path.rglob("*.nbc"))) > 10
    assert hashes() == compiled


def test_kernel_on_disk_is_replaced_when_a_file_that_it_calls_changes(tmp_path):
    package = Path(relax_backends.__file__).parent
    copy = shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    program = """
import numpy as np
from relax_backends.kernels.cpu.rows import swiglu

gate, up, output = np.ones((3, 1, 1), np.float32)
swiglu(gate, up, np.float32([1, 0, 0, np.inf]), output)
print(output.item())
"""

    def swiglu_of_one():
        return float(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))

    assert swiglu_of_one() == pytest.approx(1 / (1 + np.exp(-1)))
    with (copy / "kernels/cpu/arithmetic.py").open("a") as file:
        file.write("exp = helper(lambda value: f32(3))")
    assert swiglu_of_one() == 0.25


def test_recorded_steps_give_the_same_bits_as_unrecorded_ones(spec_of, generate, monkeypatch):
    policy = Policy(replace(spec_of(), stop_token_ids=frozenset()))
    requests = [
        Request(
            id=str(seed), tokens=[5, 6 + seed % 3], seed=seed, sampling=SamplingParams(max_new_tokens=4 + 2 * seed)
        )
        for seed in range(12)
    ]
    replays, replay = [], CpuGraph.replay
    monkeypatch.setattr(CpuGraph, "replay", lambda graph: replays.append(graph) or replay(graph))

    def results():
        engine = EmbeddedEngine(policy, EngineConfig(max_running_requests=10))
        return [(list(result.tokens), list(result.log_probs)) for result in generate(engine, requests)]

    recorded = results()
    assert len(replays) > 15
    monkeypatch.setattr(recorded_steps, "_MOST_ROWS", 0)
    replays.clear()
    assert results() == recorded
    assert not replays


@pytest.mark.parametrize("kernels", [Kernels, CpuKernels])
def test_grouped_gradient_adds_what_autograd_gives(kernels):
    torch.manual_seed(0)
    weights, rows, grad = torch.randn(3, 5, 7, requires_grad=True), torch.randn(9, 7), torch.randn(9, 5)
    ends, total = torch.tensor([4, 4, 9], dtype=torch.int32), torch.ones(3, 5, 7)
    Kernels().grouped_linear(rows, weights, ends).backward(grad)
    kernels().add_grouped_gradient(total, grad, rows, ends)
    torch.testing.assert_close(total, 1 + weights.grad)
