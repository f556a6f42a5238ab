"""The CPU kernels, and the check that a run makes of any kernels before it uses them."""

from dataclasses import replace

import numba
import numpy as np
import pytest
import torch

from layer_shapes import KERNEL_COUNT, small_shapes
from relax_backends import EmbeddedEngine, EngineConfig, Policy
from relax_backends.kernels import loading
from relax_backends.kernels.check import kernel_errors
from relax_backends.kernels.cpu.arithmetic import exp, maximum
from relax_backends.kernels.cpu.kernels import CpuKernels
from relax_backends.kernels.graphs import Graphs
from relax_backends.model.spec import ModelSpec
from relax_core import Request, RunError, SamplingParams


@pytest.fixture
def _check_again(monkeypatch):
    monkeypatch.setattr(loading, "_checked", loading._checked.__wrapped__)


def test_cpu_kernels_each_match_their_reference():
    errors = list(kernel_errors(CpuKernels(), small_shapes()))
    assert len(dict(errors)) == KERNEL_COUNT + 1
    assert all(error < 1e-5 for _, error in errors), errors


def test_cpu_exp_and_maximum_follow_numpy():
    values = np.linspace(-87, 88, 100_001, dtype=np.float32)
    np.testing.assert_allclose(
        numba.njit(lambda xs: [exp(x) for x in xs])(values), np.exp(values.astype(float)), 2.4e-7
    )
    assert exp(np.float32(-np.inf)) == 0
    assert np.isnan(exp(np.float32(np.nan)))
    for part in (values[:10], values[::-1].copy(), np.float32([-np.inf, -3, -2.5, -7])):
        assert maximum(part) == part.max()


@pytest.mark.usefixtures("_check_again")
@pytest.mark.parametrize(
    ("method", "named"),
    [("swiglu", "SwiGLU"), ("decode_attention", "decode attention"), ("score_backward", "log-probs' gradient")],
)
@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_check_stops_at_a_kernel_that_is_wrong(spec_of, monkeypatch, method, named, factor):
    right = getattr(CpuKernels, method)
    monkeypatch.setattr(CpuKernels, method, lambda *args: right(*args) * factor)
    with pytest.raises(RunError, match=f"cpu kernel for {named} differs from its reference.*--kernels reference"):
        Policy(spec_of(), trainable=True)
    Policy(replace(spec_of(), kernels="reference"), trainable=True)


@pytest.mark.usefixtures("_check_again")
def test_check_names_the_cause_if_a_kernel_cannot_run(spec_of, monkeypatch):
    def fail(*_, **__):
        raise OSError("Failed to find C compiler")

    monkeypatch.setattr(CpuKernels, "rotate", fail)
    with pytest.raises(RunError, match=r"(?s)rotary embedding cannot run here: Failed to find C.*--kernels reference"):
        Policy(spec_of())


def test_check_covers_the_matmuls_of_the_plain_path(spec_of, monkeypatch):
    monkeypatch.setattr(loading, "_checked_matmuls", loading._checked_matmuls.__wrapped__)
    monkeypatch.setattr(ModelSpec, "plain_path_reason", "it is a test")
    monkeypatch.setattr(CpuKernels, "add_weight_gradient", lambda *_: None)
    with pytest.raises(RunError, match="cpu kernel for matmuls differs"):
        Policy(spec_of())


def stale(run):
    output = run()
    return lambda: output


def refused(run):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("capture", "cause"), [(stale, "After a weight update"), (refused, "stream is capturing")])
def test_check_stops_at_a_graph_that_fails_and_leaves_the_weights(spec_of, generate, monkeypatch, capture, cause):
    monkeypatch.setattr(CpuKernels, "has_graphs", True)
    monkeypatch.setattr(Graphs, "capture", lambda _, run: capture(run))
    policy = Policy(replace(spec_of(), stop_token_ids=frozenset()))
    before = {name: weight.clone() for name, weight in policy.weights()}
    request = Request(id="0", tokens=[5, 6], sampling=SamplingParams(max_new_tokens=2))
    with pytest.raises(RunError, match=f"(?s){cause}.*--kernels reference"):
        generate(EmbeddedEngine(policy, EngineConfig(max_running_requests=8)), [request])
    torch.testing.assert_close(dict(policy.weights()), before, atol=0, rtol=0)
