"""Qwen3.5 and Mistral in real SGLang servers, against plain transformers."""

import asyncio
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from backends.family_models import DENSE, MISTRAL, MOE, folder_of
from backends.test_sglang_commands import options_of
from relax_backends import EngineConfig
from relax_backends.sglang import deployment
from relax_backends.sglang.commands import Commands
from relax_backends.sglang.config import unsupported_reason
from relax_backends.sglang.engine import SglangEngine
from relax_core import InputError, Request, SamplingParams
from sglang_servers import TIMEOUT, sglang_config, shared_url, spec_of, stop_shared
from tiny_models import reference_log_probs, shared_reference


async def gap(engine, folder, prompt):
    """Extend `prompt` with a response, and return how far its log-probs are from those of the folder's model."""
    request = Request(id=str(id(prompt)), tokens=list(prompt), sampling=SamplingParams(max_new_tokens=12))
    result = await engine.generate(request)
    prompt += list(result.tokens)
    expected = reference_log_probs(shared_reference(folder), prompt)[0][-len(result.tokens) :]
    return np.abs(expected.detach().numpy() - result.log_probs).max()


@pytest.mark.backends
@pytest.mark.usefixtures("fork_server")
@pytest.mark.parametrize(("family", "ranks"), [(DENSE, 2), (MOE, 1), (MISTRAL, 1)])
def test_sglang_family_matches_transformers_before_and_after_a_weight_update(family, ranks, record_property):
    """Prompts share a batch, the longest is prefilled in parts, and a second turn continues from the cache."""
    old, new = folder_of(family), folder_of(family, seed=1)
    config = sglang_config(rollout_num_gpus_per_engine=ranks)
    small = EngineConfig(max_running_requests=3, max_prefill_tokens=64, kv_cache_gib=0.01)

    async def gaps(engine, folder):
        prompts = [list(range(3, stop)) for stop in (4, 6, 20, 90)]
        return [await asyncio.gather(*(gap(engine, folder, each) for each in prompts)) for _turn in range(2)]

    async def main():
        engine = SglangEngine.launch(spec_of(old), config, small, start_timeout=TIMEOUT)
        try:
            before = await gaps(engine, old)
            await engine.update_weights(1, shared_reference(new).named_parameters())
            return before + await gaps(engine, new)
        finally:
            await engine.close()

    record_property("gap", worst := float(np.max(asyncio.run(main()))))
    assert worst < 1e-4


@pytest.mark.backends
def test_sglang_attaches_a_windowed_mistral_only_to_our_launchers_server(monkeypatch):
    spec, url = spec_of(folder_of(MISTRAL)), shared_url(folder_of(MISTRAL))
    deployment.attach(spec, url, timeout=TIMEOUT)
    monkeypatch.setattr(deployment, "_respects_seeds", lambda *_: False)
    with pytest.raises(InputError, match="would ignore the model's sliding window"):
        deployment.attach(spec, url, timeout=TIMEOUT)
    deployment.attach(spec_of(folder_of(MISTRAL, sliding_window=None)), url, timeout=TIMEOUT)
    stop_shared()


@pytest.mark.parametrize(
    ("device", "gib", "slots"),
    [("cpu", None, "40"), ("cuda", 2**-13, "28"), ("cuda", 2**-20, "5"), ("cuda", None, None)],
)
def test_sglang_keeps_no_more_recurrent_states_than_the_requests_and_the_cache_allow(device, gib, slots, tmp_path):
    """A state is 3 layers of 8 heads, each of 8 by 6 floats: 4,608 bytes."""
    spec = replace(spec_of(folder_of(DENSE)), device=torch.device(device))
    engine = EngineConfig(max_running_requests=8, kv_cache_gib=gib)
    commands = Commands(spec=spec, config=sglang_config(), engine=engine, environment={}, folder=tmp_path)
    with commands.reserved_ports:
        assert options_of(commands.servers()[0]).get("max-mamba-cache-size") == slots


def test_sglang_says_before_launch_which_qwen3_5_it_cannot_serve():
    spec = deepcopy(spec_of(folder_of(DENSE)))
    assert unsupported_reason(spec, 4) is None
    assert "8 does not divide its 4 Gated DeltaNet key heads" in unsupported_reason(spec, 8)
    spec.text_config.attention_bias = True
    assert "attention_bias" in unsupported_reason(spec)
    spec.text_config.layer_types.reverse()
    assert "fixed interval" in unsupported_reason(spec)
