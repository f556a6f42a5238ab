"""The sampler, the buckets, the probe and failed starts, none of which needs SGLang."""

import math
import socket
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import TopKLogitsWarper, TopPLogitsWarper

from relax_backends import EngineConfig
from relax_backends.probe import PROBE_NAME, Probe, without_probe
from relax_backends.sglang import weight_update
from relax_backends.sglang.engine import SglangEngine
from relax_backends.sglang.inside.seeded_sampler import pick, truncated, uniform
from relax_core import InputError, RunError
from relax_core.errors import ServiceLostError
from sglang_servers import sglang_config, spec_of
from tiny_models import shared_reference


def test_sampler_draws_are_uniform_and_unrelated_between_neighbouring_seeds_and_positions():
    seeds, positions = torch.cartesian_prod(torch.arange(300), torch.arange(300)).T
    draws = uniform(seeds, positions).view(300, 300)
    assert draws.unique().numel() == draws.numel()
    assert 0 <= draws.min() < draws.max() < 1
    assert (draws.histc(10, 0, 1) - 9000).abs().max() < 4 * math.sqrt(9000)
    for first, second in ((draws[1:], draws[:-1]), (draws[:, 1:], draws[:, :-1]), (draws, draws.T)):
        assert torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].abs() < 0.02


@pytest.mark.parametrize(
    "settings", [[(5, 1.0), (9, 0.7), (1, 1.0), (2, 1e-6)], [(2**30, 0.6), (2**30, 1.0), (4, 0.5)]]
)
def test_sampler_truncates_each_row_as_transformers_does(settings):
    logits = 2 * torch.randn(len(settings), 50, generator=torch.Generator().manual_seed(0))
    top_ks, top_ps = map(torch.tensor, zip(*settings, strict=True))
    kept = truncated(logits.softmax(-1), top_ks, top_ps, min(50, int(top_ks.max())))
    for row, (top_k, top_p) in enumerate(settings):
        expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits[row, None]))[0]
        assert (kept[row] > 0).tolist() == expected.isfinite().tolist()


def test_sampler_never_picks_a_dropped_token():
    probs = torch.tensor([0, 0.2, 0, 0.2, 0]).expand(4, -1)
    assert pick(probs, torch.tensor([0, 0.49, 0.51, 1 - 2**-48], dtype=torch.float64)).tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize("tied", [False, True])
def test_buckets_hold_what_a_checkpoint_of_experts_does(tiny_model, monkeypatch, tied):
    monkeypatch.setattr(weight_update, "BUCKET_BYTES", 20_000)
    folder = tiny_model("qwen3_moe", tie_word_embeddings=tied)
    spec = spec_of(folder)

    def in_reused_memory():
        for name, tensor in shared_reference(folder).named_parameters():
            yield name, (copy := tensor.detach().clone())
            copy.zero_()

    stream = weight_update.Buckets(
        in_reused_memory(), spec, weight_update.parameter_shapes(spec), lambda size: torch.empty(size).byte()
    )
    taken = list(iter(stream.take, None))
    for bucket in taken:
        assert torch.equal(bucket.flat, torch.cat([each.flatten() for _, each in bucket.tensors]).view(torch.uint8))
    expected = load_file(folder / "model.safetensors")
    expected.setdefault("lm_head.weight", expected["model.embed_tokens.weight"])
    assert len(taken) > 2
    torch.testing.assert_close(dict(pair for bucket in taken for pair in bucket.tensors), expected, rtol=0, atol=0)


def test_probe_survives_as_a_tensor_and_can_be_left_out():
    probe = Probe([151_935, 0, 7], [-0.5, -2.0])
    assert Probe.from_tensor(probe.to_tensor()) == probe
    assert [name for name, _ in without_probe([("a", torch.ones(1)), (PROBE_NAME, probe.to_tensor())])] == ["a"]


@pytest.mark.parametrize(
    ("family", "dtype", "gaps", "passes"),
    [
        ("llama", torch.float32, [0, 0, 5e-4], True),
        ("llama", torch.float32, [0, 0, 2e-3], False),
        ("llama", torch.bfloat16, [0.05, 0.05, 0.5], True),
        ("llama", torch.bfloat16, [0.05, 0.5, 0.5], False),
        ("llama", torch.bfloat16, [0, 0, math.nan], False),
        ("qwen3_moe", torch.float32, [0, 0, 1], True),
        ("qwen3_moe", torch.float32, [0, 2e-3, 2e-3], False),
    ],
)
def test_probe_allows_for_rounding_and_routing(tiny_model, family, dtype, gaps, passes):
    probe, spec = Probe([1, 2, 3, 4], [0.0] * 3), replace(spec_of(tiny_model(family)), dtype=dtype)
    if passes:
        probe.confirm(gaps, spec, "It")
    else:
        with pytest.raises(RunError, match="gap between their log-probs"):
            probe.confirm(gaps, spec, "It")


def test_attach_names_an_address_where_nobody_listens(tiny_model):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{own.getsockname()[1]}"
        with pytest.raises(ServiceLostError, match=f"{address} does not answer"):
            SglangEngine.attach(spec_of(tiny_model()), f"http://{address}", timeout=5)
        with pytest.raises(InputError, match="is not an address"):
            SglangEngine.attach(spec_of(tiny_model()), address, timeout=5)
        own.listen()
        with pytest.raises(ServiceLostError, match="has not answered"):
            SglangEngine.attach(spec_of(tiny_model()), f"http://{address}", timeout=0.3)


@pytest.mark.parametrize(("python", "cause"), [(sys.executable, "has no sglang"), ("no/such/python", "cannot run")])
def test_launch_names_the_fix_for_an_interpreter_without_sglang(tiny_model, python, cause):
    config = sglang_config(sglang_python=python)
    with pytest.raises(InputError, match=f"{cause}.*make backends"):
        SglangEngine.launch(spec_of(tiny_model()), config, EngineConfig(), start_timeout=60)
