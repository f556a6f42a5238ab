"""Images, video and audio through real SGLang servers, against plain transformers."""

import asyncio
import shutil

import numpy as np
import pytest

from backends.family_models import WRAPPERS
from backends.media_rows import Row, model_folder, rows
from relax_backends import Policy, TorchTrainer, TrainerConfig
from relax_backends.model.saving import save_model
from relax_backends.model.stored_model import StoredModel
from relax_backends.probe import with_probe
from relax_backends.sglang.config import unsupported_reason
from relax_backends.sglang.engine import SglangEngine
from relax_backends.sglang.media import position_problem
from relax_core import Request, RunError, SamplingParams
from sglang_servers import TIMEOUT, shared_url, spec_of, stop_shared
from tiny_multimodal import load_processor, load_reference, write_media

VL, OMNI = "qwen3_vl", "qwen3_omni_moe"


@pytest.fixture(scope="module", params=[VL, OMNI, "qwen3_5", "mistral3"])
def family(request):
    stop_shared()
    yield request.param
    stop_shared()


async def publish(engine, folder, version=1, leave_out=()):
    trainer = TorchTrainer(Policy(spec_of(folder), trainable=True), TrainerConfig())
    kept = [(name, tensor) for name, tensor in trainer.weights() if not name.startswith(leave_out)]
    await engine.update_weights(version, with_probe(kept, trainer, spec_of(folder)))


def serve(folder, scenario):
    async def main():
        engine = SglangEngine.attach(spec_of(folder), shared_url(folder), timeout=TIMEOUT)
        try:
            await publish(engine, folder, 0)
            return await asyncio.wait_for(scenario(engine), 120)
        finally:
            await engine.close()

    return asyncio.run(main())


async def gap(engine, folder, row, seed=0, begun=()):
    """How far the log-probs of a response, which has `begun` so, are from those of the folder's model."""
    request = Request(
        id=f"{id(row)}/{seed}",
        tokens=[*row.prompt.tokens, *begun],
        resumed=len(begun),
        media=row.prompt.media,
        seed=seed,
        sampling=SamplingParams(max_new_tokens=8),
    )
    result = await engine.generate(request)
    return float(np.abs(row.expected(folder, [*begun, *result.tokens])[len(begun) :] - result.log_probs).max())


@pytest.mark.backends
def test_sglang_media_match_transformers_in_one_batch_and_from_the_cache(family, record_property):
    """Two rows differ only in their image. A placeholder's id in a response is a plain token."""
    folder = model_folder(family)
    begun = [9, spec_of(folder).architecture.image_token_id]

    async def scenario(engine):
        gaps = await asyncio.gather(*(gap(engine, folder, row, seed) for row in rows(family) for seed in (0, 1)))
        return gaps + [await gap(engine, folder, row, begun=begun) for row in rows(family)]

    record_property("gap", worst := max(serve(folder, scenario)))
    assert worst < 1e-4
    first, second = (row.expected(folder, begun) for row in rows(family)[1:3])
    assert np.abs(first - second).max() > 1e-2


@pytest.mark.backends
def test_sglang_new_encoders_replace_cached_features_and_the_probe_misses_none(family):
    old, new, row = model_folder(family), model_folder(family, seed=1), rows(family)[-1]

    async def scenario(engine):
        for encoder in spec_of(old).media_family.encoders:
            await publish(engine, old)
            assert await gap(engine, old, row) < 1e-4
            with pytest.raises(RunError, match="does not compute what the trainer does"):
                await publish(engine, new, leave_out=encoder)
        await publish(engine, new)
        assert await gap(engine, new, row) < 1e-4

    serve(old, scenario)


@pytest.mark.backends
@pytest.mark.parametrize("changed", ["model.language_model.", "self_attn.k_proj"], ids=["frozen", "lora"])
def test_sglang_takes_a_stream_of_only_the_parameters_that_changed(family, changed, tmp_path):
    old, new = (Policy(spec_of(model_folder(family, seed=seed))) for seed in (0, 1))
    stream = [(name, tensor) for name, tensor in new.weights() if changed in name and "language_model" in name]
    assert any(not tensor.equal(old.parameters[name]) for name, tensor in stream)
    stored = StoredModel(old.spec, old.spec.dtype).stored_form(dict(stream), dict(stream).__getitem__)
    save_model(old.spec, stored, tmp_path)

    async def scenario(engine):
        await engine.update_weights(1, stream)
        return await gap(engine, tmp_path, rows(family)[-1])

    assert serve(model_folder(family), scenario) < 1e-4


@pytest.mark.backends
@pytest.mark.parametrize("name", WRAPPERS)
def test_sglang_media_match_transformers_in_the_wrappers_other_forms(name):
    family, make = WRAPPERS[name]

    async def scenario(engine):
        return await asyncio.gather(*(gap(engine, make(), row) for row in rows(family)))

    assert max(serve(make(), scenario)) < 1e-4
    stop_shared()


def test_sglang_says_before_launch_what_it_cannot_serve(tmp_path):
    load_reference(model_folder(OMNI)).save_pretrained(tmp_path)
    load_processor(model_folder(OMNI)).save_pretrained(tmp_path)
    assert "thinker alone" in unsupported_reason(spec_of(tmp_path))
    omni = spec_of(model_folder(OMNI))
    assert unsupported_reason(omni, 2) is None
    assert "does not divide the vision encoder's 2 heads" in unsupported_reason(omni, 4)
    assert "SmolVLM" in unsupported_reason(spec_of(model_folder("smolvlm")))
    for family in ("qwen3_5", "mistral3"):
        bare = shutil.copytree(model_folder(family), tmp_path / family, ignore=shutil.ignore_patterns("*processor*"))
        assert "processor's files" in unsupported_reason(spec_of(bare))


def test_sglang_refuses_a_video_whose_positions_it_cannot_look_up(tmp_path):
    spec, video = spec_of(model_folder(OMNI)), [("video", write_media(tmp_path, "video"))]
    fitting, odd, slow = (Row(OMNI, video, fps=fps).prompt for fps in (2, 3, 1 / 16))
    assert position_problem(spec, len(fitting.tokens), fitting.media) is None
    assert "an fps that divides 26" in position_problem(spec, len(odd.tokens), odd.media)
    assert "past the model's context" in position_problem(spec, spec.context_length, slow.media)
