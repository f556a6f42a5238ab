"""Routing replay in Megatron and from SGLang, against transformers."""

import base64
from dataclasses import replace

import numpy as np
import pytest

from backends.megatron_checks import CP, EP, FOUR, PP, SGD, TP, megatron, worst_error
from relax_backends.sglang import messages
from relax_backends.sglang.engine import SglangEngine
from relax_core import InputError, RunError
from routed_models import (
    SPARSE,
    TEMPERATURE,
    assert_records_its_experts,
    replayed,
    samples_with_experts,
    trained,
)
from sglang_servers import TIMEOUT, shared_url, spec_of
from trainer_ranks import Likelihood

pytestmark = pytest.mark.backends

MOE_ONLY = {"recompute_granularity": "selective", "megatron_options": {"recompute_modules": ["moe"]}}


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(EP, id="ep"),
        pytest.param(PP | {"recompute_granularity": "full"}, id="pp-recomputed"),
        pytest.param(PP | MOE_ONLY, id="pp-experts-recomputed"),
        pytest.param(TP | {"sequence_parallel": True} | CP | FOUR, id="tp-cp"),
    ],
)
def test_megatron_replays_the_samples_experts_with_live_scores(tiny_model, layout):
    folder = tiny_model("qwen3_moe", **SPARSE)
    trainer, samples = megatron(folder, SGD, **layout), samples_with_experts(folder)
    log_probs, gradient, mismatch = replayed(folder, samples)
    np.testing.assert_allclose(trained(trainer.log_probs(samples, TEMPERATURE), samples), log_probs, atol=1e-4)
    found, totals = trainer.gradient(samples, Likelihood())
    assert worst_error(found, gradient) < 1e-3
    assert found["model.layers.1.mlp.gate.weight"].norm() > 0
    assert 0 < mismatch < 1
    assert totals["routing_mismatch"] == pytest.approx(mismatch)
    assert_records_its_experts(trainer, folder, samples)


def test_megatron_frozen_model_routes_freely(tiny_model):
    folder = tiny_model("qwen3_moe", **SPARSE)
    samples = samples_with_experts(folder)
    free = [replace(sample, routed_experts=np.full_like(sample.routed_experts, -1)) for sample in samples]
    found = megatron(folder, SGD, frozen=True, **PP).log_probs(samples, TEMPERATURE)
    np.testing.assert_allclose(trained(found, samples), replayed(folder, free)[0], atol=1e-4)


def test_sglang_that_returns_no_experts_is_refused(tiny_model):
    folder = tiny_model()
    with pytest.raises(InputError, match=r"use_rollout_routing_replay: .* --enable-return-routed-experts"):
        SglangEngine.attach(spec_of(folder), shared_url(folder), timeout=TIMEOUT, routed_experts=True)


def test_sglang_experts_leave_out_dense_layers_and_must_have_been_recorded(tiny_model):
    def read(experts, rows=1):
        encoded = base64.b64encode(np.array(experts, dtype=np.int32).tobytes()).decode()
        reply = {"meta_info": {"routed_experts": encoded, "finish_reason": {"type": "length"}}}
        return messages.routed_experts(reply, rows, spec_of(tiny_model("qwen3_moe", **SPARSE)))

    assert read([[0, 0], [3, 1], [0, 0], [0, 2]]).tolist() == [[[1, 3], [0, 2]]]
    with pytest.raises(RunError, match="did not record the experts"):
        read([[0, 0]] * 4)
    with pytest.raises(RunError, match="gave 8 routed experts, not 2 x 4 x 2"):
        read([[0, 1]] * 4, rows=2)
