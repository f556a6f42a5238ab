"""Images, video and audio in the torch trainer and the embedded engine, against plain transformers."""

import asyncio
import json
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, Gemma4Config, LlavaConfig

from relax_backends import (
    EmbeddedEngine,
    EngineConfig,
    LoraConfig,
    ModelConfig,
    Policy,
    TorchTrainer,
    TrainerConfig,
    inspect_model,
)
from relax_backends.hardware import GIB
from relax_backends.model.encoders import Encoders, FeatureCache
from relax_backends.model.media_tokens import rotary_positions
from relax_backends.trainer.export import export_model
from relax_backends.trainer.forward import TorchForward
from relax_backends.trainer.packing import pack_for_ranks
from relax_core import InputError, Prompt, Request, Sample, SamplingParams
from relax_core.sample import Media
from relax_rollout import DataConfig
from relax_rollout.media import MediaEncoder
from tiny_multimodal import (
    FAMILIES,
    KINDS,
    PLACEHOLDERS,
    load_reference,
    reference_inputs,
    reference_log_probs,
    tiny_multimodal,
    write_media,
)
from trainer_ranks import Likelihood, RankedForward, RankedTrainer, gradient

SGD = TrainerConfig(optimizer="sgd", lr=0.02)
_ITEM = re.compile(r"\{([a-z]+)(\d)\}")


def inspect(folder, **settings):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), **{"device": "cpu", **settings}))


class Scene:
    """A text with media where it says `{image1}` or `{audio2}`. As a sample, its capitals are the trained tokens."""

    def __init__(self, family, template, media_folder, **processing):
        spec, self.folder, self._processing = spec_for(family), tiny_multimodal(family), processing
        self.files = [
            (kind, write_media(media_folder, kind, seed=int(seed))) for kind, seed in _ITEM.findall(template)
        ]
        self.text = _ITEM.sub(lambda found: PLACEHOLDERS[family][found[1]], template)
        encoder = MediaEncoder(spec.processor, DataConfig(processor_kwargs=processing))
        self.tokens, self.media = encoder.encode(self.text, self.files)
        self.sample = Sample.from_prompt(Prompt(tokens=self.tokens, media=self.media))
        pieces = spec.tokenizer.convert_ids_to_tokens(self.tokens)
        self.sample.loss_mask[:] = [len(piece) == 1 and piece.isupper() and piece != "Ċ" for piece in pieces]

    def ask(self, seed=0, new=6):
        sampling = SamplingParams(max_new_tokens=new)
        return Request(id=f"{id(self)}/{seed}", tokens=self.tokens, media=self.media, seed=seed, sampling=sampling)

    def expected(self, response, folder=None):
        return reference_log_probs(folder or self.folder, self.text, self.files, response, **self._processing).numpy()

    def trained_log_probs(self, model, temperature):
        inputs = reference_inputs(self.folder, self.text, self.files)
        logits = model(**inputs).logits[0, :-1] / temperature
        return logits.log_softmax(-1).gather(1, inputs["input_ids"].T[1:])[self.sample.loss_mask[1:], 0]


@cache
def spec_for(family, **settings):
    """With no end token, so that every response runs to its limit."""
    return replace(inspect(tiny_multimodal(family), **settings), stop_token_ids=frozenset())


@pytest.fixture(scope="module")
def scene_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    return cache(lambda family, template: Scene(family, template, folder))


@pytest.fixture
def scenes_of(scene_of):
    """Text alone, one text with two images, a shared image, each kind alone, and all kinds between turns."""

    def scenes(family):
        templates = ["see it AB", "see {image1} it AB", "see {image2} it AB", "see {image1} it ACD"]
        templates += [f"{{{kind}1}} then EF" for kind in KINDS[family]]
        templates += ["so" + "".join(f"{{{kind}2}}{{image1}} GH " for kind in reversed(KINDS[family])) + "{image3}"]
        return [scene_of(family, template) for template in templates]

    return scenes


def engine_of(policy, cache_tokens=4096, **settings):
    budget = cache_tokens * policy.spec.cache_bytes_per_token / GIB
    return EmbeddedEngine(policy, EngineConfig(kv_cache_gib=budget, **settings))


def watch_encoders(policy):
    """A list that gains the digest of each item that is encoded."""
    encoded = []
    policy.backbone.encoders.register_forward_pre_hook(lambda _, inputs: encoded.append(inputs[0].digest))
    return encoded


def answered(request, result):
    sample = Sample.from_prompt(Prompt(tokens=request.tokens, media=request.media))
    sample.append_sampled(result.tokens, result.log_probs, result.versions)
    return sample


def largest_gap(trainer, requests, results):
    samples = list(map(answered, requests, results))
    scored = trainer.log_probs(samples, 1.0)
    return max(np.abs(own - sample.rollout_log_probs).max() for sample, own in zip(samples, scored, strict=True))


def assert_same_gradient(actual, expected):
    """Tensor by tensor, so that the language model's cannot hide an encoder's."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-5, name


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_engine_trainer_and_transformers_agree(family, device, scenes_of, generate):
    scenes, policy = scenes_of(family), Policy(spec_for(family, device=device, dtype="float32"), trainable=True)
    requests = [scene.ask() for scene in scenes]
    # A small budget, so that some passes both decode and prefill.
    with torch.backends.cudnn.flags(allow_tf32=False):
        results = generate(engine_of(policy, max_prefill_tokens=40), requests)
        assert largest_gap(TorchTrainer(policy, SGD), requests, results) < 1e-4
    for scene, result in zip(scenes, results, strict=True):
        np.testing.assert_allclose(result.log_probs, scene.expected(result.tokens), atol=1e-4)


def test_multimodal_frames_may_stand_at_fractional_positions(generate, tmp_path):
    scene, policy = (
        Scene("qwen3_omni_moe", "{video1} and {audio1}", tmp_path, fps=3.0),
        Policy(spec_for("qwen3_omni_moe"), trainable=True),
    )
    assert (rotary_positions(policy.spec, scene.tokens, scene.media)[:, -1] % 1).all()
    (result,) = generate(engine_of(policy), [scene.ask()])
    np.testing.assert_allclose(result.log_probs, scene.expected(result.tokens), atol=1e-4)
    assert largest_gap(TorchTrainer(policy, SGD), [scene.ask()], [result]) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_gradient_is_transformers_under_any_packing(family, scenes_of):
    scenes, model = scenes_of(family), load_reference(tiny_multimodal(family))
    (-sum(scene.trained_log_probs(model, Likelihood.temperature).sum() for scene in scenes)).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    for settings in ({}, {"micro_batch_size": 1}, {"max_tokens_per_gpu": 60, "gradient_checkpointing": True}):
        trainer = TorchTrainer(Policy(spec_for(family), trainable=True), TrainerConfig(**settings))
        assert_same_gradient(gradient(trainer, [scene.sample for scene in scenes], Likelihood())[0], expected)


@pytest.mark.parametrize(("family", "frozen"), [*((family, False) for family in FAMILIES), ("qwen3_vl", True)])
def test_multimodal_ranks_with_unequal_media_take_one_ranks_steps(family, frozen, scenes_of):
    samples = [scene.sample for scene in scenes_of(family)]
    spec, config = spec_for(family, freeze_encoders=frozen), SGD.model_copy(update={"micro_batch_size": 2})
    sharded, single = RankedTrainer(spec, config), TorchTrainer(Policy(spec, trainable=True), config)
    start = {name: weight.clone() for name, weight in single.weights()}
    # Every kind against text alone, then against no work; then several rounds; then no media on any rank.
    for batch in ([samples[0], samples[-1]], samples[-1:], samples, samples[:1]):
        assert sharded.step(batch, Likelihood()) == pytest.approx(single.step(batch, Likelihood()), rel=1e-4)
        np.testing.assert_allclose(*(each.log_probs(samples[1:2], 1.0) for each in (sharded, single)), atol=1e-4)
    assert_same_gradient(*({n: weight - start[n] for n, weight in each.weights()} for each in (sharded, single)))


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_frozen_ranks_with_unequal_media_score_as_one_device(family, scenes_of):
    samples, spec = [scene.sample for scene in scenes_of(family)], spec_for(family)
    config = TrainerConfig(micro_batch_size=2)
    sharded, single = RankedForward(spec, config), TorchForward(Policy(spec), config)
    # The second time, a rank has the features in its cache.
    for shares in ([samples[:1], samples[1:]], [[], samples]):
        for share, actual in zip(shares, sharded.by_share("log_probs", shares, 1.0), strict=True):
            torch.testing.assert_close(actual, single.log_probs(share, 1.0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_only_the_same_image_is_shared(family, scene_of, generate, watch_tokens):
    first, second = (scene_of(family, f"see {{image{seed}}} it AB") for seed in (1, 2))
    assert first.tokens == second.tokens
    twin = replace(first.sample, media=tuple(replace(item) for item in first.media))
    policy, length, before = Policy(spec_for(family)), len(first.tokens), first.media[0].positions[0]
    passes = watch_tokens(policy)
    results = generate(engine_of(policy), [first.ask(0, new=1), second.ask(0, new=1), first.ask(1, new=1)])
    assert results[0].log_probs != pytest.approx(results[1].log_probs, abs=1e-3)
    assert passes == [2 * length - before]
    assert pack_for_ranks([first.sample, second.sample, twin], 1, length)[0] in (
        [[first.sample, twin], [second.sample]],
        [[second.sample], [first.sample, twin]],
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_sampled_placeholder_is_an_ordinary_token(family, scene_of, generate):
    scene, spec = scene_of(family, "see {image1} it AB"), spec_for(family)
    response, policy = [spec.architecture.image_token_id] * 2 + [9], Policy(spec, trainable=True)
    resumed = replace(scene.ask(), tokens=[*scene.tokens, *response], resumed=len(response))
    (result,) = generate(engine_of(policy), [resumed])
    sample = Sample.from_prompt(Prompt(tokens=scene.tokens, media=scene.media))
    response += result.tokens
    sample.append_sampled(response, np.zeros(len(response)), np.zeros(len(response)))
    (scored,), expected = TorchTrainer(policy, SGD).log_probs([sample], 1.0), scene.expected(response)
    np.testing.assert_allclose(scored[sample.loss_mask], expected, atol=1e-4)
    np.testing.assert_allclose(result.log_probs, expected[3:], atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_multimodal_preemption_and_sleep_change_no_result(family, scenes_of, generate, watch_tokens):
    """Prompts come in chunks that are shorter than an image."""
    policy, scenes = Policy(spec_for(family)), scenes_of(family)
    requests = [scene.ask(seed, new=24) for scene in scenes for seed in range(2)]
    passes = watch_tokens(policy)
    expected, unhindered = generate(engine_of(policy), requests), sum(passes)
    engine = engine_of(policy, cache_tokens=len(scenes[-1].tokens) + 24, max_prefill_tokens=5)

    async def with_a_sleep():
        passes.clear()
        results = asyncio.gather(*map(engine.generate, requests))
        while len(passes) < 5 and not results.done():
            await asyncio.sleep(0.001)
        await engine.sleep()
        await engine.wake()
        return await asyncio.wait_for(results, 120)

    for actual, wanted in zip(asyncio.run(with_a_sleep()), expected, strict=True):
        assert actual.tokens == wanted.tokens
        np.testing.assert_allclose(actual.log_probs, wanted.log_probs, atol=1e-4)
    assert sum(passes) > unhindered


@pytest.mark.parametrize("shared", [True, False])
def test_multimodal_trained_encoders_run_once_a_version_and_once_a_micro_batch(scene_of, generate, shared):
    scene, spec = scene_of("qwen3_vl", "see {image1} it AB"), spec_for("qwen3_vl")
    trained = Policy(spec, trainable=True)
    served = trained if shared else Policy(spec)
    trainer, engine = TorchTrainer(trained, SGD), engine_of(served, max_running_requests=1)
    requests = [scene.ask(seed) for seed in range(3)]
    by_engine, by_trainer = watch_encoders(served), watch_encoders(trained)
    for version in (1, 2):
        by_engine.clear()
        results = generate(engine, requests)
        assert by_engine == [scene.media[0].digest]
        fresh = Policy(spec, trainable=True)
        fresh.load_weights(trainer.weights())
        assert largest_gap(TorchTrainer(fresh, SGD), requests, results) < 1e-4
        by_trainer.clear()
        trainer.step(list(map(answered, requests, results)), Likelihood())
        assert by_trainer == [scene.media[0].digest]
        asyncio.run(engine.update_weights(version, trainer.weights()))


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_frozen_encoders_run_once_a_run(family, scenes_of, generate, tmp_path):
    scene, spec = scenes_of(family)[-1], spec_for(family, freeze_encoders=True)
    policy = Policy(spec, trainable=True)
    trainer, engine, encoded = TorchTrainer(policy, SGD), engine_of(policy), watch_encoders(policy)
    for version in (1, 2):
        trainer.step([answered(scene.ask(), *generate(engine, [scene.ask()]))], Likelihood())
        asyncio.run(engine.update_weights(version, trainer.weights()))
    (result,) = generate(engine, [scene.ask()])
    assert sorted(encoded) == sorted({item.digest for item in scene.media})
    start = dict(load_reference(scene.folder).named_parameters())
    moved = {name for name, weight in policy.module.named_parameters() if not weight.equal(start[name])}
    assert moved == {name for name in start if not name.startswith(spec.media_family.encoders)}

    trainer.save(tmp_path / "saved")
    export_model(spec, tmp_path / "saved", tmp_path)
    np.testing.assert_allclose(result.log_probs, scene.expected(result.tokens, tmp_path), atol=1e-4)
    assert AutoConfig.from_pretrained(tmp_path).model_type == AutoConfig.from_pretrained(scene.folder).model_type
    assert inspect(tmp_path).processor.chat_template == spec.processor.chat_template


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_adapters_train_on_kept_features(family, scene_of, generate):
    scene = scene_of(family, "see {image1} it AB")
    policy = Policy(replace(spec_for(family), lora=LoraConfig(lora_rank=2)), trainable=True)
    trainer, encoded = TorchTrainer(policy, SGD), watch_encoders(policy)
    trainer.step([scene.sample], Likelihood())
    (result,) = generate(engine_of(policy), [scene.ask()])
    assert (
        largest_gap(trainer, [scene.ask()], [result])
        < 1e-4
        < np.abs(result.log_probs - scene.expected(result.tokens)).max()
    )
    assert len(encoded) == 1


def test_multimodal_feature_cache_keeps_the_latest_within_its_budget():
    encoded = []

    def encode(item):
        encoded.append(item.digest)
        return torch.zeros(len(item.digest))

    features = FeatureCache(encode, budget_bytes=8)
    for digest in ["a", "b", "a", "c", "too large", "a", "c", "b"]:
        item = Media(kind="image", digest=digest, positions=np.arange(1), inputs={}, file=b"")
        assert len(features(item)) == len(digest)
    assert encoded == ["a", "b", "c", "too large", "b"]


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_bfloat16_stays_near_the_trainer(family, device, scenes_of, generate):
    policy = Policy(spec_for(family, device=device, dtype="bfloat16"), trainable=True)
    trainer, requests = TorchTrainer(policy, SGD), [scenes_of(family)[-1].ask()]
    results = generate(engine_of(policy), requests)
    assert largest_gap(trainer, requests, results) < 0.3
    assert trainer.step(list(map(answered, requests, results)), Likelihood())["grad_norm"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_encoders_stand_alone(family, scenes_of):
    whole, alone = Policy(spec_for(family)), Encoders(spec_for(family))
    alone.load_state_dict({name: whole.module.get_parameter(name) for name in alone.state_dict()})
    for item in scenes_of(family)[-1].media:
        torch.testing.assert_close(alone(item), whole.backbone.encoders(item), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "model_type", "text_overrides"),
    [
        ("smolvlm", "smolvlm", {}),
        ("qwen3_vl", "qwen3_vl_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
    ],
)
def test_multimodal_sibling_families_agree_with_transformers(
    family, model_type, text_overrides, scenes_of, generate, tmp_path
):
    scene = scenes_of(family)[-1]
    folder = shutil.copytree(scene.folder, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    for part in (settings, settings["text_config"], settings["vision_config"]):
        del part["model_type"]
    settings["text_config"].update(text_overrides, initializer_range=0.2)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
    policy = Policy(replace(inspect(folder), stop_token_ids=frozenset()), trainable=True)
    (result,) = generate(engine_of(policy), [scene.ask()])
    np.testing.assert_allclose(result.log_probs, scene.expected(result.tokens, folder), atol=1e-4)
    assert largest_gap(TorchTrainer(policy, SGD), [scene.ask()], [result]) < 1e-4


def test_multimodal_padded_tile_is_masked_as_transformers_masks_it(scene_of):
    (item,) = scene_of("smolvlm", "see {image1} it AB").media
    seen = np.ones_like(item.inputs["pixel_values"][:, :, 0], dtype=np.int64)
    seen[..., 12:] = 0
    inputs = {**item.inputs, "pixel_attention_mask": seen}
    model = load_reference(tiny_multimodal("smolvlm"))
    expected = model.get_image_features(**{name: torch.tensor(array) for name, array in inputs.items()}).pooler_output
    actual = Policy(spec_for("smolvlm")).backbone.encoders(replace(item, inputs=inputs))
    torch.testing.assert_close(actual[0], expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "template", "message"),
    [
        ("llama", "{image1} then EF", "llama model, which is trained on text only"),
        ("qwen3_vl", "{audio1} then EF", "reads image and video, not audio"),
        ("qwen3_vl", "see {image1} it AB", "another model's processor"),
    ],
)
def test_multimodal_unreadable_media_are_refused(family, template, message, spec_of, scene_of, generate):
    scene = scene_of("qwen3_omni_moe" if "audio" in template else "smolvlm", template)
    policy = Policy(spec_of(vocab_size=128) if family == "llama" else spec_for(family), trainable=True)
    with pytest.raises(InputError, match=message):
        generate(engine_of(policy), [scene.ask()])
    with pytest.raises(InputError, match=message):
        TorchTrainer(policy, SGD).step([scene.sample], Likelihood())


def test_multimodal_media_must_fit_their_tokens(scene_of, generate):
    scene, engine = scene_of("smolvlm", "see {image1} it AB"), engine_of(Policy(spec_for("smolvlm")))
    (item,) = scene.media
    with pytest.raises(InputError, match="media outside"):
        generate(engine, [replace(scene.ask(), tokens=scene.tokens[: item.positions[-1]])])
    with pytest.raises(InputError, match="the policy's processor"):
        generate(engine, [replace(scene.ask(), media=[replace(item, positions=item.positions[1:])])])


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_spec_has_one_tokenizer_and_template(family, tmp_path):
    (template := tmp_path / "mine.jinja").write_text("mine")
    spec = inspect(tiny_multimodal(family), chat_template=str(template))
    assert spec.processor.tokenizer is spec.tokenizer
    assert spec.processor.chat_template == spec.tokenizer.chat_template == "mine"
    assert spec.plain_path_reason is None
    assert spec.parameter_count == load_reference(tiny_multimodal(family)).num_parameters()


def test_multimodal_spec_refuses_what_it_cannot_do(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"^freeze_encoders: "):
        inspect(tiny_model(), freeze_encoders=True)
    folder = shutil.copytree(tiny_multimodal("qwen3_vl"), tmp_path / "model")
    (folder / "processor_config.json").unlink()
    assert "processor" in inspect(folder).media_refusal("image")
    Gemma4Config().save_pretrained(folder)
    assert "gemma4 model, which is trained on text only" in inspect(folder).media_refusal("image")
    LlavaConfig().save_pretrained(folder)
    with pytest.raises(InputError, match=r"llava.*smolvlm"):
        inspect(folder)
