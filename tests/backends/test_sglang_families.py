"""Qwen3.5, Mistral and Gemma 3 in real SGLang servers, against plain transformers."""

import asyncio
import shutil
import tempfile
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from backends.family_models import DENSE, MISTRAL, MOE, folder_of
from backends.media_rows import SCRATCH, model_folder, rows
from backends.test_sglang_commands import options_of
from end_to_end.jobs import assert_refused, column
from end_to_end.test_multimodal import media_job
from relax_backends import EngineConfig
from relax_backends.sglang import deployment
from relax_backends.sglang.commands import Commands
from relax_backends.sglang.config import unsupported_reason
from relax_backends.sglang.engine import SglangEngine
from relax_core import InputError, Request, SamplingParams
from sglang_servers import SGLANG_PYTHON, TIMEOUT, sglang_config, shared_url, spec_of, stop_shared
from tiny_models import reference_log_probs, shared_reference
from tiny_multimodal import save_tiny_multimodal

GEMMA = "gemma3"


def weights_of(family, seed):
    """Gemma 3 is the wrapper, with the published scaling of positions and a cap that it does not apply."""
    if family != GEMMA:
        return folder_of(family, seed=seed)
    rotary = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
    folder = Path(tempfile.mkdtemp(dir=SCRATCH))
    save_tiny_multimodal(folder, GEMMA, seed=seed, rope_parameters=rotary, final_logit_softcapping=2.0)
    for file in folder.glob("*processor*"):
        file.unlink()
    return folder


async def gap(engine, folder, prompt):
    """Extend `prompt` with a response, and return how far its log-probs are from those of the folder's model."""
    request = Request(id=str(id(prompt)), tokens=list(prompt), sampling=SamplingParams(max_new_tokens=12))
    result = await engine.generate(request)
    prompt += list(result.tokens)
    expected = reference_log_probs(shared_reference(folder), prompt)[0][-len(result.tokens) :]
    return np.abs(expected.detach().numpy() - result.log_probs).max()


@pytest.mark.backends
@pytest.mark.usefixtures("fork_server")
@pytest.mark.parametrize(("family", "ranks"), [(DENSE, 2), (MOE, 1), (MISTRAL, 1), (GEMMA, 2)])
def test_sglang_family_matches_transformers_before_and_after_a_weight_update(family, ranks, record_property):
    """Prompts share a batch, the longest is prefilled in parts, and a second turn continues from the cache."""
    old, new = weights_of(family, 0), weights_of(family, 1)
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
@pytest.mark.usefixtures("fork_server")
def test_sglang_follows_a_run_of_gemma_3_with_the_published_names(job):
    folder = shutil.copytree(model_folder(GEMMA), "gemma")
    file = Path(folder, "model.safetensors")
    tensors = {name.replace("_tower.", "_tower.vision_model."): each for name, each in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    sglang = f"--rollout-backend sglang --sglang-python {SGLANG_PYTHON}"
    job.run(f"{sglang} --hf-checkpoint {folder} --num-rollout 3 --lr 1e-2 --save run")
    assert min(column("run", "train/grad_norm").values()) > 0
    assert max(column("run", "train/logprob_gap").values()) < 1e-3


@pytest.mark.backends
def test_sglang_refuses_a_request_with_an_image_for_gemma_3():
    sampling = SamplingParams(max_new_tokens=1)

    async def main(folder, prompt):
        engine = SglangEngine.attach(spec_of(folder), shared_url(folder), timeout=TIMEOUT)
        try:
            with pytest.raises(InputError, match="on text only"):
                await engine.generate(Request(id="a", tokens=prompt.tokens, media=prompt.media, sampling=sampling))
        finally:
            await engine.close()

    asyncio.run(main(model_folder(GEMMA), rows(GEMMA)[1].prompt))
    stop_shared()


def test_sglang_says_before_launch_what_it_cannot_do_with_gemma_3(job):
    images, sglang = media_job(GEMMA), "--rollout-backend sglang --dry-run"
    assert_refused(job.attempt(f"{sglang} {images}"), "prompt_data", "on text only")
    text = f"{sglang} --hf-checkpoint {model_folder(GEMMA)}"
    job.run(text)
    assert_refused(job.attempt(f"{text} --eval-prompt-data seen media.jsonl"), "eval_prompt_data", "on text only")
    spec = deepcopy(spec_of(model_folder(GEMMA)))
    spec.architecture.tie_word_embeddings = False
    assert "own head" in unsupported_reason(spec)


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
